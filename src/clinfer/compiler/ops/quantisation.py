"""Quantised tensors. Weights are widened as they are read, so they stay small in device memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from clinfer.compiler.ir import build, host, sizes
from clinfer.compiler.ir.dtypes import FLOAT32, INT32, UINT8, is_float, is_raw
from clinfer.compiler.ir.notes import assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, broadcast_index, broadcast_shape, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import along, axis_of, require_shape, scalar, type_of
from clinfer.compiler.ops.casts import convert
from clinfer.compiler.ops.convolution import add_bias, convolve
from clinfer.compiler.ops.narrow_types import decode
from clinfer.compiler.ops.products import matmul
from clinfer.compiler.ops.registry import MICROSOFT, operator
from clinfer.compiler.ops.windows import sliding_window

_EXACT_IN_FLOAT32 = 2**24
_BYTE_RANGE = 255
_DIGIT = 16


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each slice along an axis, or for each block."""
    if parameter.size == 1 and not (block_size and parameter.rank == x.rank):
        return scalar(parameter)
    if not -x.rank <= axis < x.rank:
        assume_equal(parameter.size, 1, f"axis {axis} is outside a tensor of {x.rank} axes")
        return scalar(parameter)
    axis = axis_of(axis, x.rank)
    if block_size <= 0:
        require_shape(parameter, [x.shape[axis]], "scale or zero point")
        return along(parameter, axis, x.rank)
    require_shape(
        parameter, build.replaced(x.shape, axis, sizes.ceil_div(x.shape[axis], block_size)), "scale"
    )

    def element(*index: Size) -> Value:
        return parameter.at(*build.replaced(index, axis, index[axis] // block_size))

    return compute(x.shape, element, parameter.dtype, at_run_time=True)


def dequantised(x: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: Any = FLOAT32) -> Tensor:
    """`(x - zero) * scale`, with broadcasting."""

    def element(*index: Size) -> Value:
        def read(tensor: Tensor) -> Value:
            value = tensor.at(*broadcast_index(index, tensor.shape))
            return (decode(value, tensor.dtype) if is_raw(tensor.dtype) else value).cast(FLOAT32)

        centred = read(x) if zero is None else read(x) - read(zero)
        return (centred if scale is None else centred * read(scale)).cast(dtype)

    shape = broadcast_shape(*(item.shape for item in (x, scale, zero) if item is not None))
    return compute(shape, element, dtype, at_run_time=x.is_constant and x.rank > 1 and not x.is_small)


def quantised(steps: Tensor, zero: Tensor | None, dtype: np.dtype, *, saturate: bool = True) -> Tensor:
    """A number of steps from the zero point, rounded and saturated."""
    whole = "int" in dtype.name
    steps = steps.cast(FLOAT32).rint() if whole else steps.cast(FLOAT32)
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
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    return dequantised(x, _spread(scale, x, axis, block_size), zero, dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def extreme(reduction: str) -> Tensor:
        rows = build.reduce_axes(reduction, x, range(x.rank)[-1:])  # rows first: they run in parallel
        return build.reduce_axes(reduction, rows, range(x.rank), keep=False)

    least, greatest = extreme("least").minimum(0), extreme("greatest").maximum(0)
    scale = (greatest > least).where((greatest - least) / _BYTE_RANGE, 1)
    zero = quantised(-least / scale, None, UINT8)
    return quantised(x / scale, zero, UINT8), scale, zero


def _exact_product(
    multiply: Callable[..., Tensor],
    left: Tensor,
    right: Tensor,
    right_zero: Tensor | None,
    summed: Sequence[int],
) -> Tensor:
    """The int32 product of bytes less their zero points. It runs in floats wherever no sum can round."""
    terms = sizes.bounds(sizes.product(right.shape[axis] for axis in summed))[1]
    heaviest = terms * _BYTE_RANGE
    if right.is_constant and (right_zero is None or right_zero.is_constant):
        centred = host.as_array(right).astype(np.int16) - (
            0 if right_zero is None else host.as_array(right_zero)
        )
        heaviest = int(np.abs(centred).sum(tuple(summed)).max(initial=0))
    right = dequantised(right, None, right_zero)
    if heaviest * _BYTE_RANGE <= _EXACT_IN_FLOAT32:
        return multiply(left, right, dtype=INT32)
    if heaviest * _DIGIT <= _EXACT_IN_FLOAT32:
        high = (left / _DIGIT).floor()
        return multiply(high, right, dtype=INT32) * _DIGIT + multiply(
            left - high * _DIGIT, right, dtype=INT32
        )
    return multiply(left.cast(INT32), right.cast(INT32))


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
    right_zero = None if right_zero is None else single(right_zero)
    return _exact_product(matmul, left, right, right_zero, [max(right.rank - 2, 0)])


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
    multiply = partial(convolve, window=window, group=group)
    return _exact_product(multiply, x, weight, weight_zero, range(1, weight.rank))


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
