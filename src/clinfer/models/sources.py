"""Where a model's bytes come from, and what identifies them.

A warm start passes through here, so this module doesn't import onnx.
"""

import bisect
import contextlib
import hashlib
import io
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from clinfer.errors import ClinferError
from clinfer.models.folders import is_folder, model_in
from clinfer.models.hub import HUB_PREFIX, fetch, fetch_if_present, split_address
from clinfer.threads import Threads

BUNDLE_MANIFEST = "clinfer-bundle.json"
HEAD_BYTES = 256  # enough to recognise every format below
_HASH_CHUNK = 2 << 20
_HASH_PIECE = 1 << 18  # what a thread holds at a time
_HASH_THREADS = 8
_MAX_LINKS = 8

_EXPORT = "Export the model to ONNX first"
_OTHER_FORMATS = (
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs\.",
        "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)",
        "an HTML page, probably saved in place of a download. Fetch the raw file "
        "(on Hugging Face the address has /resolve/, not /blob/)",
    ),
    (rb"(\xef\xbb\xbf)?\s*<\?xml", f"an XML file, such as an OpenVINO model. {_EXPORT}"),
    (
        rb"PK\x03\x04",
        "a zip archive, such as a PyTorch or Keras checkpoint. Unpack it, or export it with "
        "torch.onnx.export",
    ),
    (rb"\x80[\x02-\x05]", "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export"),
    (rb"\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd", "a compressed archive. Unpack it first"),
    (rb"(?s).{4}ORTM", "in ONNX Runtime's own .ort format. Use the .onnx file that it was made from"),
    (rb'(?s).{4}\0{4}\{"', f"a safetensors file, which holds weights but no graph. {_EXPORT}"),
    (rb"GGUF", f"a GGUF model. {_EXPORT}"),
    (rb"\x89HDF", f"an HDF5 file, such as a Keras model. {_EXPORT}"),
    (rb"\x93NUMPY", "a NumPy array. Pass the .onnx file as the model"),
    (rb"\x89PNG|\xff\xd8\xff", "an image. Pass the .onnx file as the model"),
    (rb'(\xef\xbb\xbf)?\s*\{\s*"', "a JSON file. Pass the binary .onnx file"),
)
# An entry of a tensor's external_data, as protobuf writes it: the key, then the value's length.
_LOCATION_ENTRY = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_LONGEST_ENTRY = 13 + (1 << 14)


class ModelChanged(ClinferError):
    """A file no longer holds what a session opened."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} changed on disk while in use. Open the model again.")


@dataclass(frozen=True)
class ModelSource:
    """A model file, or a model in memory.

    It stands for one content: each file is held to the hash that it first had, which is what cache keys are
    made of. A method's `weights` names a file of external weights in place of the model's own.
    """

    label: str  # what messages call it
    path: Path | None = None  # absolute; its folder is where external weights are looked for
    data: bytes = field(default=b"", repr=False)
    stamp: tuple[int, ...] | None = None  # of the file when it was found
    _digests: dict[Path | None, str] = field(default_factory=dict, repr=False, compare=False)

    def open(self, weights: Path | None = None) -> BinaryIO:
        if self.path is None:
            return io.BytesIO(self.data)
        try:
            stream = (weights or self.path).open("rb")
        except OSError as error:
            raise ClinferError(f"Can't read the {self._name(weights)}: {error.strerror}.") from error
        # A new stamp may come from no more than a chmod, or from the same file deployed again.
        is_touched = weights is None and self.stamp not in (None, _stamp(stream))
        if is_touched and (None not in self._digests or self._digests[None] != _hash_file(stream)):
            stream.close()
            raise ModelChanged(f"The {self._name(None)}")
        return stream

    @contextlib.contextmanager
    def reading(self, weights: Path | None = None) -> Iterator[BinaryIO]:
        """Raises at the end if the file was written meanwhile, in place of whatever error that caused."""
        with self.open(weights) as stream:
            before = self.path and _last_write(stream)
            try:
                yield stream
            finally:
                if self.path and _last_write(stream) != before:
                    raise ModelChanged(f"The {self._name(weights)}")

    def confirm(self, stream: BinaryIO, weights: Path | None = None) -> None:
        """Call it after taking content from the stream: a stamp misses a write through a mapping."""
        if self.path is not None:
            self._hold_to(_hash_file(stream), weights)

    def check_files(self) -> None:
        """Raise unless every file that has been hashed is still there, and holds the same."""
        for weights in list(self._digests):
            with self.reading(weights) as stream:
                self.confirm(stream, weights)

    def in_memory(self, stream: BinaryIO) -> "ModelSource":
        """The same model, from a stream that was opened before its file was removed or replaced."""
        descriptor, data = stream.fileno(), bytearray()
        while chunk := os.pread(descriptor, _HASH_CHUNK, len(data)):  # forks share the stream's position
            data += chunk
        self._hold_to(_hash_memory(memoryview(data)), None)
        return ModelSource(self.label, data=bytes(data))

    def read(self) -> bytes:
        if self.path is None:
            return self.data
        with self.reading() as stream:
            data = stream.read()
        self._hold_to(_hash_memory(memoryview(data)), None)
        return data

    def read_weights(self, weights: Path, spans: Sequence[range]) -> tuple[list[np.ndarray], int]:
        """As much of each span as the file has, and its size. The spans are in order, and don't overlap.

        Read, not mapped: a mapping would change with the file, or end the process if that shrank.
        """
        with self.reading(weights) as stream:
            size, ends = os.fstat(stream.fileno()).st_size, [span.stop for span in spans]
            arrays = [np.empty(max(min(span.stop, size) - span.start, 0), np.uint8) for span in spans]

            def read_piece(start: int) -> bytes:
                piece = os.pread(stream.fileno(), _HASH_PIECE, start)
                if (end := start + len(piece)) < min(start + _HASH_PIECE, size):
                    raise ModelChanged(f"The {self._name(weights)}")
                for number in range(bisect.bisect(ends, start), len(spans)):
                    if (first := spans[number].start) >= end:
                        break
                    room = arrays[number][max(start - first, 0) : end - first]
                    room[:] = np.frombuffer(piece, np.uint8, room.size, max(first - start, 0))
                return piece

            digest = _hash_chunks(size, read_piece)
        self._hold_to(digest, weights)
        return arrays, size

    def digest(self, weights: Path | None = None) -> str:
        """A hash of one file's content. A file and its bytes agree."""
        if weights not in self._digests:
            with self.reading(weights) as stream:
                digest = _hash_file(stream) if self.path else _hash_memory(memoryview(self.data))
            self._hold_to(digest, weights)
        return self._digests[weights]

    def _hold_to(self, digest: str, weights: Path | None) -> None:
        if self._digests.setdefault(weights, digest) != digest:
            raise ModelChanged(f"The {self._name(weights)}")

    def _name(self, weights: Path | None) -> str:
        return f"weights file '{weights}'" if weights else f"model '{self.label}'"


def resolve_source(model: Any) -> ModelSource:
    """Find a model given as a file, a folder, bytes, a ModelProto or "hf://owner/repo[@revision][/path]"."""
    if isinstance(model, ModelSource):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return _from_bytes(bytes(model), "<bytes>")
    if isinstance(model, str | os.PathLike):
        name = os.fsdecode(model)
        # pathlib folds the two slashes of "hf://" into one.
        if name.startswith(HUB_PREFIX) or (isinstance(model, Path) and name.startswith("hf:/")):
            return _from_hub(HUB_PREFIX + name.removeprefix("hf:").lstrip("/"))
        name = model_in(name) if os.path.isdir(os.path.expanduser(name)) else name
        return _from_file(name, name)
    if getattr(getattr(model, "DESCRIPTOR", None), "name", None) == "ModelProto":
        return _from_proto(model)
    raise ClinferError(
        f"A model is a path, bytes, an onnx.ModelProto or an 'hf://' address, not a {type(model).__name__}."
    )


def fingerprint_weights(source: ModelSource, files: Iterable[Path]) -> dict[str, str]:
    """Each external weight file's hash. Names are relative to the model, so the record moves with it."""
    folder = source.path and source.path.parent
    return {os.path.relpath(file, folder): source.digest(file) for file in files}


def weights_match(source: ModelSource, record: Mapping[str, str]) -> bool:
    """Whether the files beside this model still hold what `fingerprint_weights` recorded."""
    try:
        return all(source.digest(weights_path(source, location)) == record[location] for location in record)
    except ClinferError:
        return False


def weights_path(source: ModelSource, location: str) -> Path:
    """The file that a model names for its external weights. It must be a file in the model's folder."""
    if source.path is None:
        raise ClinferError(
            f"The model keeps weights in the file '{location}', which can't be found for a model given in "
            "memory. Pass the path of the .onnx file."
        )
    folder = source.path.parent
    path = Path(os.path.normpath(folder / location))
    stays_inside = "\0" not in location and not os.path.isabs(location) and path.is_relative_to(folder)
    if not stays_inside or not any(
        Path(os.path.realpath(path)).is_relative_to(root) for root in _weight_folders(folder)
    ):
        raise ClinferError(
            f"The model '{source.label}' takes weights from {location!r}, which is outside its folder. "
            "That could expose any file, so it is refused. Put the weights, not a link to them, beside "
            "the model."
        )
    if not os.path.isfile(path):
        raise ClinferError(
            f"The model '{source.label}' keeps its weights in the external file '{path}', which is missing. "
            "Copy that file along with the model."
        )
    return path


def _weight_folders(folder: Path) -> list[Path]:
    """The model's folder and, for a snapshot in the Hugging Face cache, the stores its links point into."""
    real = Path(os.path.realpath(folder))
    repository = _snapshot_repository(real)
    return [real] if repository is None else [real, repository / "blobs", repository.parent / "blobs"]


def _snapshot_repository(folder: Path) -> Path | None:
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            return parent.parent
    return None


def _from_bytes(data: bytes, label: str) -> ModelSource:
    _refuse_other_formats(data[:HEAD_BYTES], label)
    return ModelSource(label, data=data)


def _from_proto(model: Any) -> ModelSource:
    try:
        data = model.SerializeToString()
    except Exception as error:  # protobuf's back ends raise different types past 2 GB
        raise ClinferError(
            f"The ModelProto can't be serialised ({error}). If it is over 2 GB, save it with "
            "save_as_external_data=True and pass the path."
        ) from error
    return _from_bytes(data, "<ModelProto>")


def _from_file(name: str, label: str) -> ModelSource:
    if re.match(r"https?:/", name):
        raise ClinferError(
            f"'{name}' is a web address. Download the file, or name a model on Hugging Face as "
            "hf://owner/repo/path/model.onnx."
        )
    try:
        given = Path(os.path.expanduser(name))
        path = Path(os.path.realpath(given.parent)) / given.name
        # Weights lie beside a link's target, but in the hub's cache beside the link.
        for _ in range(_MAX_LINKS):
            if path.is_symlink() and _snapshot_repository(path.parent) is None:
                target = path.parent / path.readlink()
                path = Path(os.path.realpath(target.parent)) / target.name
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ClinferError(f"'{label}' is not a regular file. Pass an .onnx file, or the model's bytes.")
        with path.open("rb") as stream:
            stamp = _stamp(stream)
            _refuse_other_formats(stream.read(HEAD_BYTES), label)
    except FileNotFoundError as error:
        raise ClinferError(
            f"The model file '{label}' does not exist. Check the path; a model on Hugging Face is "
            "written hf://owner/repo/path/model.onnx."
        ) from error
    except (OSError, ValueError) as error:
        raise ClinferError(f"Can't read the model {label[:200]!r}: {error}") from error
    return ModelSource(label, path, stamp=stamp)


def _from_hub(address: str) -> ModelSource:
    # A file whose name has no model's suffix looks like a folder.
    if is_folder(address) and not (split_address(address)[1].name and fetch_if_present(address)):
        address = model_in(address)
    source = _from_file(str(fetch(address)), address)
    for location in _external_locations(source):
        if ".." not in PurePosixPath(location).parts and not location.startswith("/"):
            fetch_if_present(address, location)  # loading names the file that is missing
    return source


def _external_locations(source: ModelSource) -> list[str]:
    """The weight files that a model names, found without parsing it."""
    locations = set()
    with source.reading() as stream:
        for start in range(0, stream.seek(0, io.SEEK_END), _HASH_CHUNK):
            stream.seek(start)
            content = stream.read(_HASH_CHUNK + _LONGEST_ENTRY)
            for entry in _LOCATION_ENTRY.finditer(content):
                length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(entry[1]))
                if entry.start() < _HASH_CHUNK:
                    locations.add(content[entry.end() : entry.end() + length].decode(errors="replace"))
    return sorted(locations)


def describe_other_format(head: bytes) -> str | None:
    """What a file that starts like this is, and what to do about it, if it is a known mistake."""
    return next((meaning for pattern, meaning in _OTHER_FORMATS if re.match(pattern, head)), None)


def starts_like_bundle(head: bytes) -> bool:
    """A zip archive names its first member at byte 30."""
    return head.startswith(b"PK\x03\x04") and head[30:].startswith(BUNDLE_MANIFEST.encode())


def starts_like_tflite(head: bytes) -> bool:
    """A flatbuffer opens with a small offset. In ONNX, a producer's name may lie where the mark is."""
    return head[3:8] == b"\0TFL3"


def is_tflite(source: ModelSource) -> bool:
    with source.open() as stream:
        return starts_like_tflite(stream.read(HEAD_BYTES))


def _refuse_other_formats(head: bytes, label: str) -> None:
    if starts_like_bundle(head) or starts_like_tflite(head):
        return
    if not head:
        raise ClinferError(f"The model '{label}' is empty. Download or export it again.")
    # A model opens with its IR version, and a producer's name may follow where the signatures below look.
    opens_like_onnx = head[0] == 0x08 and head[4:8] != bytes(4)
    if not opens_like_onnx and (meaning := describe_other_format(head)):
        raise ClinferError(f"'{label}' is not an ONNX model: it is {meaning}.")


def _stamp(stream: BinaryIO) -> tuple[int, ...]:
    """Copying tools and image builders keep or fix the modification time, but can't set the change time."""
    status = os.fstat(stream.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _last_write(stream: BinaryIO) -> tuple[int, int]:
    """Without the change time, which a file that is replaced whole while it is open gets too."""
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _hash_memory(view: memoryview) -> str:
    return _hash_chunks(len(view), lambda start: view[start : start + _HASH_PIECE])


def _hash_file(stream: BinaryIO) -> str:
    descriptor = stream.fileno()
    return _hash_chunks(os.fstat(descriptor).st_size, lambda start: os.pread(descriptor, _HASH_PIECE, start))


def _hash_chunks(size: int, piece_at: Callable[[int], bytes | memoryview]) -> str:
    """SHA-256 of the chunks' SHA-256s: hashing is most of a warm start, and this form uses every core."""

    def hash_chunk(start: int) -> bytes:
        digest = hashlib.sha256()
        for place in range(start, min(start + _HASH_CHUNK, size), _HASH_PIECE):
            digest.update(piece_at(place))
        return digest.digest()

    starts = range(0, size, _HASH_CHUNK)
    if len(starts) <= 1:
        return hashlib.sha256(hash_chunk(0)).hexdigest()
    with Threads(min(_HASH_THREADS, os.cpu_count() or 1), "clinfer-hash") as pool:
        return hashlib.sha256(b"".join(pool.map(hash_chunk, starts))).hexdigest()
