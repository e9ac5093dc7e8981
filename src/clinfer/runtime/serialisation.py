"""Plans as bytes: a JSON header, then the arrays, page-aligned so that a mapping can be used in place."""

import dataclasses
import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from clinfer.runtime import description, plan, precautions

VERSION = 1
PAGE = 4096
_TABLE_PIECE = 1 << 16
_PREFIX = struct.Struct("<IQ")  # version, header length
_CLASSES: dict[str, Any] = {
    name: item
    for module in (plan, description, precautions)
    for name, item in vars(module).items()
    if dataclasses.is_dataclass(item)
}


def encode(item: object) -> Iterator[bytes | memoryview]:
    blobs: list[memoryview] = []
    tables = {id(weights.data) for weights in getattr(item, "constants", ()) if weights.is_table}
    end = 0

    def blob(data: memoryview) -> list[int]:
        nonlocal end
        start = end
        blobs.extend([data, memoryview(bytes(-data.nbytes % PAGE))])
        end += data.nbytes + blobs[-1].nbytes
        return [start, data.nbytes]

    def plain(part: Any) -> Any:
        if dataclasses.is_dataclass(part):
            return {
                type(part).__name__: [plain(getattr(part, field.name)) for field in dataclasses.fields(part)]
            }
        if isinstance(part, np.ndarray | bytes):
            return {"bytes" if isinstance(part, bytes) else "array": blob(memoryview(part))}  # type: ignore[arg-type]
        if isinstance(part, dict):
            return {"dict": [[key, plain(value)] for key, value in part.items()]}
        if isinstance(part, tuple):
            return {"tuple": [*map(plain, part)]}
        return [*map(plain, part)] if isinstance(part, list) else part

    header = json.dumps(plain(item), separators=(",", ":")).encode()
    yield _PREFIX.pack(VERSION, len(header)) + header + bytes(-(_PREFIX.size + len(header)) % PAGE)
    # Linux caches a file in pieces as large as its writes, and one row read makes a whole piece resident.
    for data in blobs:
        step = _TABLE_PIECE if id(data.obj) in tables else max(data.nbytes, 1)
        yield from (data[start : start + step] for start in range(0, data.nbytes, step))


def decode(data: memoryview) -> Any:
    """None for another version. Arrays are views of `data`."""
    version, length = _PREFIX.unpack_from(data)
    if version != VERSION:
        return None
    header_end = _PREFIX.size + length
    blobs = data[header_end + -header_end % PAGE :]

    def rebuild(tagged: dict[str, Any]) -> Any:
        ((tag, parts),) = tagged.items()
        if tag in ("bytes", "array"):
            view = blobs[parts[0] : parts[0] + parts[1]]
            return bytes(view) if tag == "bytes" else np.frombuffer(view, np.uint8)
        if tag in ("dict", "tuple"):
            return dict(parts) if tag == "dict" else tuple(parts)
        return _CLASSES[tag](*parts)

    return json.loads(bytes(data[_PREFIX.size : header_end]), object_hook=rebuild)


def page_aligned(nbytes: int) -> np.ndarray:
    alignment = PAGE if nbytes >= PAGE else 256
    spare = np.empty(nbytes + alignment, np.uint8)
    return spare[-spare.ctypes.data % alignment :][:nbytes]
