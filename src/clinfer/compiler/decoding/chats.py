"""From one chat's tensors to many chats', each with its own length.

Every tensor that depends on the chat gains an axis in front, and the length of the past becomes a number
that is looked up. So a chat can read nothing of another, whatever the model does with masks and positions.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from clinfer.compiler.decoding.caches import Unsuited
from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.rewriting import Node, Rewriter, masked, substitute, walk
from clinfer.compiler.ir.sizes import Atom, Expr, Size
from clinfer.compiler.ir.tensor import Contract, Definition, Map, Quantised, Tensor, is_costly
from clinfer.compiler.ir.values import Value


def is_spelled_out(tensor: Tensor, seen: Atom) -> bool:
    """Masks and positions are worked out where they are used."""
    definition = tensor.definition
    if not isinstance(definition, Map) or any(part.op in REDUCTIONS for part in walk(definition.body)):
        return False
    is_position = tensor.is_known and not tensor.is_constant and not is_costly(definition.body)
    return is_position or _grows(tensor, seen)


def _grows(tensor: Tensor, seen: Atom) -> bool:
    return any(seen in sizes.symbols_of(size) for size in tensor.shape)


def speller(seen: Atom) -> Rewriter:
    def spelled(load: Value) -> Value:
        if load.op == "load" and is_spelled_out(load.source, seen):
            return spell(load.source.inlined(load.index, load.mask))
        return load

    spell = Rewriter(replace=spelled)
    return spell


class Chats:
    def __init__(self, count: Size, seen: Atom, longest: Size, seen_by: Callable[[Size], Size]) -> None:
        self.count, self.seen, self.seen_by, self._longest = count, seen, seen_by, longest
        # None for a tensor that depends on the chat and is not stored.
        self.lifted: dict[Tensor, Tensor | None] = {}
        self.spell = speller(seen)

    def lift(self, tensor: Tensor) -> Tensor | None:
        """Its sources have been lifted."""
        if tensor not in self.lifted:
            if self.seen not in tensor.symbols and not any(
                source in self.lifted for source in tensor.sources
            ):
                return tensor
            is_stored = isinstance(tensor.definition, Map | Contract) and not _grows(tensor, self.seen)
            self.lifted[tensor] = None
            if is_stored and not is_spelled_out(tensor, self.seen):
                self.define(tensor, self._definition(tensor))
        return self.lifted[tensor]

    def define(self, tensor: Tensor, definition: Definition) -> None:
        self.lifted[tensor] = many = Tensor((self.count, *tensor.shape), tensor.dtype, definition)
        many.nodes = tensor.nodes

    def of(self, node: Node, chat: Size, seen: Size | None = None) -> Node:
        """What an expression is for one of the chats."""

        def lifted(value: Value) -> Value:
            if value.op != "load" or value.source not in self.lifted:
                return value
            if (many := self.lifted[value.source]) is None:
                raise Unsuited
            return many.load((chat, *value.index), value.mask)

        node = Rewriter(replace=self._with_known_extents)(self.spell(node))
        return Rewriter({self.seen: self.seen_by(chat) if seen is None else seen}, lifted)(node)

    def _with_known_extents(self, value: Value) -> Value:
        """A sum over the past runs over the longest."""
        if any(isinstance(part, Expr) and needs_host(part, self.seen) for part in value.parts):
            raise Unsuited
        if value.op not in REDUCTIONS:
            return value
        term, axes = value.args
        for axis in axes:
            if self.seen in sizes.symbols_of(axis.extent):
                if axis.extent - self.seen.expr not in (0, 1):
                    raise Unsuited
                longer = sizes.new_axis(self._longest)
                inside = values.inside([longer.expr], [axis.extent])
                term = masked(substitute(term, {axis: longer.expr}), inside)
                term = values.holds(*inside).where(term, values.neutral_element(value.op, value.dtype))
                axes = tuple(longer if other is axis else other for other in axes)
        return values.reduced(value.op, term, axes)

    def _definition(self, tensor: Tensor) -> Definition:
        old, chat = tensor.definition, sizes.new_axis(self.count)
        assert isinstance(old, Map | Contract)
        axes = chat, *old.axes
        if isinstance(old, Map):
            parts = old.quantised and self._quantised(old.quantised, tensor.rank)
            return Map(axes, self.of(old.body, chat.expr), old.at_run_time, parts)
        names = "left", "right", "bias", "scale", "offset"
        fields: dict[str, Any] = {name: self.of(getattr(old, name), chat.expr) for name in names}
        is_fixed = all(self.seen not in sizes.symbols_of(axis.extent) for axis in old.inner)
        if is_fixed and fields["left"].op == fields["right"].op == "load":
            return replace(old, axes=axes, **fields)
        return Map(axes, self.of(old.body, chat.expr))

    def _quantised(self, parts: Quantised, rank: int) -> Quantised | None:
        fields: dict[str, Any] = {}
        for name in ("codes", "scale", "zero"):
            if (part := getattr(parts, name)) in self.lifted:
                if (many := self.lifted[part]) is None:
                    return None
                fields[name] = build.reshape(many, (self.count, *[1] * (rank - part.rank), *part.shape))
        return None if parts.block else replace(parts, **fields)


def needs_host(size: Size, seen: Atom) -> bool:
    """Whether it is a rounded float of the past's length, which no kernel works out."""
    return isinstance(size, Expr) and any(
        atom.kind.startswith("float") or any(needs_host(arg, seen) for arg in atom.args)
        for atom in size.atoms
        if seen in atom.symbols
    )
