"""The primitives that have kernels of their own, wrapped for any axis and type."""

import math

import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import BOOL, INT32, INT64, computed_in, is_float
from clinfer.compiler.ir.host import as_array
from clinfer.compiler.ir.indexing import Index, Shape
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, constant, elementwise
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import open_size

LARGEST_FOLDED = 1 << 22  # places that are worked out once, and kept with the weights
_MOST_PADDING = 4


def around(shape: Shape, axis: int) -> Shape:
    """What comes before an axis, the axis, and what comes after it."""
    return sizes.product(shape[:axis]), shape[axis], sizes.product(shape[axis + 1 :])


def positions(length: Size) -> Tensor:
    return compute([length], lambda place: as_value(place, INT32))


def scan(op: str, x: Tensor, axis: int) -> Tensor:
    """The running "add" or "mul" along an axis, each element included in its own."""
    if x.shape[axis] == 1 or 0 in x.shape:
        return x
    lines = build.reshape(x.cast(computed_in(x.dtype)), around(x.shape, axis))
    (result,) = build.routine("scan", [lines], [(lines.shape, lines.dtype)], [0] * 2, op=op)
    return build.reshape(result, x.shape).cast(x.dtype)


def sort_keys(x: Tensor) -> Tensor:
    """Signed integers in the same order as the elements. NaN is the greatest."""

    def key(value: Value) -> Value:
        signed = INT64 if value.dtype.itemsize == 8 else INT32
        if value.dtype.itemsize < 4 or value.dtype.kind == "i":
            return value.cast(signed)
        limits = np.iinfo(signed)
        bits = value.bitcast(signed)
        if not is_float(value.dtype):
            return bits ^ int(limits.min)
        return value.is_nan().where(int(limits.max), (bits < 0).where(int(limits.min) - bits, bits))

    return elementwise(key, x)


def least_positions(keys: Tensor, count: Size) -> Tensor:
    """For each row of a matrix of `sort_keys`, where its `count` least lie, in order. Ties keep theirs."""
    rows = keys.shape[0]
    if 0 in (rows, count):
        return build.full((rows, count), 0, INT32)
    return build.routine("sort", [keys], [((rows, count), INT32)], [0] * 2)[0]


def scatter(data: Tensor, places: Tensor, updates: Tensor, op: str = "none") -> Tensor:
    """`data` with `updates[a, n, b]` put at, or combined into, `[a, places[a, n, b], b]`.

    The last axis of `places` may be 1. A negative place is skipped.
    """
    if 0 in updates.shape:
        return data
    if op == "none":
        return _overwritten(data, _winners(places, data.shape[1]), updates)
    if op == "add" and is_float(data.dtype) and (arrivals := _arrivals(places, data.shape[1])) is not None:
        return _with_arrivals(data, arrivals, updates)
    dtype = computed_in(data.dtype) if is_float(data.dtype) else data.dtype
    inputs = [data.cast(dtype), places, updates.cast(dtype)]
    if dtype == BOOL:
        op = {"add": "max", "mul": "min"}.get(op, op)
    (result,) = build.routine("scatter", inputs, [(data.shape, dtype)], [0] * 4, op=op)
    return result.cast(data.dtype)


def _winners(places: Tensor, length: Size) -> Tensor:
    """For each place, the number of the last update that lands there, or -1."""
    shape = build.replaced(places.shape, 1, length)
    if not (places.is_constant and isinstance(length, int) and sizes.product(shape) <= LARGEST_FOLDED):
        return build.routine("claim", [places], [(shape, INT32)], [0] * 2)[0]
    winners, rows = np.full([int(size) for size in shape], -1, INT32), as_array(places)
    outer, number, inner = np.nonzero(rows >= 0)
    np.maximum.at(winners, (outer, rows[outer, number, inner], inner), number)
    return constant(winners)


def _arrivals(places: Tensor, length: Size) -> Tensor | None:
    """For each constant place, the numbers of the updates that land there, and then -1s.

    None if a few places get so many more than the rest that it would be mostly those.
    """
    if not (places.is_constant and isinstance(length, int) and places.size <= LARGEST_FOLDED):
        return None
    rows = as_array(places)
    outer, number, inner = np.nonzero(rows >= 0)
    shape = len(rows), length, rows.shape[2]
    targets = np.ravel_multi_index((outer, rows[outer, number, inner], inner), shape)
    order = np.argsort(targets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    most, size = int(turns.max(initial=0)) + 1, math.prod(shape)
    if most * size > min(_MOST_PADDING * (len(order) + size), LARGEST_FOLDED):
        return None
    table = np.full((size, most), -1, INT32)
    table[targets[order], turns] = number[order]
    return constant(table.reshape(*shape, most))


def _with_arrivals(data: Tensor, arrivals: Tensor, updates: Tensor) -> Tensor:
    """As a sum of gathered updates, it fuses with what comes before and after."""

    def term(index: Index, turn: Index) -> Value:
        outer, row, inner = index
        number = arrivals.at(outer, row, 0 if arrivals.shape[2] == 1 else inner, *turn)
        return (number < 0).where(0, updates.at(outer, values.lookup(number, updates.shape[1]), inner))

    return data + build.reduce("sum", data.shape, arrivals.shape[3:], term, data.dtype)


def _overwritten(data: Tensor, winners: Tensor, updates: Tensor) -> Tensor:
    def element(outer: Size, row: Size, inner: Size) -> Value:
        winner = winners.at(outer, row, 0 if winners.shape[2] == 1 else inner)
        update = updates.at(outer, values.lookup(winner, updates.shape[1]), inner)
        return (winner < 0).where(data.at(outer, row, inner), update)

    return compute(data.shape, element, data.dtype)


def placed(length: Size, places: Tensor, updates: Tensor) -> Tensor:
    """A vector whose every element is the place of one update. A negative place is skipped."""
    return build.routine("place", [places, updates], [([length], updates.dtype)])[0]


def true_positions(flags: Tensor) -> Tensor:
    """Where the flattened flags are set. How many they are is read from the device."""
    flags = build.reshape(flags, [flags.size])
    if flags.is_constant:
        return constant(np.flatnonzero(as_array(flags)), INT32)
    ranks = scan("add", flags.cast(INT32), 0)
    count = open_size(compute((), lambda: ranks.padded(flags.size - 1)), low=0)
    return placed(count, flags.where(ranks - 1, -1), positions(flags.size))


def take(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """The slices at a vector of positions that are known to be in range."""

    def element(*index: Size) -> Value:
        return x.at(*build.replaced(index, axis, values.lookup(places.at(index[axis]), x.shape[axis])))

    return compute(build.replaced(x.shape, axis, places.size), element, x.dtype)
