"""Attention over a cache in pages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from clinfer.compiler.decoding.caches import Cache, after
from clinfer.compiler.decoding.chats import Chats
from clinfer.compiler.decoding.tables import Tables
from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.indexing import Index, flat_place
from clinfer.compiler.ir.rewriting import masked, substitute
from clinfer.compiler.ir.sizes import Size, position
from clinfer.compiler.ir.tensor import Attention, Map, Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.operands import places_of
from clinfer.runtime.decoding import PAGE, ChatColumn, PageColumn

Reads = Sequence[tuple[Cache, Index]]


def for_a_prompt(
    attention: Attention, reads: Reads, tables: Tables, spell: Callable[[Value], Value]
) -> Attention:
    key = position(attention.keys)
    keys, features = (
        cache.pool.load(cache.place(index, tables.page_number(key // PAGE), key % PAGE))
        for cache, index in reads
    )
    score = after(spell(attention.score), [cache.fresh for cache, _ in reads])
    return replace(attention, key=keys, value=features, score=score)


def for_one_query(
    tensor: Tensor, reads: Reads, written: Sequence[Tensor], tables: Tables, chats: Chats
) -> Map:
    """Each page is attended to apart, by all the heads that share it, and the results are then weighed."""
    old = tensor.definition
    assert isinstance(old, Attention)
    *heads, feature = old.axes
    shared, member = _split_heads(old, reads)
    by_head = places_of(position(shared) * member.extent + position(member), heads)
    row, key = sizes.new_axis(tables.pages.shape[0]), sizes.new_axis(PAGE)
    chat = tables.of_page(row.expr, PageColumn.CHAT, chats.count)
    seen, start = (tables.of_page(row.expr, column) for column in (PageColumn.SEEN, PageColumn.START))
    # Past its chat's last key, a page holds what another chat left.
    within = sizes.clamp(seen - start, 0, key.expr)
    keys, features = (
        cache.pool.load(cache.place(substitute(index, by_head), tables.page_number(row.expr), within))
        for cache, index in reads
    )
    query = chats.of(substitute(old.query, by_head), chat, seen)
    score = chats.of(substitute(chats.spell(old.score), by_head | {old.keys: start + within}), chat, seen)
    score = after(values.holds(seen - start - key.expr).where(score, -np.inf), written)
    axes = row, shared, member, feature
    zeroes: Literal["nan", "empty"] = "nan" if old.zeroes == "nan" else "empty"
    parts = Tensor(
        [axis.extent for axis in axes],
        tensor.dtype,
        Attention(axes, key, old.depth, query, keys, features, score, zeroes),
    )
    parts.nodes = tensor.nodes
    totals = compute(parts.shape, lambda *at: Value("log_total", (parts.load(at),), FLOAT32))

    own, page = sizes.new_axis(chats.count), sizes.new_axis(tables.most_pages)
    head = flat_place(heads)
    first, last = tables.of_chat(own.expr, ChatColumn.FIRST_PAGE), tables.pages.shape[0] - 1
    at = (
        sizes.minimum(first + page.expr, last),
        head // member.extent,
        head % member.extent,
        position(feature),
    )
    in_use = (chats.seen_by(own.expr) - page.expr * PAGE,)
    log_total = values.holds(*in_use).where(totals.load(at), -np.inf)
    top = values.reduced("greatest", log_total, [page]).maximum(float(np.finfo(np.float32).min))
    weight = (log_total - top).minimum(0).exp()
    total = values.reduced("sum", weight, [page])
    mixed = values.reduced("sum", weight * masked(parts.load(at), in_use), [page]) / total
    return Map((own, *old.axes), mixed if old.zeroes == "none" else total.equals(0).where(0, mixed))


def _split_heads(attention: Attention, reads: Reads) -> tuple[sizes.Atom, sizes.Atom]:
    """Into the cache's heads, and the neighbouring query heads that share each."""
    heads, (cache, _) = attention.axes[:-1], reads[0]
    cached: Size = sizes.product(cache.fresh.shape[:-1])
    shared, member = sizes.new_axis(cached), sizes.new_axis(count(heads) // cached)
    places = places_of(position(shared) * member.extent + position(member), heads)
    moved = [place for _, index in reads for place in substitute(index, places)]
    if count(heads) % cached == 0 and not any(member in sizes.axes_of(place) for place in moved):
        return shared, member
    return sizes.new_axis(count(heads)), sizes.new_axis(1)
