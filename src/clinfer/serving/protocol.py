"""The HTTP bodies of the Open Inference Protocol, with the binary tensor extension."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from clinfer.errors import ClinferError
from clinfer.tools.tensors import DATATYPES, DTYPES, Tensors, is_float

HEADER_LENGTH = "inference-header-content-length"
MAX_TENSORS = 4096
# As Python objects, numbers take ten times their room. So only a slice of a tensor is converted at a time.
SLICE = 1 << 18
_MAX_RANK = 16
_MAX_SIZE = 2**31 - 1
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b'[],"{'))
_STRING_OR_REST = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|[^"]+')
_MOST_RUNS = 64 * MAX_TENSORS  # more strings than any request needs; each takes room while it is rewritten
_NOT_FINITE = (b"NaN", b"Infinity", b"-Infinity")


class _Parameters(msgspec.Struct):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    shared_memory_region: Any = None
    classification: Any = None


class _Entry(msgspec.Struct):
    name: str
    datatype: str | None = None
    shape: list[int] | None = None
    parameters: _Parameters | None = None
    data: msgspec.Raw = msgspec.Raw()


_Entries = Annotated[list[_Entry], msgspec.Meta(max_length=MAX_TENSORS)]


class _Message(msgspec.Struct):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: _Entries | None = None
    outputs: _Entries | None = None


_DECODER = msgspec.json.Decoder(_Message)


class Span(NamedTuple):
    """Where a tensor lies among some raw bytes."""

    dtype: np.dtype
    shape: list[int]
    start: int

    def read(self, data: bytes | memoryview) -> np.ndarray:
        if self.dtype.kind == "b":
            return np.asarray(np.ndarray(self.shape, np.uint8, data, self.start) != 0)
        return np.ndarray(self.shape, self.dtype, data, self.start)


class Head(NamedTuple):
    """What the JSON of a body says."""

    id: str | None
    parts: dict[str, np.ndarray | Span]
    wanted: dict[str, bool]  # the outputs that it names, and whether each is wanted as raw bytes
    all_binary: bool

    def tensors(self, following: memoryview) -> Tensors:
        return {
            name: part.read(following) if isinstance(part, Span) else part
            for name, part in self.parts.items()
        }


class Values(NamedTuple):
    """A slice of a tensor that is yet to be written as JSON."""

    name: str
    array: np.ndarray

    def write(self) -> bytes:
        array = self.array.astype(np.float64) if is_float(self.array.dtype) else self.array
        if not np.isfinite(array).all():
            raise ClinferError(
                f"Tensor '{self.name}' holds NaN or infinity, which JSON can't carry. Ask for binary "
                'outputs, with "parameters": {"binary_data_output": true}.'
            )
        return msgspec.json.encode(array.tolist())[1:-1]


def encode_body(
    message: Mapping[str, Any], key: str, tensors: Tensors, binary: Collection[str]
) -> tuple[bytes, int | None]:
    """`message` with `tensors` under `key`. Returns the body and, if bytes follow the JSON, its length."""
    pieces = json_pieces(message, key, tensors, binary)
    text = b"".join(piece.write() if isinstance(piece, Values) else piece for piece in pieces)
    following = raw_pieces(tensors, binary)
    return b"".join([text, *following]), len(text) if following else None


def json_pieces(
    message: Mapping[str, Any], key: str, tensors: Tensors, binary: Collection[str]
) -> Iterator[bytes | Values]:
    """The JSON of a body, in order, with the slow work left to the caller."""
    yield msgspec.json.encode({**message, key: []}).removesuffix(b"]}")
    for index, (name, array) in enumerate(tensors.items()):
        if index:
            yield b","
        entry = entry_of(name, array)
        if name in binary:
            yield msgspec.json.encode({**entry, "parameters": {"binary_data_size": array.nbytes}})
            continue
        yield msgspec.json.encode({**entry, "data": []}).removesuffix(b"]}")
        flat = array.ravel()
        for start in range(0, flat.size, SLICE):
            if start:
                yield b","
            yield Values(name, flat[start : start + SLICE])
        yield b"]}"
    yield b"]}"


def entry_of(name: str, array: np.ndarray) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}


def raw_pieces(tensors: Tensors, binary: Collection[str]) -> list[memoryview]:
    return [array.ravel().view(np.uint8).data for name, array in tensors.items() if name in binary]


def decode_body(body: bytes, key: str, header_length: str | None) -> tuple[Head, Tensors]:
    """`key` is "inputs" or "outputs"."""
    text, following = split_body(body, header_length)
    head = read_head(text, key, len(following))
    return head, head.tensors(following)


def split_body(body: bytes, header_length: str | None) -> tuple[bytes, memoryview]:
    """The JSON, and the bytes that follow it."""
    if header_length is None:
        return body, memoryview(b"")
    if not (header_length.isdecimal() and len(header_length) < 19 and int(header_length) <= len(body)):
        raise ClinferError(
            f"Inference-Header-Content-Length is {header_length!r:.40}, and the body has {len(body)} bytes."
        )
    return body[: int(header_length)], memoryview(body)[int(header_length) :]


def read_head(text: bytes, key: str, following: int) -> Head:
    message = _read_message(text)
    if getattr(message, key) is None:
        raise ClinferError(f"The body must be a JSON object with '{key}'.")
    parts: dict[str, np.ndarray | Span] = {}
    offset = 0
    for entry in getattr(message, key):
        name, size = entry.name, _parameters_of(entry).binary_data_size
        if name in parts:
            raise ClinferError(f"Tensor '{name}' is given twice.")
        if size is None:
            parts[name] = tensor_from_values(name, entry.datatype, entry.shape, *_read_values(entry))
        elif 0 <= size <= following - offset:
            parts[name] = span(name, entry.datatype, entry.shape, offset, size)
            offset += size
        else:
            raise ClinferError(
                f"Tensor '{name}' has a binary_data_size of {size!r:.40}, "
                f"and {following - offset} bytes are left in the body."
            )
    if offset != following:
        raise ClinferError(f"The body ends with {following - offset} bytes that belong to no tensor.")
    all_binary = bool(message.parameters and message.parameters.binary_data_output)
    asked = {entry.name: _parameters_of(entry).binary_data for entry in message.outputs or ()}
    wanted = {name: all_binary if binary is None else binary for name, binary in asked.items()}
    return Head(message.id, parts, wanted, all_binary)


def _read_message(text: bytes) -> _Message:
    try:
        if (encoding := json.detect_encoding(text)) != "utf-8":
            text = text.decode(encoding).encode()
        if any(word in text for word in _NOT_FINITE):
            text = _STRING_OR_REST.sub(lambda run: run[1] or _quote_not_finite(run[0]), text, _MOST_RUNS)
        return _DECODER.decode(text)
    except msgspec.ValidationError as error:
        raise ClinferError(f"The body is not valid JSON for this protocol: {error}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ClinferError(f"The body is not valid JSON: {error}.") from None


def _quote_not_finite(text: bytes) -> bytes:
    """Python's clients write these bare, as in a mask of -Infinity, and msgspec reads only strict JSON."""
    return text.replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"').replace(b'-"I', b'"-I')


def _parameters_of(entry: _Entry) -> _Parameters:
    parameters = entry.parameters or _Parameters()
    given = (name for name in parameters.__struct_fields__ if getattr(parameters, name) is not None)
    refuse_extensions(entry.name, given)
    return parameters


def _read_values(entry: _Entry) -> tuple[int, Iterator[list[Any]]]:
    """How many values an entry's list holds, flat or nested, and slices of them. It is valid JSON."""
    text = bytes(entry.data)
    if not text.startswith(b"["):
        raise ClinferError(f"Tensor '{entry.name}' needs a list as 'data', or a binary_data_size.")
    if has_words := b'"' in text:
        for word in _NOT_FINITE:
            text = text.replace(b'"%s"' % word, word)
    punctuation = text.translate(None, _ALL_BUT_PUNCTUATION)
    if b'"' in punctuation or b"{" in punctuation:
        raise ClinferError(f"Tensor '{entry.name}' holds a string or an object among its values.")
    text = text.translate(None, b"[] \t\r\n")
    count = text.count(b",") + 1 if text.strip(b",") else 0
    has_empty_row = text.startswith(b",") or text.endswith(b",") or b",," in text
    if punctuation != _like_its_first_rows(punctuation) or (count and has_empty_row):
        raise ClinferError(f"Tensor '{entry.name}' has rows of different lengths.")

    def slices() -> Iterator[list[Any]]:
        start = 0
        while count and start < len(text):
            comma = text.find(b",", start + SLICE)
            end = len(text) if comma < 0 else comma
            yield (json.loads if has_words else msgspec.json.decode)(b"[%s]" % text[start:end])
            start = end + 1

    return count, slices()


def _like_its_first_rows(punctuation: bytes) -> bytes:
    """The brackets and commas that a nested list would have if every row were like the first."""
    depth, row = len(punctuation) - len(punctuation.lstrip(b"[")), b""
    for level in range(1, min(depth, _MAX_RANK) + 1):
        first_row_bytes = punctuation.find(b"]" * level) + level - (depth - level)
        others = (first_row_bytes - 1) // (len(row) + 1) - 1
        row = b"[%s%s]" % (row, (b"," + row) * others)
    return row


def refuse_extensions(name: str, parameters: Iterable[str]) -> None:
    """Ignoring one of these would give the client something other than it asked for."""
    for parameter in parameters:
        if parameter in ("shared_memory_region", "classification"):
            raise ClinferError(f"Tensor '{name}' asks for '{parameter}', which this server doesn't offer.")


def span(name: str, datatype: Any, shape: Any, start: int, size: int) -> Span:
    dtype, count = _check_description(name, datatype, shape)
    if size != count * dtype.itemsize:
        raise ClinferError(
            f"Tensor '{name}' has {size} bytes, and {datatype} {shape} needs {count * dtype.itemsize}."
        )
    return Span(dtype, shape, start)


def tensor_from_values(
    name: str, datatype: Any, shape: Any, count: int, slices: Iterable[list[Any]]
) -> np.ndarray:
    dtype, needed = _check_description(name, datatype, shape)
    if count != needed:
        raise ClinferError(f"Tensor '{name}' has {count} values, and shape {shape} needs {needed}.")
    allowed = {int, float} if is_float(dtype) else {bool} if dtype.kind == "b" else {int}
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    read_as = np.float64 if is_float(dtype) else dtype
    array, filled = np.empty(count, dtype), 0
    try:
        for values in slices:
            if not set(map(type, values)) <= allowed:
                wrong = next(value for value in values if type(value) not in allowed)
                raise ClinferError(f"Tensor '{name}' is {datatype}, and holds {wrong!r:.40}.")
            if limits and not limits.min <= min(values) <= max(values) <= limits.max:
                raise OverflowError
            with np.errstate(over="raise"):
                array[filled : filled + len(values)] = np.array(values, read_as)
            filled += len(values)
    except (OverflowError, FloatingPointError, ValueError):  # the last for a number too long to parse
        raise ClinferError(f"Tensor '{name}' holds a value outside the range of {datatype}.") from None
    return array.reshape(shape)


def _check_description(name: str, datatype: Any, shape: Any) -> tuple[np.dtype, int]:
    if datatype not in DTYPES:
        raise ClinferError(f"Tensor '{name}' has datatype {datatype!r:.40}. Use one of {', '.join(DTYPES)}.")
    if shape is None or len(shape) > _MAX_RANK or any(size < 0 for size in shape):
        raise ClinferError(f"Tensor '{name}' needs a 'shape' of up to {_MAX_RANK} sizes, none negative.")
    if math.prod(filter(None, shape)) > _MAX_SIZE:  # an empty tensor too: its other sizes shape the outputs
        raise ClinferError(f"Tensor '{name}' has a shape of more than {_MAX_SIZE} elements.")
    return DTYPES[datatype], math.prod(shape)
