"""Judges a py-spy stack by the native frames beneath its last Python frame."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from clinfer.assess.profile import places
from clinfer.assess.profile.source import Sources
from clinfer.assess.profile.spans import Activity, Cause, Claim, Frame, Kind

_NATIVE_FILE = re.compile(
    r"\.(so[.\d]*|dylib|dll|pyd|c|cc|cpp|cxx|h|hpp|rs|f|f90|S|src)$|(^|/)python[\d.]*$|^\?$"
)
# A Python built with debugging information names its source files, not its library.
_PYTHON_ITSELF = re.compile(
    r"libpython|(^|/)python[\d.]*$|lib-dynload|(^|/)(Modules|Objects|Python|Include)/|(object|module|methods)\.[ch]$"
    r"|\.c\.h$|(^|/)(_\w+|pycore_\w+|ceval\w*|abstract|call|obmalloc|gc|sre\w*|getargs|frame|thread\w*|errors|main"
    r"|pystate|pythonrun|marshal|binascii|\w*io|fileutils|dtoa|pyhash|condvar|specialize)\.[ch]$"
)
_SYSTEM = re.compile(
    r"(^|/)(libc|libc-[\d.]+|libpthread|libm|ld-linux[\w-]*|libstdc\+\+|libgcc_s)\.so|sysdeps|nptl"
)
_GPU_DRIVER = re.compile(
    r"libcuda\.|libcudart|libnvidia-opencl|libamdhip|libhsa-|libamdocl|libigdrcl|libmali"
)
_GPU_WAIT = re.compile(
    r"Synchronize|clFinish|clWaitForEvents|clEnqueueReadBuffer|MemcpyDtoH|[a-z]Memcpy(Async)?$"
)
_SYSTEM_IO = re.compile(
    r"(__(GI_+)?(libc_)?)?(p?read|p?write|open(at)?|close|f(data)?sync|[fl]?x?stat(at)?|recv(from|msg)?|lseek"
    r"|send(to|msg|file)?|connect|accept4?|p?poll|p?select|epoll_p?wait|(clock_)?nanosleep|usleep|wait(pid|4|id)"
    r"|getdents|readdir|unlink|rename|mkdir|getaddrinfo|getrandom|sigtimedwait|pause)v?(64)?"
)
_GIL = re.compile(r"take_gil|drop_gil|PyEval_RestoreThread|PyGILState_Ensure|PyEval_AcquireThread")
_LOCK = re.compile(r"PyThread_acquire_lock|acquire_timed|sem_(clock|timed)?wait|_PyParkingLot|_PySemaphore")
_WOKEN = re.compile(r"time_sleep|pysleep|acquire_timed|PyThread_acquire_lock")
_HOST_LIBRARY = re.compile(r"lib(z|bz2|lzma|crypto)\b")
# Arithmetic in numpy and PyTorch has telling names. The rest of those libraries is the cost of a call.
_ARITHMETIC = re.compile(
    r"^(FLOAT|DOUBLE|HALF|U?BYTE|U?SHORT|U?INT|U?LONG|CFLOAT|CDOUBLE|BOOL)_(?!getitem|setitem|copyswap)|simd|AVX"
    r"|_wrapped_legacy_loop|blas|gemm|gemv|lapack|pairwise_sum|sort|strided|contig|_sum_of_products|fft|random_"
    r"|raw_array_|npy_fasttake|mapiter_|svml|mkl_|dnnl|mkldnn|Sleef|GOMP|_kernel\b|Kernel|vectorized|_loop|loop2d"
    r"|serial_for_each|invoke_parallel|parallel_for"
)
# These hold their loops themselves, so they mean arithmetic only as the innermost frame.
_OWN_LOOPS = re.compile(
    r"PyArray_(Where|Put|Nonzero|Take|Repeat|Choose|Count)|_pyarray_correlate|arr_(interp|bincount|place)"
    r"|boolean_(subscript|trues)|unique_|hash_|npy_fnv|bin(ary_)?search|introselect|pack_?(bits|inner)"
    r"|npyiter_(\w*iternext|get_multi|copy_)|ufunc_at"
)
_NAMED_LIBRARIES = ("numpy", "torch")
_DISPATCH = re.compile(r"wrap_kernel|KernelFunction|get_wrapped_legacy|InnerLoopSelector")


def is_native(frame: Frame) -> bool:
    return bool(_NATIVE_FILE.search(frame.file)) or frame.function.startswith("0x")


def judge(frames: Sequence[Frame], sources: Sources, *, has_native: bool) -> Activity:
    python = tuple(frame for frame in frames if not is_native(frame))
    if places.is_startup(python):
        return Activity(python, Kind.STARTUP)
    beneath = frames[max(at for at, frame in enumerate(frames) if not is_native(frame)) + 1 :]
    stack = tuple(frame for frame in python if not places.is_profiler(frame)) or python
    if not has_native:
        return _judge_by_source(stack, sources)
    names = [frame.function for frame in beneath]
    if any(_GPU_DRIVER.search(frame.file) for frame in beneath) and any(map(_GPU_WAIT.search, names)):
        return Activity(stack, Kind.GPU)
    extension = [
        frame for frame in beneath if not (_PYTHON_ITSELF.search(frame.file) or _SYSTEM.search(frame.file))
    ]
    library = _library_of(extension[0]) if extension else ""
    if any(map(_GIL.search, names)):
        if not extension and any(map(_WOKEN.search, names)):  # a heartbeat, kept waiting by those that work
            return Activity(stack, Kind.IO, Claim.WAITING_FOR_PEERS)
        return _interpreting(stack, sources, library)
    package = places.package_of(stack[-1].file)
    if any(map(_LOCK.search, names)) and not extension:
        return Activity(stack, Kind.IO, Claim.WAITING_FOR_PEERS)
    if any(map(_is_system_io, beneath)):
        on_peers = package in ("selectors", "subprocess", "multiprocessing", "asyncio")
        return Activity(stack, Kind.IO, Claim.WAITING_FOR_PEERS if on_peers else Claim.WAITING_FOR_IO)
    if library in places.IO_PACKAGES or library.startswith(("libssl", "libsqlite", "libpq")):
        return Activity(stack, Kind.IO)
    if extension and _is_arithmetic(library, beneath):
        return Activity(stack, Kind.NUMERIC, library=library)
    return _interpreting(stack, sources, library)


def _is_system_io(frame: Frame) -> bool:
    in_libc = bool(_SYSTEM.search(frame.file)) or _stem(frame) in frame.function  # such as read.c
    return in_libc and bool(_SYSTEM_IO.fullmatch(frame.function))


def _library_of(frame: Frame) -> str:
    if found := _HOST_LIBRARY.search(frame.file):
        return {"z": "zlib", "crypto": "hashlib"}.get(found[1], found[1])
    parts = PurePath(frame.file).parts
    first = parts[0].split(".")[0] if parts else ""  # py-spy shortens native paths to the package
    return (
        places.package_of(frame.file) or (first if first in places.NUMERIC_PACKAGES else "") or _stem(frame)
    )


def _stem(frame: Frame) -> str:
    return PurePath(frame.file).name.split(".")[0]


def _is_arithmetic(library: str, beneath: Sequence[Frame]) -> bool:
    if library not in _NAMED_LIBRARIES or any(re.search("blas|mkl|gomp", frame.file) for frame in beneath):
        return True
    names = [frame.function for frame in beneath if not _DISPATCH.search(frame.function)]
    copying = bool(_SYSTEM.search(beneath[-1].file)) and bool(re.match(r"0x|.*mem(cpy|move|set)", names[-1]))
    return copying or bool(_OWN_LOOPS.search("".join(names[-1:]))) or any(map(_ARITHMETIC.search, names))


def _interpreting(stack: tuple[Frame, ...], sources: Sources, library: str) -> Activity:
    leaf = stack[-1]
    if {library, places.package_of(leaf.file)} & places.NUMERIC_PACKAGES:
        return Activity(stack, Kind.INTERPRETER, cause=Cause.TINY_CALLS)
    cause = sources.cause(leaf, {}) if places.is_own(leaf) else Cause.OTHERS
    return Activity(stack, Kind.INTERPRETER, cause=cause)


def _judge_by_source(stack: tuple[Frame, ...], sources: Sources) -> Activity:
    leaf = stack[-1]
    package = places.package_of(leaf.file)
    sites = sources.sites_on_line(leaf)
    called = {site.callee for site in sites} or {places.short_name(leaf)}
    if called & places.PEER_WAITS and package in ("threading", "queue", "concurrent", "multiprocessing"):
        return Activity(stack, Kind.IO, Claim.WAITING_FOR_PEERS)
    if called & places.IO_CALLS:
        return Activity(
            stack, Kind.IO, Claim.WAITING_FOR_PEERS if package == "selectors" else Claim.WAITING_FOR_IO
        )
    libraries = sorted({package, *(site.package for site in sites)} & places.NUMERIC_PACKAGES)
    if libraries or "@" in called:
        return Activity(stack, Kind.NUMERIC, library=next(iter(libraries), ""))
    return _interpreting(stack, sources, "")
