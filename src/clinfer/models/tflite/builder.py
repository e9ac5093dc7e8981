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
        self._constants: dict[Tensor, np.ndarray] = {}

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

    def bind(self, tensor: Tensor, value: Value | np.ndarray) -> None:
        if isinstance(value, Value):
            self._forms[tensor] = {value.channels_first: value.name}
        else:
            self._constants[tensor] = value

    def known(self, tensor: Tensor) -> np.ndarray | None:
        return self._constants.get(tensor, tensor.constant)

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
            if (values := self.known(tensor)) is not None:
                if channels_first and values.ndim:
                    values = np.expand_dims(values, tuple(padded)).transpose(TO_CHANNELS_FIRST)
                forms[channels_first] = self._initializer(values)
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

    def permuted(self, tensor: Tensor, order: Sequence[int]) -> str | np.ndarray:
        if (values := self.known(tensor)) is None:
            return self.node("Transpose", self.read(tensor), perm=order)
        return values.transpose(order)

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

    def _fresh(self, kind: str) -> str:
        names = (f"{self.label}/{kind}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._reserved)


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
