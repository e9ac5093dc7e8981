"""What the values of one graph have become so far."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx

from clinfer.compiler.graph import linked
from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import SMALL, Constant, Input, Tensor

HOST = np.dtype(object)  # the type of a value that stays on the host: strings, maps, most sequences

# What a value of the graph becomes. A list is a sequence whose length is known.
Lowered: TypeAlias = Tensor | list[Tensor]


@dataclass(frozen=True)
class Fixable:
    """The inputs and sizes whose values the caller can fix, to lower the graph again."""

    names: frozenset[str]
    symbols: frozenset[Atom]

    @classmethod
    def among(cls, inputs: Sequence[Tensor]) -> Fixable:
        small = [item.definition for item in inputs if item.is_small and item.dtype != HOST]
        return cls(
            frozenset(item.name for item in small if isinstance(item, Input)),
            frozenset().union(*(item.symbols for item in inputs)),
        )


@dataclass
class Scope(ABC):
    opsets: Mapping[str, int]
    fixable: Fixable
    fallback: bool
    values: dict[linked.Value, Lowered] = field(default_factory=dict)
    host_types: dict[Tensor, onnx.TypeProto] = field(default_factory=dict)
    shared: dict[Hashable, Any] = field(default_factory=dict)  # equal constants and nodes are lowered once
    nested: bool = False  # a branch or a loop's body
    caller: str = ""  # the function operator whose body this is
    guessed: set[Atom] = field(default_factory=set)  # open sizes that `is_one` took for longer

    def is_one(self, size: Size) -> bool:
        """An open size is taken to be longer, so that one plan serves all the lengths but that."""
        symbols = sizes.symbols_of(size)
        if not symbols or self.nested or not symbols <= self.fixable.symbols:
            return int(size) == 1
        self.guessed |= symbols
        assume_at_least(size, 2, "an axis that was to stay has only one element")
        return False

    def get(self, value: linked.Value) -> Lowered:
        if value not in self.values:
            array = value.constant
            assert array is not None
            key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else value
            stored = Tensor(
                array.shape, array.dtype, Constant(array, "" if self.caller else str(value.number))
            )
            self.values[value] = self.shared.setdefault(key, stored)
        return self.values[value]

    def has(self, value: linked.Value) -> bool:
        return value in self.values or _is_numeric_constant(value)

    def type_of(self, item: Lowered) -> onnx.TypeProto:
        known = self.host_types.get(item) if isinstance(item, Tensor) else None
        return type_proto(item) if known is None else known

    def packed(self, item: Lowered) -> Tensor:
        """A sequence as one host value."""
        if isinstance(item, Tensor):
            return item
        (sequence,) = build.host_step("sequence", item, [((), HOST)], {})
        self.host_types[sequence] = type_proto(item)
        return sequence

    @abstractmethod
    def lower(self, graph: linked.Graph, wanted: Sequence[linked.Value] | None = None) -> list[Lowered]: ...


def type_proto(item: Lowered) -> onnx.TypeProto:
    if isinstance(item, list):
        code = linked.element_of(item[0].dtype) if item else onnx.TensorProto.FLOAT
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(code, None))
    if item.dtype == HOST:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in item.shape]
    return onnx.helper.make_tensor_type_proto(linked.element_of(item.dtype), shape)


def _is_numeric_constant(value: linked.Value) -> bool:
    return value.constant is not None and value.constant.dtype != HOST
