"""Tensors, and the primitives that define them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS, Arithmetic
from clinfer.compiler.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, computed_in, is_byte, is_raw
from clinfer.compiler.ir.indexing import Index, Shape, is_one
from clinfer.compiler.ir.notes import (
    Notes,
    ShapeError,
    assume_equal,
    current_node,
    current_notes,
    is_unassumed,
    presume,
    simpler,
    spelled,
)
from clinfer.compiler.ir.rewriting import Rewriter, masked, substitute, unrolled, walk
from clinfer.compiler.ir.sizes import Atom, Expr, Size
from clinfer.compiler.ir.values import Mask, Value, loads_in
from clinfer.runtime.precautions import NO_BROADCAST

SMALL = 64  # elements in a tensor that may hold shapes, axes and the like
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    in_place: bool = False  # runs write into it, so kernels must read it as it lies


@dataclass(frozen=True, eq=False)
class Constant:
    array: np.ndarray
    name: str = ""  # in its model, only equal constants have this name


@dataclass(frozen=True, eq=False)
class Quantised:
    """A tensor that is `(codes - zero) * scale`, with broadcasting, and so can be multiplied as its codes."""

    codes: Tensor
    scale: Tensor | None
    zero: Tensor | None
    axis: int = 0
    block: int = (
        0  # so many neighbours along `axis` share a scale and a zero point; 0 if only broadcasting does
    )

    def places(self, index: Sequence[Size], factor: Tensor) -> Index:
        """Of the element's scale or zero point."""
        if self.block:
            index = [place // self.block if axis == self.axis else place for axis, place in enumerate(index)]
        return broadcast_index(index, factor.shape)


@dataclass(frozen=True, eq=False)
class Map:
    """Each element as a function of its index. With a reduction in its body, this is the Reduce primitive."""

    axes: tuple[Atom, ...]
    body: Value
    at_run_time: bool = False  # never folded into a constant: quantised weights stay small
    quantised: Quantised | None = None
    range_of: Tensor | None = None  # it is the least and the greatest of that tensor's elements and 0

    @property
    def expressions(self) -> tuple[Value, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Weights that are unsigned codes of a few bits. The tensors are [column, block of the depth]."""

    bits: int
    size: int
    scales: Tensor
    zeros: Tensor | int

    def factors(self, column: Size, depth: Size) -> tuple[Value, Value]:
        index = column, depth // self.size
        zero = values.const(self.zeros, FLOAT32) if isinstance(self.zeros, int) else self.zeros.at(*index)
        return self.scales.at(*index), zero.cast(FLOAT32)


@dataclass(frozen=True, eq=False)
class Contract:
    """The sum over `inner` of `left * right`, plus `offset`, times `scale`, plus `bias`.

    That is a matrix product, or a convolution. With an integer bias it is exact, and so is any sum of bytes.
    """

    axes: tuple[Atom, ...]
    inner: tuple[Atom, ...]  # the last is the one that should be contiguous in `left`
    left: Value
    right: Value
    bias: Value
    scale: Value | int = 1
    offset: Value | int = 0
    centre: int = 0  # is taken from each byte of `left`, for instructions that know only signed ones
    blocks: Blocks | None = None  # of the last of the columns, and the one inner axis
    paired: bool = False  # what follows reads each even column together with the next

    @property
    def is_exact(self) -> bool:
        return self.bias.dtype.kind == "i"

    @property
    def in_bytes(self) -> bool:
        return is_byte(self.left.dtype)

    @property
    def in_floats(self) -> bool:
        return self.right.dtype == FLOAT32

    @property
    def columns(self) -> tuple[Atom, ...]:
        return tuple(axis for axis in self.axes if axis in self.right.axes and axis not in self.left.axes)

    def finished(self, total: Value) -> Value:
        return (total + self.offset).cast(self.bias.dtype) * self.scale + self.bias

    @property
    def body(self) -> Value:
        summed = INT32 if self.in_bytes else self.bias.dtype
        right = self.right.cast(summed)
        if self.blocks:
            scale, zero = self._factors
            right = (right - zero) * scale
        return self.finished(
            values.reduced("sum", (self.left.cast(summed) - self.centre) * right, self.inner)
        )

    @property
    def _factors(self) -> tuple[Value, ...]:
        return self.blocks.factors(self.columns[-1].expr, self.inner[0].expr) if self.blocks else ()

    @property
    def finishing(self) -> tuple[Value, Value, Value]:
        return self.bias, values.as_value(self.scale, self.bias.dtype), values.as_value(self.offset, INT32)

    @property
    def expressions(self) -> tuple[Value, ...]:
        return self.left, self.right, *self.finishing, *self._factors


@dataclass(frozen=True, eq=False)
class Attention:
    """softmax(score) over `keys`, times `value`. `score` has a hole for query * key, summed on `depth`."""

    axes: tuple[Atom, ...]  # batch axes, then the query's position, then the value's feature
    keys: Atom
    depth: Atom
    query: Value
    key: Value
    value: Value
    score: Value
    # The rows whose weights are 0 and not NaN: those of scores that are all -inf, or any that would be NaN.
    zeroes: Literal["none", "empty", "nan"]
    half_sums: bool = False  # a few weighted values may be added as halves

    @property
    def expressions(self) -> tuple[Value, ...]:
        return self.query, self.key, self.value, self.score


@dataclass(frozen=True, eq=False)
class Call:
    """Work on whole row-major tensors: a routine on the device (scan, sort, scatter), or a host step."""

    kind: str
    inputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    on_host: bool
    # For each input and then each result, the axis along which the work is separate, or None if it is shared.
    apart: tuple[int | None, ...] = ()
    results: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Result:
    call: Call


Definition = Input | Constant | Map | Contract | Attention | Result


class Tensor(Arithmetic):
    """A node of the graph. Passes may give it another definition with the same values."""

    def __init__(self, shape: Sequence[Size], dtype: Any, definition: Definition) -> None:
        self.shape: Shape = tuple(size if isinstance(size, Expr) else int(size) for size in shape)
        if any(sizes.bounds(size)[1] < 0 for size in self.shape):
            raise ShapeError(spelled("its result would have the negative size {}", [self.shape]))
        self.dtype = np.dtype(dtype)
        self.nodes: tuple[str, ...] = tuple(filter(None, [current_node()]))
        self.serial = next(_serials)
        self.define(definition)

    def define(self, definition: Definition) -> None:
        self.definition = definition
        self._elements: dict[Index, Value] = {}
        self.sources: tuple[Tensor, ...] = ()
        self.symbols: frozenset[Atom] = frozenset().union(*map(sizes.symbols_of, self.shape))
        # Whether elements can differ along each axis.
        self.varies = tuple(size != 1 for size in self.shape)
        # Whether it follows from constants and open sizes alone.
        self.is_known = isinstance(definition, Constant)
        if isinstance(definition, Result):
            self.sources = definition.call.inputs
        elif isinstance(definition, Constant):
            self.varies = _varying_axes(definition.array)
        elif not isinstance(definition, Input):
            self.sources = tuple(dict.fromkeys(load.source for load in loads_in(*definition.expressions)))
            self.symbols = self.symbols.union(*(part.symbols for part in definition.expressions))
            self.is_known = all(source.is_known for source in self.sources)
        if isinstance(definition, Map):
            self.varies = tuple(axis in definition.body.axes for axis in definition.axes)
            self.is_known &= not definition.at_run_time
        self.is_constant: bool = (
            self.is_known and not self.symbols and all(t.is_constant for t in self.sources)
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_small(self) -> bool:
        return sizes.is_static(self.shape) and self.size <= SMALL

    def load(self, index: Sequence[Size], mask: Mask = ()) -> Value:
        """The element as read from memory, with nothing folded."""
        return values.load(self, index, mask, computed_in(self.dtype))

    def at(self, *index: Size, mask: Mask = ()) -> Value:
        """The element at an index that is in range wherever `mask` holds. It is 0 elsewhere."""
        for place, extent in zip(index, self.shape, strict=True):
            if isinstance(place, Expr) and place.reads_data:
                mask = (*mask, extent - 1)  # even a clamped index is outside an empty tensor
        mask = values.tidy_mask(mask)
        index = tuple(
            place if isinstance(place, Expr) and (varies or place.reads_data) else int(place) if varies else 0
            for place, varies in zip(index, self.varies, strict=True)
        )
        definition = self.definition
        if mask == (-1,) or 0 in self.shape:
            return self.load(index, (-1,))
        if self.is_known and sizes.is_static(index) and (self.is_small or not any(self.varies)):
            return masked(self._element(index), mask)
        if (
            isinstance(definition, Map)
            and self.is_known
            and not self.sources
            and _is_cheap(definition.body)
            and not is_costly(definition.body)
            and not (self.is_constant and _narrows_doubles(definition.body))
            and not any(map(sizes.reads_data, index))
        ):
            return self.inlined(index, mask)
        return self.load(index, mask)

    def padded(self, *index: Size, fill: Any = 0) -> Value:
        """The element at an index, or `fill` outside the tensor."""
        mask = values.inside(index, self.shape)
        element = self.at(*index, mask=mask)
        fill = values.as_value(fill, element.dtype)
        return element if fill.is_number(0) else values.holds(*mask).where(element, fill)

    def inlined(self, index: Sequence[Size], mask: Mask = ()) -> Value:
        """The element spelled out in terms of this tensor's sources."""
        assert isinstance(self.definition, Map | Contract)
        return masked(
            substitute(self.definition.body, dict(zip(self.definition.axes, index, strict=True))), mask
        )

    def _element(self, index: Index) -> Value:
        def fold(value: Value) -> Value:
            if value.op == "load":
                return value.source.at(*value.index, mask=value.mask)
            extents = [axis.extent for axis in value.args[1]] if value.op in REDUCTIONS else None
            if extents and sizes.is_static(extents) and sizes.product(extents) <= SMALL:
                return folder(unrolled(value))
            return value

        if isinstance(self.definition, Constant):
            array = self.definition.array
            stored = (array.view(np.uint8) if is_raw(array.dtype) else array)[index]  # type: ignore[index]
            return values.const(stored, computed_in(self.dtype))
        if index not in self._elements:
            folder = Rewriter(replace=fold)
            element = folder(self.inlined(index))
            self._elements[index] = element if _is_cheap(element) else self.load(index)
        return self._elements[index]

    @classmethod
    def combine(cls, op: str, *operands: Any) -> Tensor:
        typed = [item for item in operands[op == "where" :] if isinstance(item, Tensor)]
        dtype = values.result_type(op, typed[0].dtype if typed else None)
        return elementwise(lambda *elements: Value.combine(op, *elements), *operands, dtype=dtype)

    def cast(self, dtype: Any) -> Tensor:
        return (
            self if self.dtype == dtype else elementwise(lambda value: value.cast(dtype), self, dtype=dtype)
        )

    def __repr__(self) -> str:
        return f"t{self.serial}{list(self.shape)}"


@dataclass(frozen=True)
class Placement:
    """A tensor is written into an input's memory. Each element goes to `index`, in terms of its `axes`."""

    target: Tensor
    axes: tuple[Atom, ...]
    index: Index


@dataclass(frozen=True)
class Program:
    """A lowered graph. Each open size of an input is a bare symbol."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    notes: Notes
    placed: Mapping[Tensor, Placement] = field(default_factory=dict)


def _is_cheap(value: Value) -> bool:
    parts = list(itertools.islice(walk(value), 4 * SMALL))
    return len(parts) < 4 * SMALL and not any(part.op in REDUCTIONS for part in parts)


def is_costly(value: Value) -> bool:
    """Such a function of an index, a bucket of distances for one, is better looked up than repeated."""
    return any(part.op in ("log", "exp", "pow", "sin", "cos") and part.axes for part in walk(value))


def _narrows_doubles(value: Value) -> bool:
    """Such a table is left to the host, since many GPUs have no doubles."""
    return value.dtype != FLOAT64 and any(part.dtype == FLOAT64 for part in walk(value))


def _varying_axes(array: np.ndarray) -> tuple[bool, ...]:
    if array.dtype not in (BOOL, INT64) or not array.size:  # masks and indices are often one row, repeated
        return tuple(size != 1 for size in array.shape)
    return tuple(bool((array != array.take([0], axis)).any()) for axis in range(array.ndim))


def constant(array: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(array, dtype or (FLOAT32 if isinstance(array, float) else None))
    return Tensor(array.shape, array.dtype, Constant(array))


def new_axes(shape: Sequence[Size]) -> tuple[tuple[Atom, ...], Index]:
    axes = tuple(sizes.new_axis(size if isinstance(size, Expr) else int(size)) for size in shape)
    return axes, tuple(map(sizes.position, axes))


def compute(
    shape: Sequence[Size], element: Callable[..., Any], dtype: Any = None, *, at_run_time: bool = False
) -> Tensor:
    """The tensor whose element at `index` is `element(*index)`: a value, a size or a number."""
    axes, index = new_axes(shape)
    body = values.as_value(element(*index), INT64 if dtype is None else dtype)
    stored = body.dtype if dtype is None else np.dtype(dtype)
    if computed_in(stored) != body.dtype:
        raise TypeError(f"a value of type {body.dtype} can't be stored as {stored}")
    return Tensor(shape, stored, Map(axes, body, at_run_time))


def _is_single(extent: Size) -> bool:
    """Whether it is 1 unless it is empty, as that of `x[-1:]` is."""
    return sizes.bounds(extent)[1] == 1


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(_broadcast, extents) for extents in columns)[::-1]


def _broadcast(first: Size, second: Size) -> Size:
    """Two open sizes are assumed equal. If one turns out to be 1, another plan is built."""
    if 1 in (first, second) or first == second:
        return second if first == 1 else first
    reason = "sizes {} and {} don't broadcast", first, second
    short, long = sorted((first, second), key=_is_single, reverse=True)
    stretches = _is_single(short) and not _is_single(long)
    likely, result = (1, long) if stretches else (long, simpler(first, second))
    symbols = sizes.symbols_of(first) | sizes.symbols_of(second)
    if not symbols or (symbols <= current_notes().given and not is_unassumed(NO_BROADCAST)):
        assume_equal(short, likely, *reason)
        return result
    assume_equal(sizes.minimum(first - second, second - first) * (first - 1) * (second - 1), 0, *reason)
    if presume(NO_BROADCAST, short - likely, exact=True):
        return result
    if isinstance(known := simpler(first, second), int):
        return known
    return sizes.maximum(first + is_one(first) * (second - first), 0)


def broadcast_index(index: Sequence[Size], shape: Sequence[Size]) -> Index:
    def inside(place: Size, extent: Size) -> Size:
        if _is_single(extent):
            return 0
        may_be_one = isinstance(extent, Expr) and is_unassumed(NO_BROADCAST)
        return sizes.minimum(place, extent - 1) if may_be_one else place

    return tuple(map(inside, index[len(index) - len(shape) :], shape))


def elementwise(function: Callable[..., Value], *operands: Any, dtype: Any = None) -> Tensor:
    """`function` of the operands' elements, with broadcasting. Operands that are not tensors pass through."""

    def element(*index: Size) -> Value:
        return function(
            *(
                item.at(*broadcast_index(index, item.shape)) if isinstance(item, Tensor) else item
                for item in operands
            )
        )

    return compute(
        broadcast_shape(*(item.shape for item in operands if isinstance(item, Tensor))), element, dtype
    )


def in_order(roots: Sequence[Tensor], *, stop: Callable[[Tensor], bool] = lambda _: False) -> list[Tensor]:
    """Everything that the roots depend on, sources first."""
    seen: set[Tensor] = set()
    ordered = []
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        tensor, expanded = pending.pop()
        if expanded:
            ordered.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            pending.append((tensor, True))
            pending += [] if stop(tensor) else [(source, False) for source in reversed(tensor.sources)]
    return ordered
