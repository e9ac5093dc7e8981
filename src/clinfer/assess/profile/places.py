"""What is known about files, packages and function names: whose code it is, and what it does."""

import functools
import linecache
import re
import sys
from collections.abc import Sequence

from clinfer.assess.profile.spans import Frame


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


NUMERIC_PACKAGES = _words(
    """numpy scipy torch torchvision torchaudio onnxruntime cv2 openvino tensorflow jax jaxlib sklearn skimage
    numba numexpr PIL pandas polars xgboost lightgbm faiss ctranslate2 tflite_runtime ai_edge_litert cupy
    pyopencl clinfer llama_cpp"""
)
# Native and worth counting as library work, but no device runs them.
HOST_ONLY_PACKAGES = _words(
    "zlib gzip bz2 lzma zipfile tarfile hashlib hmac zstandard lz4 tokenizers bcrypt cryptography"
)
IO_PACKAGES = _words(
    """socket ssl selectors select subprocess shutil tempfile glob sqlite3 mmap socketserver urllib3 requests
    httpx httpcore grpc zmq redis psycopg psycopg2 pymysql pymongo botocore serial os io pathlib fcntl
    genericpath"""
)
KNOWN_PACKAGES = NUMERIC_PACKAGES | HOST_ONLY_PACKAGES | IO_PACKAGES | sys.stdlib_module_names
IO_CALLS = _words(
    """open read readline readlines readinto read_bytes read_text write writelines write_bytes write_text
    flush close fsync fdatasync pread pwrite seek stat lstat fstat listdir scandir unlink mkdir makedirs
    rename recv recv_into recvfrom recvmsg send sendall sendto sendmsg sendfile connect accept
    _accept getaddrinfo select poll sleep input print fromfile tofile urlopen urandom system waitpid
    _waitpid _read _write do_handshake communicate execute executemany commit fetchone fetchmany fetchall"""
)
# These make or read one Python object for each element, which is the interpreter's work in any library.
UNBOXING_CALLS = _words("tolist fromiter to_list to_dict")
BOXING_CALLS = _words("array asarray tensor as_tensor")
PEER_WAITS = _words("acquire wait join get put result __enter__ _wait_for_tstate_lock waitpid _waitpid")
GPU_WAITS = _words(
    "synchronize finish wait wait_for_events item cpu tolist numpy get asnumpy enqueue_copy to"
)

_MODEL_LOADERS = _words(
    "_create_inference_session from_pretrained compile_model load_state_dict load_model _legacy_load"
)
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_STANDARD = re.compile(r"[/\\]lib(?:64)?[/\\]python\d[.\dt]*[/\\]([^/\\.]+)|^<frozen ([^.>]+)", re.IGNORECASE)
_LAUNCH = re.compile(r"sys\.exit\(.*\(\)\)")
_PROFILER = re.compile(r"clinfer/assess/profile/")

# Frames that exist only while a request is being answered: the end of a file's path, and a function.
_REQUEST_FRAMES = (
    ("wsgiref/handlers.py", "run"),
    ("werkzeug/serving.py", "run_wsgi"),
    ("flask/app.py", "wsgi_app"),
    ("django/core/handlers/base.py", "get_response"),
    ("django/core/handlers/base.py", "get_response_async"),
    ("waitress/task.py", "service"),
    ("_impl.py", "run_asgi"),
    ("starlette/routing.py", "handle"),
    ("aiohttp/web_protocol.py", "_handle_request"),
    ("tornado/web.py", "_execute"),
    ("grpc/_server.py", "_call_behavior"),
    ("xmlrpc/server.py", "do_POST"),
)
_REQUEST_FUNCTIONS = _words("do_GET do_POST do_PUT do_PATCH do_DELETE do_HEAD handle_request")
_LISTENING_FRAMES = (
    ("socketserver.py", "serve_forever"),
    ("asyncio/base_events.py", "serve_forever"),
    ("socket.py", "accept"),
    ("uvicorn/main.py", "run"),
    ("uvicorn/server.py", "run"),
    ("gunicorn/arbiter.py", "run"),
    ("waitress/server.py", "run"),
    ("aiohttp/web.py", "run_app"),
    ("grpc/_server.py", "wait_for_termination"),
)


@functools.cache
def package_of(file: str) -> str:
    """The installed package or standard module that a file belongs to; empty for the user's own code."""
    if found := _INSTALLED.search(file):
        return found[1]
    if found := _STANDARD.search(file):
        return found[1] or found[2]
    # Unless told otherwise py-spy shortens paths, so that they start with the package.
    first = file.partition("/")[0].removesuffix(".py")
    if first in sys.stdlib_module_names or first in NUMERIC_PACKAGES | IO_PACKAGES:
        return first
    return "clinfer" if "/src/clinfer/" in file else ""


def is_own(frame: Frame) -> bool:
    return not package_of(frame.file) and (frame.file in ("<string>", "<stdin>") or frame.file[:1] != "<")


def is_profiler(frame: Frame) -> bool:
    return bool(_PROFILER.search(frame.file))


def short_name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def is_startup(stack: Sequence[Frame]) -> bool:
    """Importing, loading a model, or the profiler's own housekeeping."""
    return not stack or any(
        frame.file.startswith(("<frozen importlib._bootstrap", "<frozen site"))
        or (short_name(frame) in _MODEL_LOADERS and not is_own(frame))
        or (frame.function == "InferenceSession.__init__" and not is_own(frame))
        or (is_profiler(frame) and short_name(frame) in ("_save", "__init__", "stop"))
        for frame in stack
    )


def _has_frame(stack: Sequence[Frame], known: Sequence[tuple[str, str]]) -> bool:
    return any(
        short_name(frame) == function and frame.file.endswith(file)
        for frame in stack
        for file, function in known
    )


def is_in_request(stack: Sequence[Frame]) -> bool:
    served = any(short_name(frame) == "handle_one_request" or "gunicorn" in frame.file for frame in stack)
    if served and any(
        short_name(frame) in _REQUEST_FUNCTIONS and package_of(frame.file) != "socketserver"
        for frame in stack
    ):
        return True
    return _has_frame(stack, _REQUEST_FRAMES)


def is_listening(stack: Sequence[Frame]) -> bool:
    return _has_frame(stack, _LISTENING_FRAMES)


def owner_of(stack: Sequence[Frame]) -> Frame:
    """The frame that time is charged to: the innermost of the user's, or else of an installed program."""
    own = (frame for frame in reversed(stack) if is_own(frame) and not _only_launches(frame))
    installed = (
        frame
        for frame in reversed(stack)
        if (package := package_of(frame.file)) and package not in KNOWN_PACKAGES
    )
    return next(own, None) or next(installed, stack[-1])


@functools.cache
def _only_launches(frame: Frame) -> bool:
    """As the script that an installer writes for a package's command."""
    return frame.function == "<module>" and bool(
        _LAUNCH.fullmatch(linecache.getline(frame.file, frame.line).strip())
    )
