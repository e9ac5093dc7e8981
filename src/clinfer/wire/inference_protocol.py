"""The HTTP bodies of the Open Inference Protocol, with the binary tensor extension."""

import functools
import json
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from clinfer.errors import ClinferError
from clinfer.wire.tensors import DATATYPES, DTYPES, Tensors, is_float

HEADER_LENGTH = "inference-header-content-length"
_MAX_RANK = 16
_MAX_SIZE = 2**31 - 1
_LONGEST_REMEMBERED = 2048  # bytes of JSON
_COMPACT = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class _Span(NamedTuple):
    """Where a tensor lies among the bytes that follow the JSON."""

    dtype: np.dtype
    shape: list[int]
    start: int

    def read(self, data: bytes | memoryview) -> np.ndarray:
        if self.dtype.kind == "b":
            return np.asarray(np.ndarray(self.shape, np.uint8, data, self.start) != 0)
        return np.ndarray(self.shape, self.dtype, data, self.start)


def encode_body(
    message: dict[str, Any], key: str, tensors: Tensors, binary: Collection[str]
) -> tuple[bytes, int | None]:
    """`message` with `tensors` under `key`. Returns the body and, if bytes follow the JSON, its length."""
    entries, blobs = [], []
    for name, array in tensors.items():
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if name in binary:
            entry["parameters"] = {"binary_data_size": array.nbytes}
            blobs.append(array.ravel().view(np.uint8).data)
        else:
            entry["data"] = (array.astype(np.float64) if is_float(array.dtype) else array).ravel().tolist()
        entries.append(entry)
    header = _COMPACT.encode({**message, key: entries}).encode()
    return b"".join([header, *blobs]), len(header) if blobs else None


def decode_body(body: bytes, key: str, header_length: str | None) -> tuple[dict[str, Any], Tensors]:
    """The JSON message and the tensors under `key`, which is "inputs" or "outputs". Change neither."""
    length = _json_length(body, header_length)
    recurs = length <= _LONGEST_REMEMBERED and length < len(body)  # only the bytes differ, most times
    message, parts = (_recall_json if recurs else _read_json)(body[:length], key, len(body) - length)
    data = memoryview(body)[length:]
    return message, {
        name: part.read(data) if isinstance(part, _Span) else part for name, part in parts.items()
    }


def _read_json(text: bytes, key: str, following: int) -> tuple[dict[str, Any], dict[str, np.ndarray | _Span]]:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ClinferError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(message, dict) or key not in message:
        raise ClinferError(f"The body must be a JSON object with '{key}'.")
    parts: dict[str, np.ndarray | _Span] = {}
    offset = 0
    for entry in named_entries(message, key):
        name, parameters = entry["name"], parameters_of(entry)
        if name in parts:
            raise ClinferError(f"Tensor '{name}' is given twice.")
        refuse_extensions(name, parameters)
        datatype, shape = entry.get("datatype"), entry.get("shape")
        if "binary_data_size" in parameters:
            size = parameters["binary_data_size"]
            if type(size) is not int or not 0 <= size <= following - offset:
                raise ClinferError(
                    f"Tensor '{name}' has a binary_data_size of {size!r:.40}, "
                    f"and {following - offset} bytes are left in the body."
                )
            parts[name] = _span(name, datatype, shape, offset, size)
            offset += size
        elif isinstance(entry.get("data"), list):
            parts[name] = tensor_from_values(name, datatype, shape, entry["data"])
        else:
            raise ClinferError(f"Tensor '{name}' needs a list as 'data', or a binary_data_size.")
    if offset != following:
        raise ClinferError(f"The body ends with {following - offset} bytes that belong to no tensor.")
    return message, parts


_recall_json = functools.lru_cache(256)(_read_json)


def named_entries(message: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = message.get(key)
    if entries is None:
        return []
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries
    ):
        raise ClinferError(f"'{key}' must be a list of objects, each with a 'name'.")
    return entries


def parameters_of(entry: dict[str, Any]) -> dict[str, Any]:
    parameters = entry.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise ClinferError("'parameters' must be an object.")
    return parameters


def refuse_extensions(name: str, parameters: Iterable[str]) -> None:
    """Ignoring one of these would give the client something other than it asked for."""
    for parameter in parameters:
        if parameter in ("shared_memory_region", "classification"):
            raise ClinferError(f"Tensor '{name}' asks for '{parameter}', which this server doesn't offer.")


def tensor_from_bytes(name: str, datatype: Any, shape: Any, data: bytes | memoryview) -> np.ndarray:
    return _span(name, datatype, shape, 0, len(data)).read(data)


def _span(name: str, datatype: Any, shape: Any, start: int, size: int) -> _Span:
    dtype, count = _check_description(name, datatype, shape)
    if size != count * dtype.itemsize:
        raise ClinferError(
            f"Tensor '{name}' has {size} bytes, and {datatype} {shape} needs {count * dtype.itemsize}."
        )
    return _Span(dtype, shape, start)


def tensor_from_values(name: str, datatype: Any, shape: Any, values: list[Any]) -> np.ndarray:
    dtype, count = _check_description(name, datatype, shape)
    for _ in shape:
        if values and all(type(row) is list for row in values):
            if len(set(map(len, values))) > 1:
                raise ClinferError(f"Tensor '{name}' has rows of different lengths.")
            values = [value for row in values for value in row]
    allowed = {int, float} if is_float(dtype) else {bool} if dtype.kind == "b" else {int}
    if not set(map(type, values)) <= allowed:
        wrong = next(value for value in values if type(value) not in allowed)
        shown = type(wrong).__name__ if isinstance(wrong, list | dict) else f"{wrong!r:.40}"
        raise ClinferError(f"Tensor '{name}' is {datatype}, and holds {shown}.")
    if len(values) != count:
        raise ClinferError(f"Tensor '{name}' has {len(values)} values, and shape {shape} needs {count}.")
    try:
        if dtype.kind in "iu" and values:
            limits = np.iinfo(dtype)
            if not limits.min <= min(values) <= max(values) <= limits.max:
                raise OverflowError
        with np.errstate(over="raise"):
            return np.array(values, np.float64 if is_float(dtype) else dtype).astype(dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise ClinferError(f"Tensor '{name}' holds a value outside the range of {datatype}.") from None


def _check_description(name: str, datatype: Any, shape: Any) -> tuple[np.dtype, int]:
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise ClinferError(f"Tensor '{name}' has datatype {datatype!r:.40}. Use one of {', '.join(DTYPES)}.")
    if (
        not isinstance(shape, list)
        or len(shape) > _MAX_RANK
        or not all(type(size) is int and size >= 0 for size in shape)
    ):
        raise ClinferError(f"Tensor '{name}' needs a 'shape' of up to {_MAX_RANK} sizes, none negative.")
    if math.prod(filter(None, shape)) > _MAX_SIZE:  # an empty tensor too: its other sizes shape the outputs
        raise ClinferError(f"Tensor '{name}' has a shape of more than {_MAX_SIZE} elements.")
    return DTYPES[datatype], math.prod(shape)


def _json_length(body: bytes, header_length: str | None) -> int:
    if header_length is None:
        return len(body)
    if not (header_length.isdecimal() and len(header_length) < 19 and int(header_length) <= len(body)):
        raise ClinferError(
            f"Inference-Header-Content-Length is {header_length!r:.40}, and the body has {len(body)} bytes."
        )
    return int(header_length)
