"""Sorting, and picking elements by their values."""

import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, INT32, INT64
from clinfer.compiler.ir.indexing import Index, ravel, unravel
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, constant
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import axis_of, open_size, require_rank, require_shape, scalar
from clinfer.compiler.ops.gathers import gather
from clinfer.compiler.ops.registry import Unsupported, operator
from clinfer.compiler.ops.routines import (
    around,
    least_positions,
    placed,
    positions,
    scan,
    sort_keys,
    take,
    true_positions,
)

_WIDEST_UNIQUE = 32  # each element of a slice costs a sort


@operator("TopK", ignores=("sorted",))
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    axis, count = axis_of(axis, x.rank), open_size(k, low=0)
    assume_at_least(x.shape[axis], count, "k is more than the {} elements along its axis", x.shape[axis])
    others = (*x.shape[:axis], *x.shape[axis + 1 :])
    keys = build.transpose(sort_keys(x), [*range(axis), *range(axis + 1, x.rank), axis])
    keys = build.reshape(keys, (sizes.product(others), x.shape[axis]))
    order = least_positions(~keys if largest else keys, count)

    def place(*index: Size) -> Value:
        return order.at(ravel((*index[:axis], *index[axis + 1 :]), others), index[axis])

    def element(*index: Size) -> Value:
        return x.at(*build.replaced(index, axis, values.lookup(place(*index), x.shape[axis])))

    shape = build.replaced(x.shape, axis, count)
    return compute(shape, element, x.dtype), compute(shape, place).cast(INT64)


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    found = true_positions(~x.equals(0))

    def coordinate(axis: Size, number: Size) -> Value:
        result = as_value(0)
        for other, place in enumerate(unravel(values.lookup(found.at(number), x.size), x.shape)):
            result = as_value(axis).equals(other).where(as_value(place), result)
        return result

    return compute((max(x.rank, 1), found.size), coordinate)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_rank(condition, "condition", 1)
    if axis is None:
        x, axis = build.reshape(x, [x.size]), 0
    return gather(x, true_positions(condition), axis=axis)


@operator("Unique", note=f"along an axis, slices of at most {_WIDEST_UNIQUE} elements")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    if axis is None:
        x, axis = build.reshape(x, [x.size]), 0
    axis = axis_of(axis, x.rank)
    outer, count, inner = around(x.shape, axis)
    width = int(outer * inner)
    if width > _WIDEST_UNIQUE:
        raise Unsupported(f"its slices have more than {_WIDEST_UNIQUE} elements")
    keys = build.transpose(build.reshape(sort_keys(x), (outer, count, inner)), (0, 2, 1))
    keys = build.reshape(keys, (width, count))
    order = positions(count)
    for column in reversed(range(width)):
        order = take(order, 0, _sorting(take(build.narrow(keys, 0, column, 1), 1, order)))
    keys = take(keys, 1, order)

    def differs(index: Index, column: Index) -> Value:
        return (~keys.at(column[0], index[0]).equals(keys.padded(column[0], index[0] - 1))).cast(INT32)

    opens = (build.reduce("sum", [count], [width], differs) > 0) | positions(count).equals(0)
    starts = true_positions(opens)
    counts = compute(starts.shape, lambda run: starts.padded(run + 1, fill=count) - starts.at(run))
    firsts = take(order, 0, starts)
    inverse = placed(count, order, scan("add", opens.cast(INT32), 0) - 1)
    if not sorted:
        by_first = _sorting(firsts)
        firsts, counts = take(firsts, 0, by_first), take(counts, 0, by_first)
        inverse = take(placed(by_first.size, by_first, positions(by_first.size)), 0, inverse)
    return take(x, axis, firsts), firsts.cast(INT64), inverse.cast(INT64), counts.cast(INT64)


def _sorting(keys: Tensor) -> Tensor:
    return build.reshape(least_positions(build.reshape(keys, (1, keys.size)), keys.size), [keys.size])


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require_rank(scores, "scores", 3)
    batch, classes, count = scores.shape
    require_shape(boxes, (batch, count, 4), "boxes")
    limit = 0 if most is None else sizes.clamp(open_size(most), 0, count)
    if 0 in (batch, classes, limit):
        return constant(np.zeros((0, 3), INT64))

    def corner(item: Size, box: Size, end: Size, axis: Size) -> Value:
        first, second = boxes.at(item, box, axis), boxes.at(item, box, axis + 2)
        if center_point_box:
            return values.holds(-end).where(first - second / 2, first + second / 2)
        return values.holds(-end).where(first.minimum(second), first.maximum(second))

    eligible = scores.equals(scores) if least_score is None else scores > scalar(least_score)
    keys = eligible.where(sort_keys(scores), int(np.iinfo(INT32).min))
    threshold = constant(0, FLOAT32) if overlap is None else scalar(overlap)
    inputs = [compute((batch, count, 2, 2), corner), keys, threshold]
    (picks,) = build.routine("suppress", inputs, [((batch, classes, limit), INT32)])
    found = true_positions(picks >= 0)

    def selected(number: Size, part: Size) -> Value:
        item, kind, rank = unravel(values.lookup(found.at(number), picks.size), picks.shape)
        box = picks.at(item, kind, rank).cast(INT64)
        return values.holds(-part).where(item, values.holds(1 - part).where(kind, box))

    return compute((found.size, 3), selected)
