"""A concatenation taken apart, so that whoever makes a part can write it into its place."""

import itertools
from dataclasses import dataclass, replace

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import BOOL
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.rewriting import Rewriter, substitute, walk
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.drafts import Draft

_MOST_PARTS = 8
_ALIGNMENT = 8  # of a part along the innermost axis, or its maker would lose its vector stores


@dataclass(frozen=True)
class Part:
    axis: Atom
    start: int
    end: int
    value: Value | None = None  # in this range, if it is one thing all through

    def of(self, whole: Draft) -> Draft:
        ((tensor, (index, value)),) = whole.stores.items()
        value = _within(value, self) if self.value is None else self.value
        own = sizes.new_axis(self.end - self.start)
        store = substitute((index, value), {self.axis: self.start + sizes.position(own)})
        axes = tuple(axis for item in whole.axes if (axis := own if item is self.axis else item).extent != 1)
        return replace(
            whole, axes=axes, stores={tensor: store}, nodes=[*whole.nodes], masks={}, parts={tensor}
        )


def find_parts(draft: Draft) -> list[Part]:
    if draft.core is not None or draft.columns is not None:
        return []
    tests = [part.args[0].args[0] for part in walk(*draft.expressions) if _is_switch(part)]
    axes = {axis for test in tests for axis in sizes.axes_of(test)}
    if len(axes) != 1 or (axis := axes.pop()) not in draft.axes or not isinstance(axis.extent, int):
        return []
    starts = [axis.expr - test for test in tests]
    if not sizes.is_static(starts) or len(set(starts)) >= _MOST_PARTS:
        return []
    seams = sorted({0, *map(int, starts), axis.extent})
    parts: list[Part] = []
    for start, end in itertools.pairwise(seams):
        value = _within(draft.expressions[0], Part(axis, start, end))
        if parts and parts[-1].value is value:  # neighbouring slices of one tensor
            start = parts.pop().start
        parts.append(Part(axis, start, end, value))
    return [] if axis is draft.axes[-1] and any(part.end % _ALIGNMENT for part in parts) else parts


def _is_switch(value: Value) -> bool:
    return value.op == "where" and value.args[0].op == "holds"


def _within(value: Value, span: Part) -> Value:
    """Without the tests that come out the same all through this range."""
    axis = span.axis

    def settled(margin: Size) -> Size:
        if sizes.axes_of(margin) != {axis} or stride_along(margin, axis) is None:
            return margin
        ends = [substitute(margin, {axis: place}) for place in (span.start, span.end - 1)]
        if all(map(sizes.never_negative, ends)):
            return 0
        return -1 if all(sizes.never_negative(-1 - item) for item in ends) else margin

    def settle(part: Value) -> Value:
        if part.op == "load":
            return values.load(part.source, part.index, map(settled, part.mask), part.dtype)
        if part.op == "holds" and isinstance(known := settled(part.args[0]), int):
            return values.const(known >= 0, BOOL)
        return part

    return Rewriter(replace=settle)(value)
