"""Operators that stand for a few standard ones. They are spelled out, and the scheduler fuses them again."""

from collections.abc import Sequence
from typing import Any

from clinfer.compiler.ir import build
from clinfer.compiler.ir.dtypes import FLOAT32, INT32
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ops import activations
from clinfer.compiler.ops.arguments import as_float, require_rank
from clinfer.compiler.ops.convolution import conv
from clinfer.compiler.ops.gathers import gather
from clinfer.compiler.ops.normalisation import (
    affine,
    group_normalization,
    root_mean_square_scaled,
    standardised,
)
from clinfer.compiler.ops.products import gemm, matmul, transposed
from clinfer.compiler.ops.registry import MICROSOFT, Unsupported, operator
from clinfer.compiler.ops.views import split_into


def plus(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        x = x if other is None else x + other.cast(x.dtype)
    return x


def to_channels_first(x: Tensor) -> Tensor:
    return build.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def to_channels_last(x: Tensor) -> Tensor:
    return build.transpose(x, [0, *range(2, x.rank), 1])


@operator("Gelu", "BiasGelu", domain=MICROSOFT, widen=True)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(plus(x, bias))


@operator("FastGelu", domain=MICROSOFT, widen=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(plus(x, bias), approximate="tanh")


@operator("QuickGelu", domain=MICROSOFT, widen=True)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return plus(x, bias, skip)


@operator("BiasSplitGelu", domain=MICROSOFT, widen=True)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = split_into(x + bias, x.rank - 1, [x.shape[-1] // 2] * 2)
    return value * activations.gelu(gate)


@operator("NhwcConv", domain=MICROSOFT, ignores=("kernel_shape",))
def channels_last_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **geometry: Any) -> Tensor:
    return to_channels_last(conv(to_channels_first(x), to_channels_first(weight), bias, **geometry))


@operator("GroupNorm", domain=MICROSOFT, widen=True)
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    image = to_channels_first(x) if channels_last else x
    result = group_normalization(image, scale, shift, num_groups=groups, epsilon=epsilon)
    result = activations.swish(result) if activation else result
    return to_channels_last(result) if channels_last else result


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(as_float(x), bias, skip)
    result, mean, inverse = standardised(total, [x.rank - 1], epsilon)
    return (
        affine(result, scale, shift).cast(x.dtype),
        mean.cast(FLOAT32),
        inverse.cast(FLOAT32),
        total.cast(x.dtype),
    )


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = plus(as_float(x), bias, skip)
    result, inverse = root_mean_square_scaled(total, -1, epsilon)
    return affine(result, scale, None).cast(x.dtype), None, inverse.cast(FLOAT32), total.cast(x.dtype)


@operator("EmbedLayerNormalization", domain=MICROSOFT, ignores=("mask_index_type",))
def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    require_rank(tokens, "input_ids", 2)
    batch, length = tokens.shape
    if positions is None:
        assume_at_least(position_table.shape[0], length, "its text is longer than its table of positions")
    placed = (
        build.narrow(position_table, 0, 0, length) if positions is None else gather(position_table, positions)
    )
    kinds = None if segments is None or segment_table is None else gather(segment_table, segments)
    total = plus(as_float(gather(word_table, tokens)), placed, kinds)
    result = affine(standardised(total, [2], epsilon)[0], scale, shift)
    counts = build.full([batch], 0, INT32)
    if mask is not None:
        counts = build.reduce_axes("sum", mask.equals(1).cast(INT32), [1], keep=False)
    return result.cast(word_table.dtype), counts, total.cast(word_table.dtype)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    def arranged(x: Tensor, swap: int, rows_first: int) -> Tensor:
        x = build.transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1]) if rows_first else x
        return transposed(x) if swap and x.rank > 1 else x

    return matmul(arranged(left, trans_a, trans_batch_a), arranged(right, trans_b, trans_batch_b)) * alpha


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    match name, parameters:
        case "", _:
            return x
        case "Relu", _:
            return activations.relu(x)
        case "Tanh", _:
            return x.tanh()
        case "Sigmoid", _:
            return x.sigmoid()
        case "LeakyRelu", [alpha, *_]:
            return activations.leaky_relu(x, alpha=alpha)
        case "HardSigmoid", [alpha, beta]:
            return activations.hard_sigmoid(x, alpha=alpha, beta=beta)
        case "Clip", [low, high]:
            return x.clip(low, high)
    raise Unsupported(f"clinfer does not know its activation {name!r} with the parameters {list(parameters)}")


@operator("FusedConv", domain=MICROSOFT, ignores=("kernel_shape",))
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    return _activated(plus(conv(x, weight, bias, **geometry), residual), activation, activation_params)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **settings: Any,
) -> Tensor:
    parameters = [item for item in (activation_alpha, activation_beta) if item is not None]
    return _activated(gemm(left, right, bias, **settings), activation, parameters)
