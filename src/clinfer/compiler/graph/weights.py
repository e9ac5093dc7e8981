"""Check each stored tensor against its shape, and give it its data with at most one copy."""

import bisect
import functools
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx

from clinfer.compiler.graph.limits import ELEMENT_TYPES, InvalidModel, check_sizes
from clinfer.compiler.graph.linked import element_name
from clinfer.compiler.graph.parsing import IN_MODEL_FILE
from clinfer.compiler.graph.walk import Body
from clinfer.errors import ClinferError
from clinfer.models.sources import HEAD_BYTES, ModelSource, describe_other_format, weights_path

_LIST_FIELDS = ("float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data")


def check_tensors(bodies: list[Body]) -> None:
    for name, tensor in _stored_tensors(bodies):
        check_sizes(name, tensor.dims)
        if tensor.data_type not in ELEMENT_TYPES:
            raise InvalidModel(f"the tensor {name!r} has the unknown element type {tensor.data_type}")
        # onnx's helpers can leave a tensor marked external after putting its data inside. The data is newer.
        if tensor.data_location == onnx.TensorProto.EXTERNAL and tensor.raw_data:
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        _check_amount(name, tensor)


def _stored_tensors(bodies: list[Body]) -> Iterator[tuple[str, onnx.TensorProto]]:
    for body in bodies:
        sparse = []
        attributes = [(node.name or node.op_type, item) for node in body.node for item in node.attribute]
        if isinstance(body, onnx.GraphProto):
            yield from ((tensor.name, tensor) for tensor in body.initializer)
            sparse += body.sparse_initializer
        else:
            attributes += [(body.name, default) for default in body.attribute_proto]
        for owner, attribute in attributes:
            if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
                yield attribute.t.name or owner, attribute.t
            elif attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            yield from ((tensor.name or owner, tensor) for tensor in attribute.tensors)
        for tensor in sparse:
            yield tensor.values.name, tensor.values
            yield tensor.values.name, tensor.indices


def _check_amount(name: str, tensor: onnx.TensorProto) -> None:
    dtype, kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), element_name(tensor.data_type)
    elements = math.prod(tensor.dims)
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    if is_external or tensor.HasField("raw_data"):
        if dtype.kind == "O":
            raise InvalidModel(f"the string tensor {name!r} is stored as raw bytes")
        unit, needed = "bytes", _byte_count(dtype, elements)
        stored = _stated_length(name, tensor, needed) if is_external else len(tensor.raw_data)
    else:
        unit, needed = "values", elements
        if dtype.kind == "c":
            needed *= 2
        elif _bits_of(dtype) in (2, 4):
            needed = _byte_count(dtype, elements)
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        stored = len(getattr(tensor, field))
        if any(len(getattr(tensor, other)) for other in _LIST_FIELDS if other != field):
            raise InvalidModel(f"the tensor {name!r} holds values of another type than {kind}")
    if stored != needed:
        raise InvalidModel(
            f"the tensor {name!r} holds {stored:,} {unit}, but its shape {list(tensor.dims)} of "
            f"{kind} needs {needed:,}"
        )


def _stated_length(name: str, tensor: onnx.TensorProto, default: int) -> int:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location")
    numbers = [entries.get("offset", "0"), entries.get("length", "0")]
    if not location or isinstance(location, bytes) or not all(str(text).isdecimal() for text in numbers):
        raise InvalidModel(f"the tensor {name!r} has no valid place for its external data")
    return int(numbers[1]) or default


def _bits_of(dtype: np.dtype) -> int:
    if dtype.itemsize > 1 or dtype.kind == "b":
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits)


def _byte_count(dtype: np.dtype, elements: int) -> int:
    return (elements * _bits_of(dtype) + 7) // 8


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    """Of a tensor that holds its own data. Strings stay bytes, since they needn't be UTF-8."""
    if tensor.data_type == onnx.TensorProto.STRING:
        return np.array([*tensor.string_data], object).reshape(tensor.dims)
    return onnx.numpy_helper.to_array(tensor)


class WeightReader:
    """Reads tensors out of the model file, and out of the external files that it names."""

    def __init__(self, source: ModelSource, stream: BinaryIO, bodies: list[Body]) -> None:
        self._source, self._bodies = source, bodies
        self._stream = stream
        self._size = stream.seek(0, io.SEEK_END)
        self._paths: dict[str, Path] = {}
        self._contents: dict[Path, tuple[list[np.ndarray], int]] = {}  # its spans' data, and its size

    @property
    def external_files(self) -> tuple[Path, ...]:
        return tuple(sorted(self._contents))

    def read(self, tensor: onnx.TensorProto) -> np.ndarray:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return array_of(tensor)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        location, start, length = _place_of(tensor)
        if location == IN_MODEL_FILE:
            data = self._read_own(start, length)
        else:
            data = self._read_external(tensor.name, location, start, length)
        if _bits_of(dtype) < 8:
            return array_of(
                onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            )
        array = np.require(data.view(dtype).reshape(tensor.dims), requirements="A")
        array.flags.writeable = False
        return array

    def _read_own(self, offset: int, length: int) -> np.ndarray:
        if offset + length > self._size:
            raise InvalidModel("a tensor's data lies past the end of the file")
        data = np.empty(length, np.uint8)
        self._stream.seek(offset)
        if self._stream.readinto(data) != length:  # type: ignore[attr-defined]
            raise InvalidModel("it was truncated while being read")
        return data

    @functools.cached_property
    def _spans(self) -> dict[str, list[range]]:
        """By file. Each gets an array of its own, which is aligned, and can be freed before the others."""
        tensors = (tensor for _, tensor in _stored_tensors(self._bodies))
        places = (_place_of(item) for item in tensors if item.data_location == onnx.TensorProto.EXTERNAL)
        spans: dict[str, list[range]] = defaultdict(list)
        for file, start, length in sorted((self._file_at(name), at, size) for name, at, size in places):
            if (own := spans[file]) and start < own[-1].stop:  # tensors may share their bytes
                own[-1] = range(own[-1].start, max(own[-1].stop, start + length))
            else:
                own.append(range(start, start + length))
        return spans

    def _file_at(self, location: str) -> str:
        return os.path.normpath(os.path.join(os.path.dirname(self._source.path or ""), location))

    def _read_external(self, name: str, location: str, start: int, length: int) -> np.ndarray:
        if location not in self._paths:
            self._paths[location] = weights_path(self._source, location)
        path, spans = self._paths[location], self._spans[self._file_at(location)]
        if path not in self._contents:
            self._contents[path] = self._source.read_weights(path, spans)
        arrays, size = self._contents[path]
        if start + length > size:
            with self._source.open(path) as stream:
                meaning = describe_other_format(stream.read(HEAD_BYTES))
            cause = f"It is {meaning}" if meaning else "It is truncated, or belongs to another model"
            raise ClinferError(
                f"The weights file '{path}' has {size:,} bytes, but the tensor {name!r} of "
                f"'{self._source.label}' ends at byte {start + length:,}. {cause}."
            )
        number = bisect.bisect(spans, start, key=lambda span: span.start) - 1
        return arrays[number][start - spans[number].start :][:length]


def _place_of(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    """The location, offset and length of external data."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries["location"], int(entries.get("offset", 0)), _byte_count(dtype, math.prod(tensor.dims))
