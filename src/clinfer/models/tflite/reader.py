"""A .tflite flatbuffer as plain records: tensors with their values, and operators with their options."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.errors import UnsupportedError, import_extra
from clinfer.models.tflite.sparsity import densify

_NUMPY_NAMES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32", "bool")
_TYPES = {name.upper(): np.dtype(name) for name in _NUMPY_NAMES} | {"INT4": np.dtype("int8")}
_BUILTIN_CODE_SLOT = 10
READING_ERRORS = (struct.error, LookupError, ValueError, TypeError, OverflowError, AttributeError)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int | None, ...]  # None where the model leaves a size open
    dtype: np.dtype
    scale: np.ndarray | None = None  # with `zero_point`, if integers stand for real numbers
    zero_point: np.ndarray | None = None
    stored: np.ndarray | None = None  # a constant's values, dense, with an element for each
    axis: int = 0  # of a constant's scales
    four_bits: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    def real_values(self) -> np.ndarray | None:
        if self.stored is None or self.scale is None or self.zero_point is None:
            return self.stored
        along = [-1 if each == self.axis else 1 for each in range(self.stored.ndim)]
        return ((self.stored - self.zero_point.reshape(along)) * self.scale.reshape(along)).astype(np.float32)


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Any  # the schema's table, if there is one
    custom_options: bytes

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.options, name)() if hasattr(self.options, name) else default


@dataclass(frozen=True)
class Model:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


class Reader:
    """Reads the first subgraph, which is the model. Others are the bodies of its control flow."""

    def __init__(self, data: bytes) -> None:
        self._schema, self._data = import_extra("tflite", "tflite"), data
        self._int32 = import_extra("flatbuffers.number_types", "tflite").Int32Flags
        self._root = self._schema.Model.GetRootAsModel(data, 0)
        self._graph = self._list(self._root, "Subgraphs")[0]
        self._type_names = _names_of(self._schema.TensorType)
        self._option_names = _names_of(self._schema.BuiltinOptions)
        self._kinds = [self._kind(code) for code in self._list(self._root, "OperatorCodes")]

    def operator_names(self) -> set[str]:
        return {self._kinds[operator.OpcodeIndex()] for operator in self._list(self._graph, "Operators")}

    def model(self) -> Model:
        tensors = [self._tensor(*each) for each in enumerate(self._list(self._graph, "Tensors"))]
        operators = tuple(
            Operator(
                self._kinds[operator.OpcodeIndex()],
                tuple(None if index < 0 else tensors[index] for index in _numbers(operator.InputsAsNumpy)),
                tuple(tensors[index] for index in _numbers(operator.OutputsAsNumpy)),
                self._options(operator),
                bytes(_numbers(operator.CustomOptionsAsNumpy)),
            )
            for operator in self._list(self._graph, "Operators")
        )
        inputs, outputs = (
            tuple(tensors[index] for index in _numbers(ports))
            for ports in (self._graph.InputsAsNumpy, self._graph.OutputsAsNumpy)
        )
        return Model(inputs, outputs, operators)

    def _list(self, table: Any, field: str) -> list[Any]:
        length = getattr(table, f"{field}Length")()
        if 4 * length > len(self._data):
            raise ValueError(f"it claims {length} {field.lower()}")
        return [getattr(table, field)(index) for index in range(length)]

    def _kind(self, code: Any) -> str:
        # Writers fill in either field. The schema package's BuiltinCode() hides the newer one's small values.
        newer = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, self._int32)
        number = max(newer, code.DeprecatedBuiltinCode())
        if number == self._schema.BuiltinOperator.CUSTOM:
            return code.CustomCode().decode(errors="replace")
        return _names_of(self._schema.BuiltinOperator).get(number, f"built-in operator {number}")

    def _options(self, operator: Any) -> Any:
        table = operator.BuiltinOptions()
        if table is None or not operator.BuiltinOptionsType():
            return None
        options = getattr(self._schema, self._option_names[operator.BuiltinOptionsType()])()
        options.Init(table.Bytes, table.Pos)
        return options

    def _tensor(self, index: int, stored: Any) -> Tensor:
        name = (stored.Name() or b"").decode(errors="replace") or f"tensor_{index}"
        type_name = self._type_names.get(stored.Type(), str(stored.Type()))
        if type_name not in _TYPES:
            raise UnsupportedError(f"the tensor '{name}' has the type {type_name}")
        dtype, sizes = _TYPES[type_name], _numbers(stored.ShapeAsNumpy)
        shape = tuple(size if size >= 0 else None for size in _numbers(stored.ShapeSignatureAsNumpy) or sizes)
        quantisation, scale, zero_point = stored.Quantization(), None, None
        if quantisation and quantisation.DetailsType():
            raise UnsupportedError(f"the tensor '{name}' is quantised in blocks or in a custom way")
        has_scale = quantisation and quantisation.ScaleLength()
        if has_scale and dtype.kind in "iu" and quantisation.ScaleAsNumpy().any():
            scale = quantisation.ScaleAsNumpy()
            zero_point = np.array(_numbers(quantisation.ZeroPointAsNumpy) or [0])
        constant = self._values(stored, type_name, sizes)
        axis = 0
        if constant is not None and scale is not None and zero_point is not None:
            scale, zero_point = np.broadcast_arrays(scale, zero_point)
            # Some converters leave a depthwise filter's axis, 3, on its bias.
            axis = min(quantisation.QuantizedDimension(), len(sizes) - 1)
            if scale.size > 1 and (axis < 0 or scale.size != sizes[axis]):
                raise ValueError(f"the tensor '{name}' has {scale.size} scales for the shape {sizes}")
        return Tensor(name, shape, dtype, scale, zero_point, constant, axis, type_name == "INT4")

    def _values(self, stored: Any, type_name: str, sizes: list[int]) -> np.ndarray | None:
        buffer = self._root.Buffers(stored.Buffer())
        if buffer.DataLength():
            raw = buffer.DataAsNumpy()
        elif hasattr(buffer, "Offset") and buffer.Offset() > 1:  # large models keep it after the flatbuffer
            raw = np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        else:
            return None if math.prod(sizes) else np.zeros(sizes, _TYPES[type_name])
        values = raw.view(_TYPES[type_name])
        if type_name == "INT4":
            values = np.stack([values << 4 >> 4, values >> 4], axis=-1).ravel()[: math.prod(sizes)]
        if sparsity := stored.Sparsity():
            return densify(values, sizes, sparsity, self._schema)
        return values.reshape(sizes)


def _numbers(vector: Callable[[], Any]) -> list[int]:
    found = vector()
    return found.tolist() if isinstance(found, np.ndarray) else []  # a missing vector reads as 0


def _names_of(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name[0] != "_"}
