"""Pooling and depthwise convolutions on a CPU, with channels in the vector lanes.

A work-item walks along rows of the image in blocks of neighbouring windows, which share their loads and test
no column. The blocks at the edges have code of their own. In a row of open length, they are single windows.
In a rough build, all are.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import BOOL
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.rewriting import Rewriter, substitute
from clinfer.compiler.ir.sizes import Atom, Size, axes_of
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.kernels.choice import Choice, Costs, ranked
from clinfer.compiler.kernels.cpu.sweeps import (
    Places,
    fills_a_vector,
    margins_in,
    sweep_overlapping,
    tasks_in_shares,
    unless_rough,
    width_for,
)
from clinfer.compiler.kernels.emitter import Emitter, is_unrolled
from clinfer.compiler.kernels.nests import Nest, Span
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group, count
from clinfer.compiler.schedule.operands import places_of
from clinfer.device.capabilities import Capabilities

_WIDEST_UNROLLED = 15
_MOST_PARTS = 4
_LARGEST_BLOCK = 8
_AHEAD = 2048  # elements
_SHORTEST_WALK = 64  # windows, where one row is all that several work-items have to share


@dataclass(frozen=True)
class Windows(Choice):
    variant = "cpu-windows"
    width: int
    block: int  # windows

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        nest, out = Nest(group), Emitter(writer, self.width)
        (reduction,), span = nest.reductions, nest.span(nest.rows)
        *lines, column = span.outer
        body, taps = reduction.args
        sides = [] if _is_wide(taps[-1]) else _side_margins(body, column, taps[-1])
        has_rows = len(taps) > 1 and lines
        longest = self.block * (2 if _is_wide(taps[-1]) else _SHORTEST_WALK)
        walk = column.extent if has_rows else sizes.minimum(column.extent, longest)
        walks = 1 if walk == column.extent else sizes.ceil_div(column.extent, longest)
        rows = Span(tuple(lines), span.run)

        with tasks_in_shares(out, count(lines) * walks, walk * span.length * count(taps) // 4) as (
            task,
            items,
        ):

            def windows(first: Size, number: int, term: Value) -> None:
                def visit(along: Size) -> None:
                    places = rows.places(task // walks, along)
                    points = [places | {column: first + step} for step in range(number)]
                    _slide(out, group, reduction, term, points, column, span.run)

                sweep_overlapping(out, span.length, visit)

            def margins(first: Size) -> list[Size]:
                """None is negative if the block at `first` is clear of the padding, and of the row's end."""
                corners = [
                    substitute(margin, {column: first + step, taps[-1]: tap})
                    for margin in sides
                    for step, tap in [_tightest(margin, column, self.block, taps[-1])]
                ]
                return [*corners, end - self.block - first]

            def singly() -> None:
                with out.loop("x", end) as x:
                    windows(x, 1, body)

            start = task % walks * walk
            end = sizes.minimum(start + walk, column.extent)
            inner = _assuming(body, sides, True)
            if known := _known_blocks(end, self.block, margins):
                with unless_rough(out, singly):
                    for first, blocks in known:
                        if blocks:
                            with out.loop("block", blocks) as block:
                                windows(first + block * self.block, self.block, inner)
                        else:
                            with out.block():
                                windows(first, min(self.block, int(end) - first), body)
            else:
                with out.block(f"for ({writer.index_type} x = {out.index(start)}; x < {out.index(end)};)"):
                    x = out.variable("x", column.extent)
                    clear = f"#ifndef ROUGH\nif ({out.condition(values.tidy_mask(margins(x))) or 1})"
                    for header, number, term in ((clear, self.block, inner), ("else\n#endif\n", 1, body)):
                        with out.block(header):
                            windows(x, number, term)
                            out.line(f"x += {number};")
        return writer.finish("window", out.text(), items, 1)


def _known_blocks(end: Size, block: int, margins: Callable[[Size], list[Size]]) -> list[tuple[int, int]]:
    """Where each part of a row starts, and its number of clear blocks: 0 for one block at an edge.

    Nothing, if that is known only at run time, or if there are too many parts to write each out.
    """
    if not isinstance(end, int) or not sizes.is_static(margins(0)):
        return []
    parts: list[tuple[int, int]] = []
    for clear, run in itertools.groupby(range(0, end, block), lambda x: min(map(int, margins(x))) >= 0):
        starts = list(run)
        parts += [(starts[0], len(starts))] if clear else [(first, 0) for first in starts]
    return parts if len(parts) <= _MOST_PARTS else []


def _side_margins(body: Value, column: Atom, tap: Atom) -> list[Size]:
    """Those that the padding on the left and on the right gives."""
    return [
        margin
        for margin in margins_in(body)
        if axes_of(margin) <= {column, tap}
        and not sizes.reads_data(margin)
        and all(isinstance(stride_along(margin, axis), int) for axis in (column, tap))
    ]


def _tightest(margin: Size, column: Atom, block: int, tap: Atom) -> tuple[int, Size]:
    """The window of a block, and its tap, at which a margin is least."""
    falls = [sizes.bounds(stride_along(margin, axis) or 0)[0] < 0 for axis in (column, tap)]
    return (block - 1) * falls[0], (tap.extent - 1) * falls[1]


def _assuming(body: Value, margins: Sequence[Size], hold: bool) -> Value:
    def settle(value: Value) -> Value:
        if value.op == "load":
            mask = [margin if margin not in margins else 0 if hold else -1 for margin in value.mask]
            return values.load(value.source, value.index, mask, value.dtype)
        return values.const(hold, BOOL) if value.op == "holds" and value.args[0] in margins else value

    return Rewriter(replace=settle)(body)


def _is_wide(tap: Atom) -> bool:
    return int(tap.extent) > _WIDEST_UNROLLED


def _adds_nothing(reduction: Value, term: Value) -> bool:
    factors = term.args if term.op == "mul" and reduction.op == "sum" else (term,)
    return any(factor is values.neutral_element(reduction.op, reduction.dtype) for factor in factors)


def _slide(
    out: Emitter,
    group: Group,
    reduction: Value,
    term: Value,
    points: list[Places],
    column: Atom,
    channels: Sequence[Atom],
) -> None:
    """A line of the windows that lies in the padding is skipped whole."""
    *lines, last = reduction.args[1]
    edges = [
        margin
        for margin in margins_in(term)
        if axes_of(margin).isdisjoint({column, *channels, last})
        and _adds_nothing(reduction, _assuming(term, [margin], False))
    ]
    term = _assuming(term, edges, True)
    in_vectors = any(axes_of(place) & axes_of(out.lane) for place in points[0].values())
    totals = [out.accumulator(reduction, vector=in_vectors) for _ in points]
    if len(points) > 1 and not _is_wide(last):
        if out.writer.capabilities.has_prefetch:
            steps = _steps(term, column, last)
            # The other pixels came with the row above or the window before, if the strides are alike.
            fresh = range(min(max(steps[0] // max(steps[1], 1), 1), 2))
            for back, tap in itertools.product(fresh if lines else [0], fresh):
                corner = {axis: sizes.maximum(axis.extent - 1 - back, 0) for axis in lines} | {last: tap}
                _fetch_ahead(out, term, [places | corner for places in points])
        if is_unrolled(reduction):
            out.line("#pragma unroll")
    with out.loop("line", count(lines)) as line:
        taps = places_of(line, lines)
        if inside := out.condition(values.tidy_mask(substitute(tuple(edges), points[0] | taps))):
            out.line(f"if (!({inside})) continue;")
        add_line = _tap_by_tap if _is_wide(last) else _pixel_by_pixel
        add_line(out, reduction, term, totals, [places | taps for places in points], column)
    out.store(
        [
            store
            for total, places in zip(totals, points, strict=True)
            for store in out.placed_stores(group.stores, places, {reduction: total})
        ]
    )


def _pixel_by_pixel(
    out: Emitter, reduction: Value, term: Value, totals: list[Value], points: list[Places], column: Atom
) -> None:
    """A line written out. All the uses of a pixel come together, so that one register holds each in turn."""
    last = reduction.args[1][-1]
    steps = _steps(term, column, last)
    uses = itertools.product(range(len(points)), range(last.extent))
    for number, tap in sorted(uses, key=lambda use: use[0] * steps[0] + use[1] * steps[1]):
        placed = out.placed(term, points[number] | {last: tap})
        if not _adds_nothing(reduction, placed):
            out.accumulate(reduction.op, totals[number], placed)


def _tap_by_tap(
    out: Emitter, reduction: Value, term: Value, totals: list[Value], points: list[Places], column: Atom
) -> None:
    """A loop along a wide window's line. Only the taps at which the block crosses an edge test each pixel."""
    last = reduction.args[1][-1]
    sides = _side_margins(term, column, last)
    with out.loop("tap", last.extent) as tap:
        ends = {side: [substitute(side, points[end] | {last: tap}) for end in (0, -1)] for side in sides}
        for side, margins in ends.items():
            outside = out.condition(values.tidy_mask(-1 - margin for margin in margins))
            if _adds_nothing(reduction, _assuming(term, [side], False)):
                out.line(f"if ({outside or 1}) continue;")
        clear = out.condition(values.tidy_mask(itertools.chain(*ends.values())))
        for header, form in (f"if ({clear or 1})", _assuming(term, sides, True)), ("else", term):
            with out.block(header):
                for total, places in zip(totals, points, strict=True):
                    out.accumulate(reduction.op, total, out.placed(form, places | {last: tap}))


def _steps(term: Value, *axes: Atom) -> list[int]:
    """How far the read of the image moves along each axis, roughly."""
    address = next((load.index[0] for load in loads_in(term) if load.axes.issuperset(axes)), 0)
    return [sizes.estimate(stride_along(address, axis) or 0) for axis in axes]


def _fetch_ahead(out: Emitter, term: Value, points: list[Places]) -> None:
    """The hardware's own prefetcher loses track of a walk that hops between pixels and lines."""
    first_lane = dict.fromkeys(axes_of(out.lane), 0)
    for load, places in itertools.product(loads_in(term), points):
        if load.source.role != "constant" and not sizes.reads_data(load.index[0]):
            address = out.index(substitute(substitute(load.index[0], places), first_lane))
            out.line(f"__builtin_prefetch({out.writer.buffer(load.source)} + ({address}) + {_AHEAD}, 0, 2);")


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    nest = Nest(group)
    if not nest.windowed or group.columns or len(nest.reductions) != 1:
        return {}
    span, (body, taps) = nest.span(nest.rows), nest.reductions[0].args
    last = taps[-1].extent
    masks_lanes = any(not axes_of(margin).isdisjoint(span.run) for margin in margins_in(body))
    if nest.lookups_along(span) or any(sizes.reads_data(load.index[0]) for load in loads_in(body)):
        return {}
    if not span.outer or masks_lanes or not isinstance(last, int):
        return {}
    if _is_wide(taps[-1]):
        along_row, along_taps = _steps(body, span.outer[-1], taps[-1])
        if not 0 < along_row <= 2 * along_taps:  # windows that barely overlap have no load to share
            return {}
        last = 1
    # Each window's total takes a register, and so does each weight of a line.
    length, most = (
        span.outer[-1].extent,
        min(max(capabilities.vector_registers - last - 2, 4), _LARGEST_BLOCK),
    )
    if isinstance(length, int):
        blocks = sorted(range(1, most + 1), key=lambda size: (-(-length // size), size))
    else:
        blocks = [most if taps[-1].extent > 3 else 4, 4, 2]
    width = capabilities.vector_width
    width = width if fills_a_vector(span.length, width) else width_for(span.length, width)
    return ranked([Windows(width, block) for block in blocks[:3]])
