"""Pooling and depthwise convolutions on a CPU, with channels in the vector lanes.

A work-item walks along rows of the image. Clear of the side padding it takes a block of neighbouring
windows, which share their loads and test no column. At the edges it takes one window at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from clinfer.device.capabilities import Capabilities
from clinfer.ir import sizes, values
from clinfer.ir.dtypes import BOOL
from clinfer.ir.indexing import stride_along
from clinfer.ir.rewriting import Rewriter, substitute
from clinfer.ir.sizes import Atom, Size, axes_of
from clinfer.ir.values import Value
from clinfer.kernels.choice import Choice, Costs, ranked
from clinfer.kernels.cpu.sweeps import Places, margins_in, sweep, tasks_in_shares, width_for
from clinfer.kernels.emitter import Emitter
from clinfer.kernels.nests import Nest, Span
from clinfer.kernels.writer import Kernel, KernelWriter
from clinfer.schedule.groups import Group, count
from clinfer.schedule.operands import places_of

_WIDEST_WINDOW = 15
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
        sides = _side_margins(body, column, taps[-1])
        walk = column.extent if len(taps) > 1 else sizes.minimum(column.extent, _SHORTEST_WALK * self.block)
        walks = 1 if walk == column.extent else sizes.ceil_div(column.extent, _SHORTEST_WALK * self.block)
        rows = Span(tuple(lines), span.run)

        with tasks_in_shares(out, count(lines) * walks, walk * span.length * count(taps) // 4) as (
            task,
            items,
        ):
            start = task % walks * walk
            end = sizes.minimum(start + walk, column.extent)
            with out.block(f"for ({writer.index_type} x = {out.index(start)}; x < {out.index(end)};)"):
                first = out.variable("x", column.extent)

                def windows(number: int, term: Value) -> None:
                    def visit(along: Size) -> None:
                        places = rows.places(task // walks, along)
                        points = [places | {column: first + step} for step in range(number)]
                        _slide(out, group, reduction, term, points)

                    sweep(out, span.length, None, visit)
                    out.line(f"x += {number};")

                corners = [
                    substitute(margin, {column: first + step, taps[-1]: tap})
                    for margin in sides
                    for step, tap in [_tightest(margin, column, self.block, taps[-1])]
                ]
                clear = out.condition(values.tidy_mask([*corners, end - self.block - first]))
                with out.block(f"if ({clear or 1})"):
                    windows(self.block, _without(body, sides))
                with out.block("else"):
                    windows(1, body)
        return writer.finish("window", out.text(), items, 1)


def _side_margins(body: Value, column: Atom, tap: Atom) -> list[Size]:
    """Those that the padding on the left and on the right gives."""
    return [
        margin
        for margin in margins_in(body)
        if axes_of(margin) <= {column, tap}
        and not getattr(margin, "reads_data", False)
        and all(isinstance(stride_along(margin, axis), int) for axis in (column, tap))
    ]


def _tightest(margin: Size, column: Atom, block: int, tap: Atom) -> tuple[int, Size]:
    """The window of a block, and its tap, at which a margin is least."""
    falls = [sizes.bounds(stride_along(margin, axis) or 0)[0] < 0 for axis in (column, tap)]
    return (block - 1) * falls[0], (tap.extent - 1) * falls[1]


def _without(body: Value, margins: Sequence[Size]) -> Value:
    def drop(value: Value) -> Value:
        if value.op == "load":
            mask = [margin for margin in value.mask if margin not in margins]
            return values.load(value.source, value.index, mask, value.dtype)
        return values.const(True, BOOL) if value.op == "holds" and value.args[0] in margins else value

    return Rewriter(replace=drop)(body)


def _slide(out: Emitter, group: Group, reduction: Value, term: Value, points: list[Places]) -> None:
    *lines, last = reduction.args[1]
    in_vectors = any(axes_of(place) & axes_of(out.lane) for place in points[0].values())
    totals = [out.accumulator(reduction, vector=in_vectors) for _ in points]
    with out.loop("line", count(lines)) as line:
        for tap in range(last.extent):
            taps = places_of(line, lines) | {last: tap}
            for total, places in zip(totals, points, strict=True):
                out.accumulate(reduction.op, total, out.placed(term, places | taps))
    out.store(
        [
            store
            for total, places in zip(totals, points, strict=True)
            for store in out.placed_stores(group.stores, places, {reduction: total})
        ]
    )


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    nest = Nest(group)
    if not nest.windowed or group.columns or len(nest.reductions) != 1:
        return {}
    span, (body, taps) = nest.span(nest.rows), nest.reductions[0].args
    last = taps[-1].extent
    masks_lanes = any(not axes_of(margin).isdisjoint(span.run) for margin in margins_in(body))
    if not span.outer or masks_lanes or not isinstance(last, int) or last > _WIDEST_WINDOW:
        return {}
    # Each window takes a register for its total, and about one more for the pixels that wait their turn.
    length, most = span.outer[-1].extent, capabilities.vector_registers // 4
    if isinstance(length, int):
        clear = max(length - last + 1, 1)
        blocks = sorted(range(1, most + 1), key=lambda size: clear // size * (size + 2) + clear % size * 3)
    else:
        blocks = [most if last > 3 else 4, 4, 2]
    width = width_for(span.length, capabilities.vector_width)
    return ranked([Windows(width, block) for block in blocks[:3]])
