"""The disk cache: checksummed files, written atomically, evicted least recently used first.

An entry is its payload followed by a trailer. A payload that is read starts on a page boundary.
The cache is only ever a short cut: no fault of the disk fails a read or a write.
"""

import contextlib
import functools
import hashlib
import io
import mmap
import os
import re
import struct
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError
from clinfer.host import usable_cores
from clinfer.threads import Threads

DEFAULT_LIMIT = 8 << 30
KEPT_KIND = "tuning"  # costs minutes to make again, so it is never evicted
VERDICT_START = b'{"version": 1, "variants": '  # the self-test's findings are of that kind too

_TRAILER = struct.Struct("<8sIQI")  # magic, format version, payload size, CRC-32
_MAGIC = b"clinfer\0"
_VERSION = 1
_BLOCK = 1 << 20
_SPAN = 16 << 20  # each has a checksum of its own, so that several cores can check a large entry
_MOST_THREADS = 8
_ABANDONED_AFTER_S = 3600
_COMPILER = ("compiler", "models/tflite", "runtime")
_NAME = re.compile(r"[\w-]+", re.ASCII)
# CLINFER_CACHE_DIR may hold other things too; only files named like this are ever removed.
_OUR_FILE = re.compile(r"[\w-]+\.clinfer(\.[0-9a-f]{16}\.partial)?", re.ASCII)
_room_left: dict[Path, int] = {}  # bytes this process may write before it looks at the whole cache again


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    size: int
    last_used: float


class MappedEntry(mmap.mmap):
    """Outlives its file's removal or replacement, but not a write in place."""

    def watch(self, file: io.FileIO, key: str, status: os.stat_result) -> None:
        self._path, self._key, self._stamp = file.name, key, _stamp(status)
        self._trailer = os.pread(file.fileno(), _TRAILER.size, len(self))
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def check(self) -> None:
        """Call it before each use: a read past the end of a truncated file would end the process."""
        stamp = _stamp(os.fstat(self._descriptor))
        if stamp == self._stamp:
            return
        if _trailer_of(self._descriptor, self._key, len(self), _new_block(len(self))) != self._trailer:
            raise ClinferError(
                f"The cache entry '{self._path}', which holds this model's weights, was overwritten while in "
                "use. Open the model again."
            )
        self._stamp = stamp


def cache_dir() -> Path:
    if chosen := os.environ.get("CLINFER_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("clinfer")


def size_limit() -> int:
    text = os.environ.get("CLINFER_CACHE_LIMIT", "").strip()
    if not text:
        return DEFAULT_LIMIT
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMGT]?)(I?B)?", text.upper())
    if not match:
        raise ClinferError(f"CLINFER_CACHE_LIMIT is {text!r}. Give a size such as 500MB or 4GB.")
    step = 1000 if match[3] == "B" else 1024  # "M" and "MiB" are as `du` reads them
    return int(float(match[1]) * step ** " KMGT".index(match[2] or " "))


def cache_key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:40]


@functools.cache
def compiler_digest() -> str:
    """Plans depend on the code that made them, which a version number doesn't pin down in a checkout."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder, inner, names in (found for top in _COMPILER for found in os.walk(root / top)):
        inner[:] = sorted({*inner} - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".cl")):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.hexdigest()


def read(kind: str, key: str, root: Path | None = None) -> memoryview | None:
    """The payload, or None if it is absent or damaged. Writing to the view never changes the entry."""
    try:
        return _read_file(_entry_path(kind, key, root), key)
    except OSError:
        return None


def write(kind: str, key: str, chunks: Iterable[bytes | memoryview], root: Path | None = None) -> None:
    path = _entry_path(kind, key, root)
    limit = size_limit()
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    size, checksums = 0, [zlib.crc32(key.encode())]
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with open(partial, "xb") as file:
            for chunk in chunks:
                file.write(chunk)
                size = _add_to_checksums(checksums, size, chunk)
                if size > limit and kind != KEPT_KIND:
                    return
            file.write(_TRAILER.pack(_MAGIC, _VERSION, size, _combined(checksums)))
        os.replace(partial, path)
    except OSError:
        return
    finally:
        _remove(partial)
    _keep_under(limit, path, size + _TRAILER.size)


def holds(kind: str, key: str) -> bool:
    """It may still prove damaged."""
    return os.path.exists(_entry_path(kind, key, None))


def remove(kind: str, key: str) -> None:
    _remove(_entry_path(kind, key, None))


def usage() -> dict[str, Any]:
    """Where the cache is, its limit, and what it holds of each kind."""
    kinds: dict[str, dict[str, int]] = {}
    for entry in sorted(_scan(cache_dir()), key=lambda entry: entry.kind):
        held = kinds.setdefault(entry.kind, {"entries": 0, "bytes": 0})
        held["entries"] += 1
        held["bytes"] += entry.size
    total = sum(held["bytes"] for held in kinds.values())
    return {"path": str(cache_dir()), "bytes": total, "limit_bytes": size_limit(), "kinds": kinds}


def clear(*, tuning: bool = False) -> list[Entry]:
    """Remove the entries and return them. Tuning results stay unless asked for, and verdicts always."""
    chosen = [
        entry
        for entry in _scan(cache_dir())
        if entry.kind != KEPT_KIND or (tuning and not _is_verdict(entry))
    ]
    stuck = [entry.path for entry in chosen if not _remove(entry.path) and os.path.lexists(entry.path)]
    if stuck:
        raise ClinferError(f"Can't remove {stuck[0]}: its disk is read-only, or it is another user's.")
    return chosen


def _is_verdict(entry: Entry) -> bool:
    payload = read(entry.kind, entry.path.stem) if entry.path.suffix == ".clinfer" else None
    return payload is not None and payload[: len(VERDICT_START)] == VERDICT_START


def _entry_path(kind: str, key: str, root: Path | None) -> Path:
    if not (_NAME.fullmatch(kind) and _NAME.fullmatch(key)):
        raise ValueError(f"not a cache kind and key: {kind!r}, {key!r}")
    return (root or cache_dir()) / kind / f"{key}.clinfer"


def _read_file(path: Path, key: str) -> memoryview | None:
    with open(path, "rb", buffering=0) as file:
        descriptor = file.fileno()
        status = os.fstat(descriptor)
        size = status.st_size - _TRAILER.size
        if size < 0:
            return None
        # Linux's own read-ahead makes pieces of megabytes, and one row read of a table then maps a whole one.
        _advise(descriptor, 0, 0, "POSIX_FADV_RANDOM")
        block = _new_block(size)
        if _trailer_of(descriptor, key, size, block) != os.pread(descriptor, _TRAILER.size, size):
            return None
        with contextlib.suppress(OSError):  # the modification time is left to tell of writes
            os.utime(descriptor, ns=(time.time_ns(), status.st_mtime_ns))
        if size <= _BLOCK:
            return block[:size]
        mapped = MappedEntry(descriptor, size, access=mmap.ACCESS_COPY)
        mapped.watch(file, key, status)
        return memoryview(mapped)


def _new_block(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, min(size + 1, _BLOCK), access=mmap.ACCESS_COPY))  # whole pages


def _trailer_of(descriptor: int, key: str, size: int, block: memoryview) -> bytes | None:
    """Read through small blocks and not a mapping, which would make the whole entry resident."""

    def checksum_from(first: int) -> int | None:
        checksum, room = (0, _new_block(size)) if first else (zlib.crc32(key.encode()), block)
        for start in range(first, min(first + _SPAN, size), _BLOCK):
            part = room[: min(_BLOCK, size - start)]
            _advise(descriptor, start + _BLOCK, 4 * _BLOCK, "POSIX_FADV_WILLNEED")
            if os.preadv(descriptor, [part], start) != len(part):
                return None
            checksum = zlib.crc32(part, checksum)
        return checksum

    if size <= _SPAN:
        found = [checksum_from(0)]
    else:
        with Threads(min(usable_cores(), _MOST_THREADS), "clinfer-check") as pool:
            found = [*pool.map(checksum_from, range(0, size, _SPAN))]
    checksums = [checksum for checksum in found if checksum is not None]
    return _TRAILER.pack(_MAGIC, _VERSION, size, _combined(checksums)) if checksums == found else None


def _add_to_checksums(checksums: list[int], size: int, chunk: bytes | memoryview) -> int:
    """Gives the size with the chunk."""
    rest = memoryview(chunk).cast("B") if len(chunk) else b""
    while rest:
        if size == len(checksums) * _SPAN:
            checksums.append(0)
        room = len(checksums) * _SPAN - size
        part, rest = rest[:room], rest[room:]
        checksums[-1], size = zlib.crc32(part, checksums[-1]), size + len(part)
    return size


def _combined(checksums: list[int]) -> int:
    first, *others = checksums
    return zlib.crc32(struct.pack(f"<{len(others)}I", *others), first)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _advise(descriptor: int, start: int, length: int, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, start, length, getattr(os, advice))


def _scan(root: Path) -> Iterator[Entry]:
    for path in root.glob("*/*.clinfer*") if os.access(root, os.R_OK | os.X_OK) else ():
        if _OUR_FILE.fullmatch(path.name):
            try:
                status = path.lstat()
            except OSError:  # another process evicted it
                continue
            yield Entry(path.parent.name, path, status.st_size, max(status.st_atime, status.st_mtime))


def _keep_under(limit: int, newest: Path, written: int) -> None:
    root = newest.parent.parent
    _room_left[root] = min(_room_left.get(root, 0), limit // 16) - written
    if _room_left[root] > 0:
        return
    evictable = []
    for entry in _scan(root):
        if entry.path.suffix == ".partial":
            if time.time() - entry.last_used > _ABANDONED_AFTER_S:
                _remove(entry.path)
        elif entry.kind != KEPT_KIND:
            evictable.append(entry)
    total = sum(entry.size for entry in evictable)
    for entry in sorted(evictable, key=lambda entry: entry.last_used):
        if total > limit and entry.path != newest and _remove(entry.path):
            total -= entry.size
    _room_left[root] = limit - total


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
