"""How a group without a core maps onto loops. The CPU and GPU families share this analysis."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.indexing import is_multiple, stride_along
from clinfer.compiler.ir.ragged import ragged_length
from clinfer.compiler.ir.rewriting import substitute, walk
from clinfer.compiler.ir.sizes import Atom, Size, axes_of
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.kernels.emitter import LONGEST_UNROLLED, is_unrolled
from clinfer.compiler.kernels.lookups import lookups_in
from clinfer.compiler.schedule.groups import Group, count
from clinfer.compiler.schedule.layout import average_step
from clinfer.compiler.schedule.operands import places_of

MOST_LOOKUPS = 32  # past this, vectors gain nothing, and a compiler takes minutes over their lanes


@dataclass(frozen=True)
class Span:
    """Axes as an outer count of runs. Memory is visited at a steady stride along a run."""

    outer: tuple[Atom, ...]
    run: tuple[Atom, ...]

    @property
    def length(self) -> Size:
        return count(self.run)

    def places(self, outer: Size, along: Size) -> dict[Atom, Size]:
        return places_of(outer, self.outer) | places_of(along, self.run)

    def vector_places(self, vector: Size, width: int, lane: Size) -> dict[Atom, Size]:
        """For the `vector`th of all the vectors, where `width` divides a run."""
        per_run = self.length // width
        return (
            self.places(vector // per_run, vector % per_run * width + lane)
            if self.outer
            else self.places(0, vector * width + lane)
        )


def widest_dividing(length: Size, limit: int) -> int:
    return next(width for width in (16, 8, 4, 2, 1) if width <= limit and is_multiple(length, width))


# The cost rules ask again for each amount of work, and a span over open sizes is slow to find.
_spans: weakref.WeakKeyDictionary[Group, dict[tuple, Span]] = weakref.WeakKeyDictionary()


class Nest:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.rows = tuple(axis for axis in group.axes if axis not in group.columns)
        self.values = list(walk(*(store.value for store in group.stores)))
        self.loads = [value for value in self.values if value.op == "load"]
        # The reductions that are done once a row, each after those that it needs.
        self.reductions = [
            item for item in self.values if item.op in REDUCTIONS and item.axes <= set(self.rows)
        ]
        self.ragged = {
            item: length for item in self.reductions if (length := ragged_length(item)) is not None
        }
        self.windowed = group.windowed
        self._spans = _spans.setdefault(group, {})

    @cached_property
    def _indices(self) -> list[Size]:
        found = [store.address for store in self.group.stores]
        found += [value.args[0] for value in self.values if value.op in ("index", "holds")]
        return found + [size for load in self.loads for size in (*load.index, *load.mask)]

    def span(self, axes: Sequence[Atom]) -> Span:
        return self._remembered(Nest._find_span, axes)

    def inner_span(self, axes: Sequence[Atom]) -> Span:
        """Columns or reduced axes, in the order in which the largest operand stores them."""
        return self._remembered(Nest._find_inner_span, axes)

    def _remembered(self, find: "Callable[[Nest, Sequence[Atom]], Span]", axes: Sequence[Atom]) -> Span:
        key = (find, *axes)
        if key not in self._spans:
            self._spans[key] = find(self, axes)
        return self._spans[key]

    def _find_span(self, axes: Sequence[Atom]) -> Span:
        start = max(len(axes) - 1, 0)
        while start > 0 and self._is_one_run(axes[start - 1 :]):
            start -= 1
        return Span(tuple(axes[:start]), tuple(axes[start:]))

    def _is_one_run(self, axes: Sequence[Atom]) -> bool:
        merged = sizes.new_axis(count(tuple(axes)))
        touched = tuple(size for size in self._indices if not axes_of(size).isdisjoint(axes))
        return all(
            stride_along(size, merged) is not None
            for size in substitute(touched, places_of(merged.expr, axes))
        )

    def _find_inner_span(self, axes: Sequence[Atom]) -> Span:
        main = max(self.loads, key=lambda load: _weight(load, axes), default=None)
        steps = {axis: average_step(main.index[0], axis) if main is not None else 0 for axis in axes}
        return self.span(sorted(axes, key=lambda axis: (-steps[axis], axis.serial)))

    @cached_property
    def along_columns(self) -> bool:
        """Whether vectors lie along the reduced axes, and not along the rows."""
        if not self.reductions:
            return False
        body, axes = self.reductions[0].args
        main = max(loads_in(body), key=lambda load: _weight(load, axes), default=None)
        contiguous = main is not None and any(stride_along(main.index[0], axis) == 1 for axis in axes)
        short = self.windowed or (is_unrolled(self.reductions[0]) and count(axes) < 16)
        return not self.rows or (contiguous and not short)

    def gathers(self, span: Span) -> bool:
        """Whether this is little more than a copy whose reads are not contiguous."""
        along = [load for load in self.loads if span.run and span.run[-1] in load.axes]
        steady = [
            load
            for load in along
            if stride_along(load.index[0], span.run[-1]) == 1
            and not any(span.run[-1] in axes_of(margin) for margin in load.mask)
        ]
        return bool(along) and not steady and len(self.values) < 4 * len(along) + 4

    def lookups_along(self, span: Span) -> int:
        """How many values go into indices that differ from lane to lane. Each lane works out its own."""
        own = [atom.expr for load in self.loads for atom in lookups_in(load, {*span.run})]
        return sum(1 for _ in walk(*own)) * (self.terms if self.terms <= LONGEST_UNROLLED else 1)

    @property
    def terms(self) -> int:
        return max((sizes.estimate(count(item.args[1])) for item in self.reductions), default=1)


def _weight(load: Value, axes: Sequence[Atom]) -> tuple[int, int]:
    return len(load.axes.intersection(axes)), len(load.axes)
