"""Quantised tensors. The schedule finds the products that can take their codes as they are."""

from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, INT8, INT32, UINT8, is_byte, is_float, is_raw
from clinfer.compiler.ir.notes import assume_equal
from clinfer.compiler.ir.signs import SIGN, unsigned, with_other_sign
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Map, Quantised, Tensor, broadcast_index, broadcast_shape, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import along, axis_of, require, require_shape, scalar, type_of
from clinfer.compiler.ops.casts import convert
from clinfer.compiler.ops.convolution import add_bias, convolve
from clinfer.compiler.ops.narrow_types import number_in, weight_in
from clinfer.compiler.ops.products import matmul
from clinfer.compiler.ops.registry import MICROSOFT, operator
from clinfer.compiler.ops.windows import sliding_window

_BYTE_RANGE = 255


def _shaped(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each slice along an axis, or for each block."""
    require(block_size >= 0, f"its block size {block_size} is negative")
    if parameter.size == 1 and not (block_size and parameter.rank == x.rank):
        return scalar(parameter)
    if not -x.rank <= axis < x.rank:
        assume_equal(parameter.size, 1, f"axis {axis} is outside a tensor of {x.rank} axes")
        return scalar(parameter)
    axis = axis_of(axis, x.rank)
    if not block_size:
        require_shape(parameter, [x.shape[axis]], "scale or zero point")
        return along(parameter, axis, x.rank)
    blocks = sizes.ceil_div(x.shape[axis], block_size)
    require_shape(parameter, build.replaced(x.shape, axis, blocks), "scale or zero point")
    return parameter


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """The same, so that it broadcasts."""
    shaped = _shaped(parameter, x, axis, block_size)
    if not (block_size and shaped.rank):
        return shaped
    blocks = Quantised(x, None, None, axis % x.rank, block_size)
    return compute(x.shape, lambda *at: shaped.at(*blocks.places(at, shaped)), shaped.dtype, at_run_time=True)


def dequantised(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: Any = FLOAT32, axis: int = 0, block: int = 0
) -> Tensor:
    """`(x - zero) * scale`, on the terms of `Quantised`."""
    if x.dtype == INT8 and not x.is_constant:
        x, zero = unsigned(x), _raised(zero)
    parts = Quantised(x, scale, zero, axis, block)

    def element(*index: Size) -> Value:
        def read(factor: Tensor) -> Value:
            return number_in(factor, parts.places(index, factor))

        code = weight_in(x, broadcast_index(index, x.shape))
        centred = code if zero is None else code - read(zero)
        return (centred if scale is None else centred * read(scale)).cast(dtype)

    shapes = [item.shape for item in (scale, zero) if item is not None and not block]
    is_weights = x.is_constant and x.rank > 1 and not x.is_small
    result = compute(broadcast_shape(x.shape, *shapes), element, dtype, at_run_time=is_weights)
    assert isinstance(result.definition, Map)
    result.define(replace(result.definition, quantised=parts))
    return result


def _raised(zero: Tensor | None) -> Tensor:
    """A signed zero point, for the unsigned form of its codes."""
    return build.full((), SIGN, UINT8) if zero is None else with_other_sign(zero)


def quantised(steps: Tensor, zero: Tensor | None, dtype: np.dtype, *, saturate: bool = True) -> Tensor:
    """A number of steps from the zero point, rounded and saturated."""
    steps = steps.cast(FLOAT32)
    if is_byte(dtype):  # signed bytes are stored unsigned, which is how products read them
        zero = _raised(zero) if dtype == INT8 else zero
        codes = steps.quantise(0 if zero is None else zero.cast(FLOAT32))
        return with_other_sign(codes) if dtype == INT8 else codes
    whole = "int" in dtype.name
    steps = steps.rint() if whole else steps
    steps = steps if zero is None else steps + convert(zero, FLOAT32)
    if whole:
        limits = ml_dtypes.iinfo(dtype)
        steps = steps.clip(int(limits.min), int(limits.max))
    return convert(steps, dtype, saturate=saturate)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else type_of(output_dtype) if output_dtype else UINT8
    divided_in = type_of(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT32
    step = convert(_spread(scale, x, axis, block_size), divided_in).cast(FLOAT32)
    steps = (x.cast(divided_in).cast(FLOAT32) / step).cast(divided_in)
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    return quantised(steps, zero, dtype, saturate=bool(saturate))


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = type_of(output_dtype) if output_dtype else FLOAT32 if is_raw(scale.dtype) else scale.dtype
    zero = None if zero is None else _shaped(zero, x, axis, block_size)
    return dequantised(x, _shaped(scale, x, axis, block_size), zero, dtype, axis % max(x.rank, 1), block_size)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def extreme(reduction: str) -> Value:
        rows = build.reduce_axes(reduction, x, range(x.rank)[-1:])  # rows first: they run in parallel
        return build.reduce_axes(reduction, rows, range(x.rank), keep=False).at()

    def end(which: Size) -> Value:
        return values.holds(which - 1).where(extreme("greatest").maximum(0), extreme("least").minimum(0))

    ends = compute([2], end)
    assert isinstance(ends.definition, Map)
    ends.define(replace(ends.definition, range_of=x))
    least, greatest = (compute((), partial(ends.load, [which])) for which in (0, 1))
    scale = (greatest > least).where((greatest - least) / _BYTE_RANGE, 1)
    zero = quantised(-least / scale, None, UINT8)
    return quantised(x / scale, zero, UINT8), scale, zero


def for_rows(parameter: Tensor) -> Tensor:
    return (
        build.reshape(parameter, (parameter.size, 1))
        if parameter.rank == 1 and parameter.size != 1
        else single(parameter)
    )


def single(parameter: Tensor) -> Tensor:
    return scalar(parameter) if parameter.size == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    left: Tensor, right: Tensor, left_zero: Tensor | None = None, right_zero: Tensor | None = None
) -> Tensor:
    left = dequantised(left, None, None if left_zero is None else for_rows(left_zero))
    return matmul(left, dequantised(right, None, None if right_zero is None else single(right_zero)), INT32)


@operator("QLinearMatMul")
def quantised_matmul(
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if is_raw(left.dtype) or is_raw(right.dtype):
        product = matmul(
            dequantised(left, None, for_rows(left_zero)), dequantised(right, None, single(right_zero))
        )
    else:
        product = matmul_integer(left, right, left_zero, right_zero).cast(FLOAT32)
    factor = (
        for_rows(left_scale).cast(FLOAT32) * single(right_scale).cast(FLOAT32) / for_rows(scale).cast(FLOAT32)
    )
    return quantised(product * factor, for_rows(zero), zero.dtype)


@operator("ConvInteger", ignores=("kernel_shape",))
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **geometry: Any,
) -> Tensor:
    window = sliding_window(x.shape[2:], weight.shape[2:], **geometry)
    x = dequantised(x, None, None if x_zero is None else scalar(x_zero))
    weight_zero = None if weight_zero is None else _spread(weight_zero, weight, 0)
    return convolve(x, dequantised(weight, None, weight_zero), window, group, INT32)


@operator("QLinearConv", ignores=("kernel_shape",))
def quantised_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    total = add_bias(conv_integer(x, weight, x_zero, weight_zero, **geometry), bias)
    factor = scalar(x_scale) * _spread(weight_scale, total, 1) / scalar(scale)
    return quantised(total.cast(FLOAT32) * factor, scalar(zero), zero.dtype)
