"""Lowers a decoder for one of its two kinds of step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from clinfer.compiler.decoding import attention
from clinfer.compiler.decoding.caches import Cache, Unsuited, appended, reads_of
from clinfer.compiler.decoding.chats import Chats, needs_host, speller
from clinfer.compiler.decoding.tables import Tables
from clinfer.compiler.graph import linked
from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32, INT32
from clinfer.compiler.ir.notes import Guard, Notes, noting
from clinfer.compiler.ir.rewriting import replace_loads, substitute
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import (
    Attention,
    Contract,
    Input,
    Map,
    Placement,
    Program,
    Tensor,
    compute,
    constant,
    in_order,
    new_axes,
)
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.lowering import lower_from
from clinfer.compiler.ops.nodes import GraphScope
from clinfer.compiler.ops.scope import Fixable
from clinfer.compiler.schedule.attention import find_attention
from clinfer.compiler.schedule.target import Target
from clinfer.errors import ClinferError
from clinfer.runtime.decoding import LONGEST_CHAT, MOST_CHATS, PAGE, ChatColumn, Step
from clinfer.runtime.plan import dtype_named

_SHORT_STEPS = ((1, 0), (1, 1), (3, 0), (2, 5))  # fresh and seen positions that any plan must serve


def lower_step(
    model: linked.Model, step: Step, target: Target, *, in_half: bool, unassumed: tuple[str, ...]
) -> Program:
    """`in_half` lets a cache of floats be kept as halves. Raises `Unsuited`."""
    chat = _OneChat(model, step, target, in_half, unassumed)
    return _for_many(chat) if step.is_batch else _for_a_prompt(chat)


class _OneChat:
    def __init__(
        self, model: linked.Model, step: Step, target: Target, in_half: bool, unassumed: tuple[str, ...]
    ) -> None:
        self.seen = seen = sizes.symbol("seen", int(step.is_batch), LONGEST_CHAT - 1)
        self.fresh = fresh = 1 if step.is_batch else sizes.symbol("fresh", 1, 1 << 16)
        self.tables = Tables(sizes.symbol("chats", 1, MOST_CHATS) if step.is_batch else 1)
        self.tokens = Tensor([fresh], INT32, Input("tokens"))
        given = self._inputs(step)
        scope = GraphScope(model.opsets, Fixable(frozenset(), frozenset()), fallback=False)
        try:
            (logits, *presents), self.notes = lower_from(model, given, scope, step.outputs, unassumed)
        except ClinferError as error:  # the model's general plan says why, if it is a fault
            raise Unsuited from error
        if self.notes.origins or not all(map(self._serves_short_steps, self.notes.guards.values())):
            raise Unsuited
        find_attention([logits, *presents], target)
        self.pasts = [given[slot.name] for role, slot in step.inputs if role == "past"]
        self.caches: dict[Tensor, Cache] = {}
        for past, present in zip(self.pasts, presents, strict=True):
            if seen not in past.shape or past.dtype not in (FLOAT16, FLOAT32):
                raise Unsuited
            is_half = target.traits.half_activations and (in_half or past.dtype == FLOAT16)
            shape = self.tables.capacity, *(PAGE if size == seen else size for size in past.shape)
            pool = Tensor(shape, FLOAT16 if is_half else FLOAT32, Input("pool", in_place=True))
            joined, cache = appended(past, present, seen, fresh, pool)
            if self.caches.setdefault(joined, cache) is not cache:
                raise Unsuited
        last = [size - 1 for size in logits.shape[:-1]]
        self.scores = compute(logits.shape[-1:], lambda token: _only_that_row(logits.at(*last, token)))

    def _inputs(self, step: Step) -> dict[str, Tensor]:
        named = {"fresh": self.fresh, "seen": self.seen, "total": self.seen + self.fresh}
        given = {}
        for role, slot in step.inputs:
            dtype = dtype_named(slot.dtype)
            shape = [named[size] if isinstance(size, str) else size for size in slot.shape]
            if role == "past":
                tensor = Tensor(shape, dtype, Input(slot.name))
            elif role == "setting":
                tensor = constant(np.ones(slot.shape, dtype))  # type: ignore[arg-type]
            elif role == "tokens":
                tensor = build.reshape(self.tokens, shape).cast(dtype)
            elif role == "positions":
                tensor = compute(shape, lambda *index: self.seen + index[-1], dtype)
            else:
                tensor = build.full(shape, int(role == "ones"), dtype)
            given[slot.name] = tensor
        return given

    def _serves_short_steps(self, guard: Guard) -> bool:
        for fresh, seen in _SHORT_STEPS:
            known = {"fresh": fresh, "seen": seen}
            places: dict[Atom, Size] = {
                symbol: max(known[symbol.args[0]], int(symbol.low))
                for symbol in sizes.symbols_of(guard.margin)
            }
            margin = substitute(guard.margin, places)
            if not guard.assumption and (margin < 0 or (guard.exact and margin != 0)):
                return False
        return True

    def program(self, scores: Tensor, given: Sequence[Tensor], placed: Mapping[Tensor, Placement]) -> Program:
        (tokens,) = build.routine("draw", [scores, self.tables.chats], [((MOST_CHATS,), INT32)])
        inputs = (
            self.tables.chats,
            self.tables.pages,
            *given,
            *(cache.pool for cache in self.caches.values()),
        )
        used = in_order([tokens])
        if any(isinstance(item.definition, Input) and item not in inputs for item in used):
            raise Unsuited  # something other than attention reads the past
        return Program(
            inputs, (tokens, scores), self.notes, {item: placed[item] for item in used if item in placed}
        )


def _only_that_row(value: Value) -> Value:
    """With its products cut down to the one row that it reads of them."""

    def narrowed(load: Value) -> Value:
        source, definition = load.source, load.source.definition
        if source.is_constant or not load.axes or load.mask or not isinstance(definition, Map | Contract):
            return load
        pairs = zip(definition.axes, load.index, strict=True)
        fixed = {axis: place for axis, place in pairs if not sizes.axes_of(place) and axis.extent != 1}
        if not fixed or any(map(sizes.reads_data, fixed.values())):
            return load
        axes = tuple(sizes.new_axis(1) if axis in fixed else axis for axis in definition.axes)
        if isinstance(definition, Map):
            cut: Map | Contract = Map(axes, _only_that_row(substitute(definition.body, fixed)))
        else:
            left, right, bias = substitute((definition.left, definition.right, definition.bias), fixed)
            cut = replace(definition, axes=axes, left=left, right=right, bias=bias)
        row = Tensor([axis.extent for axis in axes], source.dtype, cut)
        row.nodes = source.nodes
        return row.load(
            [0 if axis in fixed else place for axis, place in zip(definition.axes, load.index, strict=True)]
        )

    return replace_loads(value, narrowed)


def _for_a_prompt(chat: _OneChat) -> Program:
    tables, placed, spell = chat.tables, {}, speller(chat.seen.atoms[0])
    for tensor in in_order([chat.scores]):
        if isinstance(tensor.definition, Attention) and (reads := reads_of(tensor.definition, chat.caches)):
            tensor.define(attention.for_a_prompt(tensor.definition, reads, tables, spell))
    for cache in chat.caches.values():
        axes, index = new_axes(cache.fresh.shape)
        place = chat.seen + index[cache.axis]
        placed[cache.fresh] = Placement(
            cache.pool, axes, cache.place(index, tables.page_number(place // PAGE), place % PAGE)
        )
    scores = build.reshape(chat.scores, (1, *chat.scores.shape))
    return chat.program(scores, [chat.tokens, Tensor((0, chat.seen), INT32, Input("seen"))], placed)


def _for_many(chat: _OneChat) -> Program:
    tables, seen, count = chat.tables, chat.seen.atoms[0], chat.tables.chats.shape[0]
    chats = Chats(count, seen, tables.most_pages * PAGE, lambda own: tables.of_chat(own, ChatColumn.SEEN))
    earlier, own = Tensor([MOST_CHATS], INT32, Input("tokens")), sizes.new_axis(count)
    token = tables.chats.load((own.expr, int(ChatColumn.TOKEN)))
    token = (token < 0).where(earlier.load([values.lookup(~token, MOST_CHATS)]), token)
    for guard in chat.notes.guards.values():  # each chat has its own length, so a kernel checks them
        if needs_host(guard.margin, seen):
            raise Unsuited
        margin = chats.of(guard.margin, own.expr)
        holds = values.holds(margin, -margin if guard.exact else 0)
        token += Value("checked", (holds.where(0, -1), 1, guard.node, ()), INT32)
    chat.notes = Notes(chat.notes.unassumed)
    chats.define(chat.tokens, Map((own, sizes.new_axis(1)), token))
    chats.lifted |= dict.fromkeys(chat.pasts)

    placed = {}
    with noting(chat.notes):
        for tensor in in_order([chat.scores]):
            if isinstance(tensor.definition, Attention) and (
                reads := reads_of(tensor.definition, chat.caches)
            ):
                written = []
                for cache, _ in reads:
                    if (fresh := chats.lift(cache.fresh)) is None or fresh is cache.fresh:
                        raise Unsuited
                    axes, (row, *index) = new_axes(fresh.shape)
                    page = tables.of_chat(row, ChatColumn.LAST_PAGE, tables.capacity)
                    placed[fresh] = Placement(
                        cache.pool, axes, cache.place(index, page, chats.seen_by(row) % PAGE)
                    )
                    written.append(fresh)
                chats.define(tensor, attention.for_one_query(tensor, reads, written, tables, chats))
            else:
                chats.lift(tensor)
    if (scores := chats.lifted.get(chat.scores)) is None:
        raise Unsuited
    return chat.program(scores, [earlier, Tensor((0, tables.most_pages), INT32, Input("longest"))], placed)
