"""The disk cache: checksummed files, written atomically, evicted least recently used first.

An entry is its payload followed by a trailer, so a mapped payload starts on a page boundary.
The cache is only ever a short cut: no fault of the disk fails a read or a write.
"""

import contextlib
import hashlib
import io
import mmap
import os
import re
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError

DEFAULT_LIMIT = 8 << 30
KEPT_KIND = "tuning"  # costs minutes to make again, so it is never evicted

_TRAILER = struct.Struct("<8sIQI")  # magic, format version, payload size, CRC-32
_MAGIC = b"clinfer\0"
_VERSION = 1
_BLOCK = 1 << 20
_ABANDONED_AFTER_S = 3600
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


def cache_dir() -> Path:
    if chosen := os.environ.get("CLINFER_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("clinfer")


def size_limit() -> int:
    text = os.environ.get("CLINFER_CACHE_LIMIT", "").strip()
    if not text:
        return DEFAULT_LIMIT
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.upper())
    if not match:
        raise ClinferError(f"CLINFER_CACHE_LIMIT is {text!r}. Give a size such as 500M or 4G.")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def cache_key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:40]


def read(kind: str, key: str) -> memoryview | None:
    """The payload, or None if it is absent or damaged. Writing to the view never changes the entry."""
    path = _entry_path(kind, key)
    try:
        with open(path, "rb", buffering=0) as file:
            payload = _checked_payload(file, key)
    except OSError:
        return None
    if payload is not None:
        with contextlib.suppress(OSError):
            os.utime(path)
    return payload


def write(kind: str, key: str, chunks: Iterable[bytes | memoryview]) -> None:
    path = _entry_path(kind, key)
    limit = size_limit()
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    size, checksum = 0, zlib.crc32(key.encode())
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with open(partial, "xb") as file:
            for chunk in chunks:
                size += file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
                if size > limit and kind != KEPT_KIND:
                    return
            file.write(_TRAILER.pack(_MAGIC, _VERSION, size, checksum))
        os.replace(partial, path)
    except OSError:
        return
    finally:
        _remove(partial)
    _keep_under(limit, path, size + _TRAILER.size)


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
    """Remove the entries and return them. Tuning results stay unless asked for."""
    chosen = [entry for entry in _scan(cache_dir()) if tuning or entry.kind != KEPT_KIND]
    stuck = [entry.path for entry in chosen if not _remove(entry.path) and os.path.lexists(entry.path)]
    if stuck:
        raise ClinferError(f"Can't remove {stuck[0]}: its disk is read-only, or it is another user's.")
    return chosen


def _entry_path(kind: str, key: str) -> Path:
    if not (_NAME.fullmatch(kind) and _NAME.fullmatch(key)):
        raise ValueError(f"not a cache kind and key: {kind!r}, {key!r}")
    return cache_dir() / kind / f"{key}.clinfer"


def _checked_payload(file: io.FileIO, key: str) -> memoryview | None:
    size = os.fstat(file.fileno()).st_size - _TRAILER.size
    if size < 0:
        return None
    trailer = os.pread(file.fileno(), _TRAILER.size, size)
    # Linux's own read-ahead makes pieces of megabytes, and one row read of a table then maps a whole piece.
    _advise(file, 0, 0, "POSIX_FADV_RANDOM")
    # Checked through one small block and not the mapping, which would make the whole entry resident.
    block = memoryview(bytearray(min(size, _BLOCK)))
    checksum = zlib.crc32(key.encode())
    for start in range(0, size, _BLOCK):
        part = block[: min(_BLOCK, size - start)]
        _advise(file, start + _BLOCK, 4 * _BLOCK, "POSIX_FADV_WILLNEED")
        if file.readinto(part) != len(part):
            return None
        checksum = zlib.crc32(part, checksum)
    if trailer != _TRAILER.pack(_MAGIC, _VERSION, size, checksum):
        return None
    if size <= _BLOCK:
        return block
    return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))


def _advise(file: io.FileIO, start: int, length: int, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(file.fileno(), start, length, getattr(os, advice))


def _scan(root: Path) -> Iterator[Entry]:
    for path in root.glob("*/*.clinfer*") if os.access(root, os.R_OK | os.X_OK) else ():
        if _OUR_FILE.fullmatch(path.name):
            try:
                status = path.lstat()
            except OSError:  # another process evicted it
                continue
            yield Entry(path.parent.name, path, status.st_size, status.st_mtime)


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
