"""Parse a model file, leaving its large tensors where they are.

protobuf would hold the weights three times: as the file's bytes, in the message, and in each array taken
from it. This walks the wire format down to each large `raw_data`, and hands protobuf a reference to that
place in the file. It also refuses a file of too many nodes before any of them is built.
"""

import io
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from clinfer.compiler.graph.limits import MAX_FIELDS, MAX_NESTING, MAX_NODES, InvalidModel, PastLimit

IN_MODEL_FILE = "<the model file>"  # the external location of a tensor that was left in place

_SMALL = 4096  # a shorter message is passed on unread
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = 9
# For each message, the fields that lead to tensors, by their numbers in onnx.proto.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# Lists that may hold a field for each of a million elements. Their messages are passed on from there.
_LONG_LISTS = {"attribute": {7, 8, 9}, "tensor": {4, 5, 6, 7, 10, 11}}


class Unparsable(InvalidModel):
    """The bytes are not a whole ONNX file."""


def parse_model(stream: BinaryIO) -> onnx.ModelProto:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    try:
        return onnx.ModelProto.FromString(_Scanner(stream, size).copy("model", size, 0))
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise PastLimit("the nesting of its graphs", MAX_NESTING) from error
        raise Unparsable(f"it is damaged, or is not an ONNX model ({error})") from error


class _Scanner:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream = stream
        self.size = size
        self.fields = 0
        self.nodes = 0

    def copy(self, kind: str, end: int, nesting: int) -> bytes:
        """The message that runs from here to `end`, without its large tensors' data."""
        if nesting > MAX_NESTING + 1:
            raise PastLimit("the nesting of its graphs", MAX_NESTING)
        pieces = []
        reference = b""  # goes last: of two values of data_location, the later one counts
        while (start := self.stream.tell()) < end:
            tag = self._varint()
            number, wire_type = tag >> 3, tag & 7
            if number in _LONG_LISTS.get(kind, ()):
                pieces.append(self._read(start, end))
                break
            length = self._length(wire_type)
            body = self.stream.tell()
            self._check_fits(body + length, end)
            child = _CHILDREN[kind].get(number) if wire_type == _DELIMITED else None
            self._count(child)
            if length >= _SMALL and child:
                inner = self.copy(child, body + length, nesting + (child == "graph"))
                pieces += [_encode_varint(tag), _encode_varint(len(inner)), inner]
            elif length and (kind, number, wire_type) == ("tensor", _RAW_DATA, _DELIMITED):
                reference = _reference(body, length)
                self.stream.seek(body + length)
            else:
                pieces.append(self._read(start, body + length))
        return b"".join([*pieces, reference])

    def _count(self, child: str | None) -> None:
        self.fields += 1
        self.nodes += child == "node"
        if self.nodes > MAX_NODES:
            raise PastLimit("its number of nodes", MAX_NODES)
        if self.fields > MAX_FIELDS:
            raise PastLimit("its number of entries", MAX_FIELDS)

    def _check_fits(self, field_end: int, message_end: int) -> None:
        if field_end <= message_end:
            return
        self.stream.seek(0)
        if message_end == self.size and self.stream.read(1) == b"\x08":
            raise Unparsable(f"it is truncated, with {self.size:,} of at least {field_end:,} bytes")
        raise Unparsable("it is damaged, or is not an ONNX model")

    def _length(self, wire_type: int) -> int:
        if wire_type == _DELIMITED:
            return self._varint()
        if wire_type == _VARINT:
            self._varint()
            return 0
        if wire_type in (_FIXED32, _FIXED64):
            return 4 if wire_type == _FIXED32 else 8
        raise Unparsable("it is damaged, or is not an ONNX model")

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.stream.read(1)
            if not byte:
                self._check_fits(self.size + 1, self.size)
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise Unparsable("it is damaged, or is not an ONNX model")

    def _read(self, start: int, end: int) -> bytes:
        self.stream.seek(start)
        return self.stream.read(end - start)


def _reference(offset: int, length: int) -> bytes:
    """Fields that, appended to a tensor, say where in the model file its data is."""
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": IN_MODEL_FILE, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
