"""ONNX Runtime's quantised operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from clinfer.compiler.ir import build
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ops import activations, pooling
from clinfer.compiler.ops.arguments import scalar
from clinfer.compiler.ops.microsoft.fused import (
    embed_layer_normalization,
    plus,
    to_channels_first,
    to_channels_last,
)
from clinfer.compiler.ops.products import transposed
from clinfer.compiler.ops.quantisation import (
    dequantised,
    dynamic_quantize_linear,
    matmul_integer,
    quantised,
    single,
)
from clinfer.compiler.ops.registry import MICROSOFT, operator
from clinfer.compiler.ops.views import concat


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
    real = to_channels_first(real) if channels_last else real
    result = function(real, **settings)
    result = to_channels_last(result) if channels_last else result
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


@operator("QLinearWhere", domain=MICROSOFT)
def quantised_where(condition: Tensor, *operands: Tensor) -> Tensor:
    """Two values, each with its scale and zero point, then the result's."""
    first, second, (scale, zero) = operands[:3], operands[3:6], operands[6:]
    return _stored(condition.where(_real(*first), _real(*second)), scale, zero, zero)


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
