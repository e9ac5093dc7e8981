"""ONNX Runtime's quantised operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from clinfer.ir import build, sizes, values
from clinfer.ir.dtypes import FLOAT32, INT32, UINT8, is_float
from clinfer.ir.sizes import Size
from clinfer.ir.tensor import Tensor, compute
from clinfer.ir.trace import assume_at_least
from clinfer.ir.values import Value
from clinfer.ops import activations, pooling
from clinfer.ops.arguments import axis_of, checked_index, require, require_choice, require_shape, scalar
from clinfer.ops.gathers import gather
from clinfer.ops.microsoft.fused import embed_layer_normalization, plus
from clinfer.ops.narrow_types import decode
from clinfer.ops.products import matmul, transposed
from clinfer.ops.quantisation import (
    dequantised,
    dynamic_quantize_linear,
    matmul_integer,
    quantised,
    single,
)
from clinfer.ops.registry import MICROSOFT, operator
from clinfer.ops.views import concat


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_matmul(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    left_zero: Tensor | None = None,
    right_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = matmul_integer(left, right, left_zero, right_zero).cast(FLOAT32)
    factor = single(left_scale).cast(FLOAT32) * single(right_scale).cast(FLOAT32)
    return plus(product * factor, bias).cast(left_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    x: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    left, scale, zero = dynamic_quantize_linear(x)
    return scaled_matmul(left, right, scale, right_scale, zero, right_zero, bias)


def _field(packed: Tensor, leading: tuple[Size, ...], place: Size, bits: int) -> Value:
    """Number `place` of a row of bytes, each of which holds several from its low bits up."""
    each = 8 // bits
    byte = packed.at(*leading, place // each).cast(INT32)
    return byte if each == 1 else (byte >> values.as_value(place % each * bits, INT32)) & (2**bits - 1)


@operator("MatMulNBits", domain=MICROSOFT, ignores=("accuracy_level",))
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
) -> Tensor:
    require_choice("number of bits", bits, 2, 4, 8)
    require(block_size > 0 and block_size * bits % 8 == 0, f"its block size {block_size} is no whole bytes")
    blocks = sizes.ceil_div(k, block_size)
    packed = build.reshape(packed, (n, blocks * block_size * bits // 8))
    scales = build.reshape(scales, (n, blocks))
    if zeros is not None:
        zeros = build.reshape(
            zeros, (n, blocks if is_float(zeros.dtype) else sizes.ceil_div(blocks * bits, 8))
        )

    def weight(row: Size, column: Size) -> Value:
        block = row // block_size if groups is None else checked_index(groups.at(row), blocks, wraps=False)
        zero: Value | int = 2 ** (bits - 1)
        if zeros is not None:
            zero = (
                zeros.at(column, block) if is_float(zeros.dtype) else _field(zeros, (column,), block, bits)
            ).cast(FLOAT32)
        return (_field(packed, (column,), row, bits).cast(FLOAT32) - zero) * scales.at(column, block)

    if groups is not None:
        assume_at_least(groups.size, k, "its g_idx is too short")
    return plus(matmul(x, compute((k, n), weight, x.dtype, at_run_time=True)), bias)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require_choice("number of bits", bits, 2, 4, 8)
    require(block_size > 0, "its block size is not positive")
    axis, packed = axis_of(quantize_axis, data.rank), data.dtype == UINT8
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits if packed else 1))
    blocks = build.replaced(shape, axis, sizes.ceil_div(shape[axis], block_size))
    require_shape(scales, blocks, "scales")
    if zeros is not None:
        require_shape(
            zeros, (*blocks[:-1], sizes.ceil_div(blocks[-1] * bits, 8)) if packed else blocks, "zero_points"
        )

    def number(tensor: Tensor, index: tuple[Size, ...]) -> Value:
        whole = (
            _field(tensor, index[:-1], index[-1], bits) if packed else decode(tensor.at(*index), tensor.dtype)
        )
        return whole.cast(FLOAT32)

    def element(*index: Size) -> Value:
        block = build.replaced(index, axis, index[axis] // block_size)
        zero = 2 ** (bits - 1) * packed if zeros is None else number(zeros, block)
        return (number(data, index) - zero) * scales.at(*block)

    table = compute(shape, element, scales.dtype, at_run_time=True)
    return gather(table, indices, axis=gather_axis)


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantised(x, scalar(scale), None if zero is None else scalar(zero))


def _stored(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantised(x / scalar(scale), None if zero is None else scalar(zero), like.dtype)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantised_embed_layer_normalization(
    tokens: Tensor, segments: Tensor | None, *rest: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """Five tables and vectors, the mask, then their five scales and five zero points."""
    stored, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    real: list[Any] = [
        None if item is None else _real(item, scale, zero)
        for item, scale, zero in zip(stored, scales, zeros, strict=True)
    ]
    words, positions, kinds, scale, shift = real
    return embed_layer_normalization(
        tokens, segments, words, positions, kinds, scale, shift, mask, epsilon=epsilon
    )


def _unary(
    function: Callable[..., Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **settings: Any,
) -> Tensor:
    real = _real(x, x_scale, x_zero)
    real = build.transpose(real, [0, x.rank - 1, *range(1, x.rank - 1)]) if channels_last else real
    result = function(real, **settings)
    result = build.transpose(result, [0, *range(2, x.rank), 1]) if channels_last else result
    return _stored(result, scale, zero, x)


def _binary(
    op: str,
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor | None,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    result = Tensor.combine(op, _real(left, left_scale, left_zero), _real(right, right_scale, right_zero))
    return _stored(result, scale, zero, left)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return build.softmax(x, activations.softmax_axes(x, axis, opset))


_UNARY: dict[str, Callable[..., Tensor]] = {
    "QLinearSigmoid": activations.sigmoid,
    "QLinearLeakyRelu": activations.leaky_relu,
    "QLinearSoftmax": _softmax,
    "QLinearAveragePool": pooling.average_pool,
    "QLinearGlobalAveragePool": pooling.global_average_pool,
}
for _name, _function in _UNARY.items():
    operator(_name, domain=MICROSOFT)(partial(_unary, _function))
operator("QLinearAdd", domain=MICROSOFT)(partial(_binary, "add"))
operator("QLinearMul", domain=MICROSOFT)(partial(_binary, "mul"))


@operator("QLinearConcat", domain=MICROSOFT)
def quantised_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return _stored(concat(*parts, axis=axis), scale, zero, zero)


@operator("QGemm", domain=MICROSOFT)
def quantised_gemm(
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    left, right = transposed(left) if trans_a else left, transposed(right) if trans_b else right
    total = plus(matmul_integer(left, right, left_zero, right_zero), bias).cast(FLOAT32)
    factor = alpha * scalar(left_scale) * single(right_scale)
    if scale is None or zero is None:
        return total * factor
    return quantised(total * (factor / scalar(scale)), scalar(zero), zero.dtype)
