"""The fused operators that `torch.nn`'s transformer layers call for inference, and the exporter lacks."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # one row for each sequence; the other kinds broadcast as they are


def spell_out(graph: torch.fx.GraphModule) -> None:
    plain = {
        torch._native_multi_head_attention: _attention,
        torch._transformer_encoder_layer_fwd: _encoder_layer,
    }
    fused = [node for node in graph.graph.nodes if node.op == "call_function" and node.target in plain]
    for node in fused:
        node.target = plain[node.target]
    if fused:
        graph.recompile()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    query, key, value = (
        functional.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2)
        for parts in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = query @ key.transpose(2, 3) / math.sqrt(width // heads)
    if mask is not None:
        scores = scores.masked_fill(
            (mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool(), -math.inf
        )
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(
    source: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(
            functional.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias
        )

    for block, gain, shift in (attend, first_gain, first_shift), (feed_forward, second_gain, second_shift):
        if norm_first:
            source = source + block(functional.layer_norm(source, (width,), gain, shift, epsilon))
        else:
            source = functional.layer_norm(source + block(source), (width,), gain, shift, epsilon)
    return source
