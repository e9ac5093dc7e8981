"""Walking and rewriting value and index expressions."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, TypeVar

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.indexing import rejoin
from clinfer.compiler.ir.sizes import Atom, Expr, Size
from clinfer.compiler.ir.values import Mask, Value

Node = TypeVar("Node")
_NODES = {Value, Expr, Atom}
_OPERANDS_DONE = object()


class Rewriter:
    """Rebuilds expressions from the leaves up, simplifying on the way.

    `places` replaces axes and symbols, and `known` whole values. `replace` sees each rebuilt
    value, and may give another for it.
    """

    def __init__(
        self,
        places: Mapping[Atom, Size] | None = None,
        replace: Callable[[Value], Value] | None = None,
        known: Mapping[Value, Value] | None = None,
    ) -> None:
        self._places, self._known = dict(places or ()), dict(known or ())
        self._replaced = frozenset(self._places)
        self._replace = replace
        self._knows_only_loads = not replace and all(value.op == "load" for value in self._known)
        self._done: dict[Any, Any] = {**self._places, **self._known}

    def __call__(self, node: Node) -> Node:
        if type(node) not in _NODES:
            return tuple(map(self, node)) if isinstance(node, tuple) else node  # type: ignore[return-value]
        if (done := self._done.get(node)) is None:
            done = self._done[node] = self._rewrite(node)  # type: ignore[arg-type]
        return done

    def _rewrite(self, node: Value | Expr | Atom) -> Any:
        untouched = self._replaced.isdisjoint(node.axes) and self._replaced.isdisjoint(node.symbols)
        if untouched and not self._may_replace_in(node):
            return node.expr if isinstance(node, Atom) else node
        if isinstance(node, Expr):
            if node.atom:
                return self(node.atom)
            terms = [
                (self(atoms[0]) if len(atoms) == 1 else sizes.product(self(atoms)), factor)  # type: ignore[arg-type]
                for atoms, factor in node.terms.items()
            ]
            return rejoin(sizes.weighted_total(terms))  # type: ignore[arg-type]
        if isinstance(node, Atom):
            return self._atom(node)
        rebuilt = self._reduction(node) if node.op in REDUCTIONS else _rebuild(node, self(node.args))
        return self._replace(rebuilt) if self._replace else rebuilt

    def _may_replace_in(self, node: Value | Expr | Atom) -> bool:
        if not (self._replace or self._known):
            return False
        if type(node) is not Value:
            return node.reads_data
        return not self._knows_only_loads or not self._known.keys().isdisjoint(node.inner_loads)

    def _atom(self, atom: Atom) -> Size:
        left, right = self(atom.args)
        if atom.kind != "lookup":
            return sizes.apply(atom.kind, left, right)
        known = values.as_index(left.cast("int64"))
        return values.trusted_lookup(left, right) if known is None else known

    def _reduction(self, value: Value) -> Value:
        body, axes = value.args
        free = {axis: place for axis, place in self._places.items() if axis not in axes}
        inner = self if len(free) == len(self._places) else Rewriter(free, self._replace, self._known)
        return values.reduced(value.op, inner(body), axes)


def _rebuild(value: Value, args: tuple[Any, ...]) -> Value:
    if args == value.args:
        return value
    match value.op:
        case "index":
            return values.as_value(args[0])
        case "holds":
            return values.holds(args[0])
        case "load":
            return values.load(args[0], args[1], args[2], value.dtype)
        case "checked":
            known = values.as_index(args[0])
            if known is not None and sizes.within(known, args[1]):
                return args[0].cast(value.dtype)
            return Value("checked", (*args[:3], values.tidy_mask(args[3])), value.dtype)
        case "cast":
            return args[0].cast(value.dtype)
        case "round_to":
            return args[0].cast(args[1])
        case "hole" | "after" | "log_total":
            return Value(value.op, args, value.dtype)
        case "bitcast":
            return args[0].bitcast(value.dtype)
    return Value.combine(value.op, *args)


def substitute(node: Node, places: Mapping[Atom, Size]) -> Node:
    return Rewriter(places)(node)


def at_open_sizes_of_one(size: Size) -> Size:
    return substitute(size, dict.fromkeys(sizes.symbols_of(size), 1))


def replace_loads(node: Node, replace: Callable[[Value], Value]) -> Node:
    return Rewriter(replace=lambda value: replace(value) if value.op == "load" else value)(node)


def masked(value: Value, mask: Mask) -> Value:
    """`value` where the mask holds and 0 elsewhere, touching no memory there."""

    def guard(part: Value) -> Value:
        if part.op not in ("load", "checked"):
            return part
        return _rebuild(part, (*part.args[:-1], part.mask + mask))

    if not mask:
        return value
    guarded = Rewriter(replace=guard)(value)
    return (
        guarded if guarded.op == "load" else values.holds(*mask).where(guarded, values.const(0, value.dtype))
    )


def reductions_in(*roots: Any) -> list[Value]:
    return [part for part in walk(*roots) if part.op in REDUCTIONS]


def walk(*roots: Any) -> Iterator[Value]:
    """Every value under these values and indices once, operands first."""
    seen: set[Any] = set()
    pending = [*reversed(roots)]
    while pending:
        node = pending.pop()
        if node is _OPERANDS_DONE:
            yield pending.pop()
        elif type(node) is Value and node not in seen:
            seen.add(node)
            pending += node, _OPERANDS_DONE, *node.parts[::-1]
        elif type(node) is Expr and node.reads_data:
            pending += [arg for atom in node.atoms if atom.reads_data for arg in atom.args]


def unrolled(reduction: Value) -> Value:
    """A reduction over known extents, written out term by term."""
    body, axes = reduction.args
    places = itertools.product(*(range(axis.extent) for axis in axes))
    terms = (substitute(body, dict(zip(axes, place, strict=True))) for place in places)
    return reduce(lambda left, right: Value.combine(REDUCTIONS[reduction.op], left, right), terms)
