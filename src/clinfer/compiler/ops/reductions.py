"""Reductions over axes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.dtypes import BOOL, INT32, INT64, is_float
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import as_float, axes_of, axis_of, numbers
from clinfer.compiler.ops.registry import operator

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return build.reduce_axes("sum", x, axes)


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = sizes.product(x.shape[axis] for axis in set(axes))
    if is_float(x.dtype) or x.dtype.itemsize == 8:
        return total(x, axes) / count
    return (total(x.cast(INT64), axes) / count).cast(x.dtype)  # the sum may not fit where the mean does


def extreme(reduction: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype != BOOL:
        return build.reduce_axes(reduction, x, axes)
    return build.reduce_axes(reduction, x.cast(INT32), axes) > 0


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = as_float(x)
    peak = build.reduce_axes("greatest", x, axes)
    peak = (abs(peak) < np.inf).where(peak, 0)
    return total((x - peak).exp(), axes).log() + peak


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": average,
    "ReduceProd": partial(build.reduce_axes, "product"),
    "ReduceMax": partial(extreme, "greatest"),
    "ReduceMin": partial(extreme, "least"),
    "ReduceL1": lambda x, axes: total(abs(x), axes),
    "ReduceL2": lambda x, axes: total(as_float(x) ** 2, axes).sqrt(),
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
    "ReduceLogSum": lambda x, axes: total(as_float(x), axes).log(),
    "ReduceLogSumExp": log_sum_exp,
}


def _reduce(
    reduction: Reduction,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = [] if axes is None else axes_of(numbers(axes), x.rank)
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    result = reduction(x, chosen).cast(x.dtype)
    return result if keepdims else without_axes(result, chosen)


for _name, _reduction in _REDUCTIONS.items():
    operator(_name, widen=True)(partial(_reduce, _reduction))


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def position_of_extreme(reduction: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Where the greatest or least element lies. NaN counts as both."""
    best = build.reduce_axes(reduction, x, [axis])
    extent = x.shape[axis]

    def candidate(index: Index, inner: Index) -> Value:
        element = x.at(*build.replaced(index, axis, inner[0]))
        found = element.equals(best.at(*index))
        if is_float(x.dtype):
            found |= element.is_nan()
        return found.where(as_value(inner[0], INT32), as_value(0 if last else extent - 1, INT32))

    return build.reduce("greatest" if last else "least", best.shape, [extent], candidate).cast(INT64)


def _arg_extreme(
    reduction: str, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis = axis_of(axis, x.rank)
    others = sizes.product(build.replaced(x.shape, axis, 1))
    assume_at_least(x.shape[axis], sizes.minimum(others, 1), "an empty axis has no greatest or least element")
    result = position_of_extreme(reduction, x, axis, last=bool(select_last_index))
    return result if keepdims else without_axes(result, [axis])


operator("ArgMax")(partial(_arg_extreme, "greatest"))
operator("ArgMin")(partial(_arg_extreme, "least"))
