"""Collects ONNX nodes, and remembers what each TensorFlow Lite tensor has become.

Images are NHWC there and NCHW in ONNX's convolutions. A value stays channels-first for as long as operators
can take it so, which leaves transposes only at the ends of most networks.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from clinfer.errors import UnsupportedError
from clinfer.models.tflite.reader import Operator, Tensor

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)
# What DequantizeLinear takes. Other constants, such as the int64 biases of 16-bit models, become floats.
_ZERO_POINTS = {
    "int4": range(-8, 8),
    "int8": range(-128, 128),
    "uint8": range(256),
    "int16": range(-(1 << 15), 1 << 15),
    "int32": range(1),
}


@dataclass(frozen=True)
class Value:
    name: str
    channels_first: bool = False


Rule = Callable[..., Value | Sequence[Value]]
RULES: dict[str, Rule] = {}


def converts(*names: str) -> Callable[[Rule], Rule]:
    """Registers `rule(graph, operator, *inputs)`, which gives real numbers, before any fused activation."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class Builder:
    def __init__(self, reserved: set[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.label = "input"  # of the operator being converted, so that messages can name it
        self._reserved, self._numbers = reserved, itertools.count()
        self._forms: dict[Tensor, dict[bool, str]] = {}
        self._constants: dict[Tensor, Tensor] = {}

    def node(self, kind: str, *inputs: str | np.ndarray, output: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._initializer(each) for each in inputs]
        name = self._fresh(kind)
        self.nodes.append(helper.make_node(kind, names, [output or name], name, **attributes))
        return output or name

    def top(self, values: str, count: np.ndarray) -> tuple[str, str]:
        """The largest values along the last axis, and their places."""
        largest, places = self.node("TopK", values, count), self._fresh("places")
        self.nodes[-1].output.append(places)
        return largest, places

    def cast(self, name: str, dtype: DTypeLike) -> str:
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(_carried_as(dtype)))

    def bind(self, tensor: Tensor, value: Value | Tensor) -> None:
        """To what has been computed, or to a constant that it equals."""
        if isinstance(value, Value):
            self._forms[tensor] = {value.channels_first: value.name}
        else:
            self._constants[tensor] = value

    def as_stored(self, tensor: Tensor) -> Tensor:
        return self._constants.get(tensor, tensor)

    def known(self, tensor: Tensor) -> np.ndarray | None:
        return self.as_stored(tensor).real_values()

    def constant(self, tensor: Tensor) -> np.ndarray:
        values = self.known(tensor)
        if values is None:
            raise UnsupportedError(f"{self.label} needs '{tensor.name}' to be a constant")
        return values

    def prefers_channels_first(self, *tensors: Tensor) -> bool:
        return any(next(iter(self._forms.get(tensor, [False]))) for tensor in tensors)

    def read(self, tensor: Tensor, channels_first: bool = False) -> str:
        """Channels-first, a tensor of lower rank is padded to four axes, as broadcasting would."""
        forms = self._forms.setdefault(tensor, {})
        if channels_first not in forms:
            padded = ints(*range(4 - tensor.rank))
            if (values := self.as_stored(tensor).stored) is not None:
                order = TO_CHANNELS_FIRST if channels_first and values.ndim else range(values.ndim)
                forms[channels_first] = self.permuted(tensor, order)
            elif not forms:
                raise ValueError(f"nothing computes the tensor '{tensor.name}'")
            elif channels_first:
                whole = self.node("Unsqueeze", forms[False], padded) if len(padded) else forms[False]
                forms[True] = self.node("Transpose", whole, perm=TO_CHANNELS_FIRST)
            else:
                forms[False] = self.node("Transpose", forms[True], perm=TO_CHANNELS_LAST)
        return forms[channels_first]

    def as_it_is(self, tensor: Tensor) -> Value:
        channels_first = self.prefers_channels_first(tensor)
        return Value(self.read(tensor, channels_first), channels_first)

    def permuted(self, tensor: Tensor, order: Sequence[int]) -> str:
        """A constant is first padded to as many axes as the order has. Quantised, it stays in integers."""
        constant = self.as_stored(tensor)
        if constant.stored is None:
            return self.node("Transpose", self.read(tensor), perm=order)
        padding = tuple(range(len(order) - constant.stored.ndim))

        def arranged(values: np.ndarray) -> np.ndarray:
            return np.expand_dims(values, padding).transpose(order)

        if not _onnx_can_dequantise(constant):
            return self._initializer(arranged(self.constant(tensor)))
        assert constant.scale is not None and constant.zero_point is not None
        by_channel = constant.scale.size > 1
        shape = constant.scale.shape if by_channel else ()
        return self.node(
            "DequantizeLinear",
            self._integers(arranged(constant.stored), constant),
            constant.scale.reshape(shape),
            self._integers(constant.zero_point.reshape(shape), constant),
            axis=order.index(len(padding) + constant.axis) if by_channel else 0,
        )

    def indices(self, tensor: Tensor) -> str | np.ndarray:
        """Sizes or axes, as a vector."""
        values = self.known(tensor)
        if values is None:
            numbers = self.cast(self.read(tensor), np.int64)
            return numbers if tensor.rank == 1 else self.node("Reshape", numbers, ints(-1))
        return values.astype(np.int64).ravel()

    def entry(self, tensor: Tensor, place: int) -> str | np.ndarray:
        """One of `indices`, as a vector."""
        numbers = self.indices(tensor)
        if isinstance(numbers, np.ndarray):
            return numbers[[place]]
        return self.node("Gather", numbers, ints(place))

    def joined(self, vectors: Sequence[str | np.ndarray]) -> str | np.ndarray:
        if all(isinstance(vector, np.ndarray) for vector in vectors):
            return np.concatenate(vectors)
        return self.node("Concat", *vectors, axis=0)

    def margins(self, pairs: Tensor, rows: Sequence[int]) -> str | np.ndarray:
        """Rows of (before, after) as ONNX's Pad takes them: every before, then every after."""
        return self.joined([self.entry(pairs, 2 * row + side) for side in (0, 1) for row in rows])

    def _initializer(self, values: np.ndarray) -> str:
        carried = values.astype(_carried_as(values.dtype), copy=False)
        self.initializers.append(numpy_helper.from_array(carried, self._fresh("constant")))
        return self.initializers[-1].name

    def _integers(self, values: np.ndarray, typed_as: Tensor) -> str:
        name, numbers = self._fresh("constant"), values.astype(typed_as.dtype, copy=False)
        if typed_as.four_bits:
            digits = np.append(numbers, np.zeros(numbers.size % 2, np.int8)).view(np.uint8) & 15
            packed = (digits[::2] | digits[1::2] << 4).tobytes()
            tensor = onnx.TensorProto(
                name=name, data_type=onnx.TensorProto.INT4, dims=numbers.shape, raw_data=packed
            )
        else:
            tensor = numpy_helper.from_array(numbers, name)
        self.initializers.append(tensor)
        return name

    def _fresh(self, kind: str) -> str:
        names = (f"{self.label}/{kind}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._reserved)


def _onnx_can_dequantise(constant: Tensor) -> bool:
    kind = "int4" if constant.four_bits else constant.dtype.name
    if constant.zero_point is None or kind not in _ZERO_POINTS:
        return False
    return all(point in _ZERO_POINTS[kind] for point in set(constant.zero_point.tolist()))


def _carried_as(dtype: DTypeLike) -> np.dtype:
    """Sizes are int32 there. The compiler follows arithmetic on sizes only in int64."""
    return np.dtype(np.int64 if np.dtype(dtype) == np.int32 else dtype)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def like(operator: Operator, value: float) -> np.ndarray:
    """A number of the type that the operator computes in."""
    result = operator.outputs[0]
    return np.array(value, result.dtype if result.scale is None else np.float32)


def axis_in(axis: int, channels_first: bool) -> int:
    return TO_CHANNELS_LAST[axis] if channels_first else int(axis)
