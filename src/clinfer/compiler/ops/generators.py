"""Tensors made from nothing but sizes."""

import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT64, is_float
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, constant
from clinfer.compiler.ops.arguments import (
    known_size,
    number,
    open_size,
    open_sizes,
    require,
    require_rank,
    scalar,
    type_of,
)
from clinfer.compiler.ops.registry import operator


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = scalar(constant(0.0 if value is None else value))
    lengths = open_sizes(shape, low=0)
    for length in lengths:
        assume_at_least(length, 0, "the shape {} is negative", lengths)
    return build.full(lengths, fill.at(), fill.dtype)


@operator("Range", widen=True, ignores=("stash_type",))
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start, limit, delta = scalar(start), scalar(limit), scalar(delta)
    step = number(delta) if delta.is_constant else None
    require(step != 0, "its step is 0")
    count: Size
    if is_float(start.dtype):
        count = open_size(((limit - start) / delta).ceil())
    elif step is not None and (span := known_size(limit.cast(INT64) - start.cast(INT64))) is not None:
        count = sizes.ceil_div(span if step > 0 else -span, abs(step))
    else:  # on the device, since a size has 32 bits and the span may not
        stride = delta.cast(INT64)
        count = open_size(
            (limit.cast(INT64) - start.cast(INT64) + (stride > 0).where(stride - 1, stride + 1)) / stride
        )
    return compute([sizes.maximum(count, 0)], lambda place: start.at() + delta.at() * place, start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank(x, "input", 2)
    diagonal = compute(x.shape, lambda row, column: values.as_value(column - row).equals(k))
    return diagonal.cast(x.dtype if dtype is None else type_of(dtype))
