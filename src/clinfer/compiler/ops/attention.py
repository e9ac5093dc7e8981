"""Attention and rotary embeddings, spelled in the form that the scheduler fuses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import BOOL
from clinfer.compiler.ir.notes import assume_at_least, assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import as_float, choose, require, require_rank, require_shape
from clinfer.compiler.ops.gathers import gather
from clinfer.compiler.ops.products import transposed
from clinfer.compiler.ops.registry import Node, narrowed, operator
from clinfer.compiler.ops.views import padded


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, position, hidden) as (batch, head, position, feature)."""
    require(heads > 0 and x.rank == 3, f"an input of {list(x.shape)} can't be split into {heads} heads")
    return build.transpose(build.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return build.reshape(build.transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def _shared(x: Tensor, heads: Size) -> Tensor:
    """Each head of keys or values serves a group of query heads."""
    if x.shape[1] == heads:
        return x
    assume_equal(heads % x.shape[1], 0, "{} query heads can't share {} key heads", heads, x.shape[1])
    group = heads // x.shape[1]
    return compute(
        build.replaced(x.shape, 1, heads), lambda item, head, *rest: x.at(item, head // group, *rest), x.dtype
    )


def visibility(batch: Size, queries: Size, keys: Size, sees: Callable[[Size, Size, Size], Value]) -> Tensor:
    """A mask from `sees(item, query, key)`."""
    return compute((batch, 1, queries, keys), lambda item, _, query, key: sees(item, query, key), BOOL)


@dataclass(frozen=True)
class Attended:
    result: Tensor
    stages: tuple[Tensor, ...]  # the scores: scaled, capped, masked, and after the softmax


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    *,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Attended:
    """All are (batch, head, position, feature). A mask is added, or says what is seen if it is boolean."""
    for name, operand in (("query", query), ("key", key), ("value", value)):
        require_rank(operand, name, 4)
    heads = query.shape[1]
    product = build.matmul(as_float(query), transposed(_shared(as_float(key), heads)))
    scaled = product * (1 / build.full((), query.shape[3], product.dtype).sqrt() if scale is None else scale)
    capped = masked = (scaled / softcap).tanh() * softcap if softcap > 0 else scaled
    for mask in masks:
        masked = mask.where(masked, -np.inf) if mask.dtype == BOOL else masked + mask.cast(masked.dtype)
    require_shape(masked, product.shape, "mask")
    weights = build.softmax(masked, [3])
    if masks:  # a query that sees no key gives zeros
        weights = build.reduce_axes("greatest", masked, [3]).equals(-np.inf).where(0, weights)
    result = build.matmul(weights, _shared(value.cast(weights.dtype), heads))
    return Attended(narrowed(result, query.dtype), (scaled, capped, masked, weights))


@operator("Attention", ignores=("softmax_precision",))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Node,
) -> tuple[Tensor, ...]:
    flat = query.rank == 3
    if flat:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    require((past_key is None) == (past_value is None), "it has only one of past_key and past_value")
    past: Size = 0
    if past_key is not None and past_value is not None:
        past = past_key.shape[2]
        key, value = build.concat([past_key, key], 2), build.concat([past_value, value], 2)
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    masks = []
    if mask is not None:
        if mask.rank and mask.shape[-1] != keys and (node.opset > 23 or mask.shape[-1] != 1):
            mask = _lengthened(mask, keys)
        masks.append(mask)
    if key_counts is not None:
        require_shape(key_counts, [batch], "nonpad_kv_seqlen")
    ahead = 0 if is_causal else right_window_size

    def sees(item: Size, row: Size, column: Size) -> Value:
        count = as_value(keys) if key_counts is None else key_counts.at(item)
        distance = (as_value(past) if key_counts is None else count - queries) + (row - column)
        result = count > column
        result &= distance >= -ahead if ahead >= 0 else True
        return result & (distance <= left_window_size if left_window_size >= 0 else True)

    if key_counts is not None or max(ahead, left_window_size) >= 0:
        masks.append(visibility(batch, queries, keys, sees))
    attended = attend(query, key, value, masks, scale=scale, softcap=softcap)
    scores = choose("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(attended.stages)))
    return join_heads(attended.result) if flat else attended.result, key, value, scores.cast(query.dtype)


def _lengthened(mask: Tensor, keys: Size) -> Tensor:
    """The keys past a short mask's end are hidden."""
    assume_at_least(keys, mask.shape[-1], "a mask of {} is longer than its {} keys", mask.shape, keys)
    fill = 0 if mask.dtype == BOOL else as_value(-np.inf, as_float(mask).dtype)
    source = mask if mask.dtype == BOOL else as_float(mask)
    return padded(source, {mask.rank - 1: (0, keys - mask.shape[-1])}, "constant", fill)


def rotated(x: Tensor, cosine: Tensor, sine: Tensor, *, interleaved: int, width: Size = 0) -> Tensor:
    """Turn pairs among the first `width` features of each head. The angles are (batch, position, pair)."""
    width = width or x.shape[3]
    half = width // 2
    reason = "angles of shape {} don't fit heads of shape {}", cosine.shape, x.shape
    require(cosine.rank == sine.rank == 3, *reason)
    require_shape(sine, cosine.shape, "table of sines")
    assume_at_least(x.shape[3], width, *reason)
    assume_at_least(cosine.shape[2], half, *reason)
    assume_equal(2 * half, width, *reason)
    shape = (x.shape[0], x.shape[2], cosine.shape[2])
    cosine, sine = build.broadcast_to(cosine, shape), build.broadcast_to(sine, shape)

    def element(item: Size, head: Size, place: Size, feature: Size) -> Value:
        turning = sizes.minimum(feature, width - 1)
        pair, second = (turning // 2, turning % 2) if interleaved else (turning % half, turning // half)
        partner = x.at(item, head, place, turning + (1 - 2 * second) * (1 if interleaved else half))
        own = x.at(item, head, place, feature)
        across = partner * sine.at(item, place, pair)
        turned = own * cosine.at(item, place, pair) + values.holds(-second).where(-across, across)
        return values.holds(width - 1 - feature).where(turned, own)

    return compute(x.shape, element, x.dtype)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosine: Tensor,
    sine: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if positions is not None:
        cosine, sine = gather(cosine, positions), gather(sine, positions)
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    result = rotated(heads, cosine, sine, interleaved=interleaved, width=rotary_embedding_dim)
    return join_heads(result) if x.rank == 3 else result
