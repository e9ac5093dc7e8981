"""ONNX Runtime's attention operators."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT64
from clinfer.compiler.ir.notes import assume_at_least, assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import open_size, require, require_rank, require_shape, scalar
from clinfer.compiler.ops.attention import attend, join_heads, rotated, split_heads, visibility
from clinfer.compiler.ops.gathers import gather
from clinfer.compiler.ops.microsoft.fused import plus
from clinfer.compiler.ops.microsoft.quantised import scaled_matmul
from clinfer.compiler.ops.products import matmul
from clinfer.compiler.ops.registry import MICROSOFT, Node, Unsupported, operator
from clinfer.compiler.ops.views import split_into


def _refuse(**features: object) -> None:
    for name, given in features.items():
        if isinstance(given, Tensor) or given:
            raise Unsupported(f"clinfer has no kernel for its '{name}'")


def _padding(mask: Tensor, batch: Size, queries: Size, keys: Size) -> Tensor:
    """Which keys are real: given as flags, as counts, or as ends and then starts.

    Counts may be followed by where each item's queries and keys would start if they were packed.
    """
    if mask.rank == 2:
        return build.reshape(mask > 0, (mask.shape[0], 1, 1, mask.shape[1]))
    if mask.rank == 3:
        return build.reshape(mask > 0, (mask.shape[0], 1, *mask.shape[1:]))
    with_starts = mask.shape != (batch,) and mask.shape == (2 * batch,)
    if mask.rank != 1:
        raise Unsupported(f"clinfer has no kernel for a mask of shape {list(mask.shape)}")
    if mask.shape != (3 * batch + 2,):
        require_shape(mask, [batch * (1 + with_starts)], "mask")

    def real(item: Size, _: Size, key: Size) -> Value:
        return (mask.at(item) > key) & (mask.at(batch + item) <= key if with_starts else True)

    return visibility(batch, 1, keys, real)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Tensor:
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    masks = [] if bias is None else [bias]
    if mask is not None:
        masks.append(_padding(mask, batch, queries, keys).where(0.0, mask_filter_value))
    if unidirectional:
        masks.append(
            visibility(1, queries, keys, lambda _, row, column: values.holds(keys - queries + row - column))
        )
    return join_heads(attend(query, key, value, masks, scale=scale or None).result)


def _self_attention(
    parts: Sequence[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    heads: int,
    **settings: Any,
) -> tuple[Tensor, Tensor | None]:
    query, *cached = (split_heads(part, heads) for part in parts)
    if past is not None:
        require_rank(past, "past", 5)
        halves = [build.reshape(half, past.shape[1:]) for half in split_into(past, 0, [1, 1])]
        cached = [build.concat(pair, 2) for pair in zip(halves, cached, strict=True)]
    key, value = cached
    stacked = [build.reshape(part, (1, *part.shape)) for part in cached]
    present = build.concat(stacked, 0) if key.shape == value.shape else None
    return _attend(query, key, value, mask, bias, **settings), present


@operator("Attention", domain=MICROSOFT, ignores=("rotary_embedding_dim",), note="no rotary, no shared cache")
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **settings: Any,
) -> tuple[Tensor, Tensor | None]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require_rank(x, "input", 3)
    parts = split_into(plus(matmul(x, weight), bias), 2, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    return _self_attention(parts, mask, past, attention_bias, num_heads, **settings)


@operator("QAttention", domain=MICROSOFT, note="no rotary, no shared cache")
def quantised_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **settings: Any,
) -> tuple[Tensor, Tensor | None]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = scaled_matmul(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = split_into(projected, 2, [weight.shape[1] // 3] * 3)
    return _self_attention(parts, mask, past, None, num_heads, **settings)


def _unpacked(x: Tensor, count: int) -> list[Tensor]:
    """(batch, position, head, part, feature) as parts of (batch, position, hidden)."""
    if x.rank != 5:
        raise Unsupported(f"clinfer has no kernel for packed inputs of shape {list(x.shape)}")
    shape = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [build.reshape(part, shape) for part in split_into(x, 3, [1] * count)]


@operator("MultiHeadAttention", domain=MICROSOFT, note="no shared cache")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        query, key, value = _unpacked(query, 3) if key is None else (query, *_unpacked(key, 2))
    parts = [query, key, value]
    starts = accumulate((query.shape[2], query.shape[2]), initial=0)
    for place, (part, start) in enumerate(zip(parts, starts, strict=True)):
        if part.rank == 3:  # keys and values that are split into heads have their bias already
            if bias is not None:
                assume_at_least(bias.size, start + part.shape[2], "its bias is too short")
                part = part + build.narrow(bias, 0, start, part.shape[2])
            parts[place] = split_heads(part, num_heads)
    query, key, value = parts
    if past_key is not None and past_value is not None:
        key, value = build.concat([past_key, key], 2), build.concat([past_value, value], 2)
    return _attend(query, key, value, mask, attention_bias, **settings), key, value


@operator("GroupQueryAttention", domain=MICROSOFT, note="no quantised cache, head sinks or inner norms")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosine: Tensor | None = None,
    sine: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *extras: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    node: Node,
) -> tuple[Tensor, ...]:
    _refuse(smooth_softmax=smooth_softmax == 1, qk_output=qk_output, later_inputs=len(extras))
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = split_into(packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        query, key, value = (
            split_heads(query, num_heads),
            split_heads(key, kv_num_heads),
            split_heads(value, kv_num_heads),
        )
    batch, fresh = query.shape[0], query.shape[2]
    counts = build.reshape(last_positions, [batch]).cast(INT64) + 1
    pasts = (counts - fresh).maximum(0)  # a prompt that is padded on the right has none
    added = key.shape[2]  # none where the layer borrows another's cache, which holds this step's keys already
    assume_equal(added * (added - fresh), 0, "it has {} new keys for {} queries", added, fresh)
    kept = pasts if added == fresh else (counts - added).maximum(0)
    if do_rotary:
        require(cosine is not None and sine is not None, "it has no tables of angles")
        assert cosine is not None and sine is not None
        shared, asked = node.scope.shared, ("angles", cosine, sine, positions, last_positions, batch, fresh)
        if asked not in shared:  # every layer reads the same rows
            if positions is None:
                positions = compute((batch, fresh), lambda item, row: pasts.at(item) + row)
            shared[asked] = gather(cosine, positions), gather(sine, positions)
        turned = functools.partial(rotated, interleaved=rotary_interleaved, width=2 * cosine.shape[1])
        angles = shared[asked]
        query = turned(query, *angles)
        if added != fresh:
            angles = [build.narrow(table, 1, 0, sizes.minimum(added, table.shape[1])) for table in angles]
        key = turned(key, *angles)
    total = open_size(total_length, low=0)
    length = sizes.maximum(total, 0 if past_key is None else past_key.shape[2])
    key, value = _appended(past_key, key, kept, length), _appended(past_value, value, kept, length)

    def sees(item: Size, row: Size, column: Size) -> Value:
        distance = pasts.at(item) + (row - column)
        near = distance < local_window_size if local_window_size >= 0 else True
        return (distance >= 0) & (counts.at(item) > column) & near

    masks = [visibility(batch, fresh, length, sees)]
    if (bias := attention_bias) is not None:  # it covers the keys in use, and the cache may have more room
        require_rank(bias, "attention_bias", 4)
        assume_at_least(bias.shape[3], total, "its bias of {} doesn't cover {} keys", bias.shape, total)
        masks.insert(0, compute(build.replaced(bias.shape, 3, length), bias.padded, bias.dtype))
    return (
        join_heads(attend(query, key, value, masks, scale=scale or None, softcap=softcap).result),
        key,
        value,
    )


def _appended(past: Tensor | None, fresh: Tensor, pasts: Tensor, length: Size) -> Tensor:
    """Each item's new rows follow its own past ones."""

    def element(item: Size, head: Size, row: Size, feature: Size) -> Value:
        offset = row - pasts.at(item)
        new = fresh.at(item, head, values.lookup(offset, fresh.shape[2]), feature)
        old = 0 if past is None else past.padded(item, head, row, feature)
        return (offset < 0).where(old, (offset < fresh.shape[2]).where(new, 0))

    return compute(build.replaced(fresh.shape, 2, length), element, fresh.dtype)


@operator("RotaryEmbedding", domain=MICROSOFT, ignores=("scale",))
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosine: Tensor,
    sine: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching)
    require_rank(cosine, "cos_cache", 2)
    heads = split_heads(x, num_heads or int(x.shape[2] // (2 * cosine.shape[1]))) if x.rank == 3 else x
    if positions.rank < 2:  # only the first is given
        first = scalar(positions)
        positions = compute((1, heads.shape[2]), lambda _, row: first.at() + row)
    angles = gather(cosine, positions), gather(sine, positions)
    result = rotated(
        heads, *angles, interleaved=interleaved, width=rotary_embedding_dim or 2 * cosine.shape[1]
    )
    return join_heads(result) if x.rank == 3 else result
