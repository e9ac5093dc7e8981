"""Elementwise work and reductions on a CPU. A work-item takes thousands of elements, in vectors."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import is_multiple, stride_along
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom, axes_of
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels.choice import Choice, Costs, power_of_two_at_most, ranked
from clinfer.compiler.kernels.cpu.sweeps import (
    SHARE,
    Places,
    margins_in,
    sweep,
    tasks_in_shares,
    unless_rough,
    width_for,
)
from clinfer.compiler.kernels.emitter import Emitter, is_unrolled
from clinfer.compiler.kernels.lookups import lookups_in, vector_lookups
from clinfer.compiler.kernels.nests import MOST_LOOKUPS, Nest, Span, widest_dividing
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group, Store, count
from clinfer.compiler.schedule.splitting import split_axis
from clinfer.device.capabilities import Capabilities

_SHORT_RUN = 256  # elements; finding where such a run starts costs about as much as the run
_STRIP = 16  # a cache line of floats
_TURNS = (2, 3, 4)  # runs that a shuffle interleaves
_FEWEST_LANES = 8
_MOST_GATHERS = 16
_MANY_TERMS = 8  # from here on, a rough build loops over them
_BATCH = 128  # terms of a long sum that are added up apart, so that rounding errors don't pile up


@dataclass(frozen=True)
class Loops(Choice):
    variant = "cpu-loops"
    width: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        nest, out = Nest(_rearranging(group)), Emitter(writer, self.width)
        rows = Span(nest.rows, ()) if nest.along_columns else nest.span(nest.rows)
        # A task is a piece of a long run, a row of a reduction, or a line of short runs.
        short = isinstance(rows.length, int) and rows.length * nest.terms <= _SHORT_RUN
        many = sizes.estimate(count(rows.outer[:-1])) >= 4 * writer.capabilities.compute_units
        line = rows.outer[-1:] if short and many and len(rows.outer) > 1 + _has_open_batch(rows) else ()
        rows = Span(rows.outer[: len(rows.outer) - len(line)], rows.run)
        terms = count(nest.reductions[0].args[1]) if nest.reductions else 1
        piece = max(self.width, SHARE // nest.terms // self.width * self.width)
        pieces = sizes.maximum(sizes.ceil_div(rows.length, piece), 1)
        task_size = sizes.minimum(rows.length, piece) * count(line) * terms
        with tasks_in_shares(out, count(rows.outer) * pieces, task_size) as (task, items):
            part = None if pieces == 1 else (out.index(task % pieces), piece)

            def run(fixed: Places) -> None:
                outer = task // pieces
                sweep(
                    out, rows.length, part, lambda along: _row(out, nest, rows.places(outer, along) | fixed)
                )

            if line:
                with out.loop("place", line[0].extent) as place:
                    run({line[0]: place})
            else:
                run({})
        name = "window" if nest.windowed else "reduce" if nest.reductions else "map"
        return writer.finish(name, out.text(), items, 1)


def _rearranging(group: Group) -> Group:
    """A shuffle or a transpose reads several runs in whole vectors, and mixes them in registers."""
    if (strips := _in_strips(group)) is not group:
        return _in_turns(strips) or strips
    if not group.axes or not (nest := Nest(group)).gathers(Span((), group.axes[-1:])) or nest.reductions:
        return group
    last, split = group.axes[-1], group
    atoms = (atom for load in nest.loads for atom in getattr(load.index[0], "atoms", ()))
    turns = next((atom.extent for atom in atoms if atom.kind == "mod" and atom.args[0] == last.expr), None)
    if turns in _TURNS and is_multiple(last.extent, turns):
        split = split_axis(group, last, turns)
    *outer, turn = split.axes
    is_dense = (
        outer and turn.extent in _TURNS and stride_along(split.stores[0].address, outer[-1]) == turn.extent
    )
    return (is_dense and _in_turns(split)) or group


def _in_turns(group: Group) -> Group | None:
    """With a store for each step of its last axis, if the axis before can then go in vectors."""
    (*outer, turn), (store, *others) = group.axes, group.stores
    if others or sizes.estimate(outer[-1].extent) < _FEWEST_LANES:
        return None
    parts = (substitute((store.address, store.value), {turn: at}) for at in range(turn.extent))
    found = replace(group, axes=tuple(outer), stores=tuple(Store(store.buffer, *part) for part in parts))
    return found if _is_steady(Nest(found), outer[-1]) else None


def _is_steady(nest: Nest, axis: Atom) -> bool:
    """Whether reads along the axis are contiguous, though they may cross the edge of a padding or a part."""
    strides = {stride_along(load.index[0], axis) for load in nest.loads}
    return (
        1 in strides
        and strides <= {0, 1}
        and all(stride_along(item, axis) in (-1, 0, 1) for item in margins_in(*nest.loads))
    )


def _in_strips(group: Group) -> Group:
    """A transpose goes down strips of its result, so that it uses each cache line whole before it leaves."""
    nest = Nest(group)
    if len(group.axes) < 2 or nest.reductions or not nest.gathers(nest.span(group.axes)):
        return group
    *outer, last = group.axes
    address = next(load.index[0] for load in nest.loads if last in load.axes)
    down = next((axis for axis in outer if stride_along(address, axis) == 1), None)
    if down is None or not is_multiple(last.extent, _STRIP):
        return group
    split = split_axis(group, last, _STRIP)
    *_, strip, across = split.axes
    return replace(split, axes=(*(axis for axis in outer if axis is not down), strip, down, across))


def _has_open_batch(rows: Span) -> bool:
    """A first axis whose size is open is often 1 long, and then gives the cores nothing to share."""
    return bool(rows.outer) and not isinstance(rows.outer[0].extent, int)


def _row(out: Emitter, nest: Nest, places: Places) -> None:
    group = nest.group
    if not (nest.along_columns or group.columns or any(map(_is_long_sum, nest.reductions))):

        def store() -> None:
            out.store(out.placed_stores(group.stores, places))

        is_long = any(map(is_unrolled, nest.reductions)) and nest.terms >= _MANY_TERMS
        with unless_rough(out, store) if is_long else nullcontext():
            return store()
    known: dict[Value, Value] = {}

    def each(axes: tuple[Atom, ...], visit: Callable[[Places], None]) -> None:
        span = nest.inner_span(axes)
        span = span if nest.along_columns else Span((*span.outer, *span.run), ())
        with out.loop("outer", count(span.outer)) as outer:
            sweep(out, span.length, None, lambda along: visit(places | span.places(outer, along)))

    for reduction in nest.reductions:
        if _is_long_sum(reduction) and not nest.along_columns:
            known[reduction] = _sum_in_batches(
                out, reduction, nest.inner_span(reduction.args[1]), places, known
            )
        else:
            known[reduction] = _reduce(out, reduction, known, each)
    if group.columns:
        return each(group.columns, lambda point: out.store(out.placed_stores(group.stores, point, known)))
    return out.store(out.placed_stores(group.stores, places, known))


def _is_long_sum(reduction: Value) -> bool:
    terms = count(reduction.args[1])
    return reduction.op == "sum" and (not isinstance(terms, int) or terms > 2 * _BATCH)


def _sum_in_batches(
    out: Emitter, reduction: Value, span: Span, places: Places, known: dict[Value, Value]
) -> Value:
    vector = any(axes_of(place) & axes_of(out.lane) for place in places.values())
    total = out.accumulator(reduction, vector=vector)
    with (
        out.loop("outer", count(span.outer)) as outer,
        out.loop("batch", sizes.ceil_div(span.length, _BATCH)) as batch,
    ):
        part = out.accumulator(reduction, vector=vector)
        start, stop = map(out.index, (batch * _BATCH, sizes.minimum((batch + 1) * _BATCH, span.length)))
        with out.loop("term", span.length, start, stop) as along:
            out.accumulate(
                "sum", part, out.placed(reduction.args[0], places | span.places(outer, along), known)
            )
        out.accumulate("sum", total, part)
    return total


def _reduce(
    out: Emitter,
    reduction: Value,
    known: dict[Value, Value],
    each: Callable[[tuple[Atom, ...], Callable[[Places], None]], None],
) -> Value:
    body, axes = reduction.args
    wide, single = (out.accumulator(reduction, vector=vector and out.width > 1) for vector in (True, False))
    across_rows = False

    def add(point: Places) -> None:
        nonlocal across_rows
        lanes = sizes.axes_of(out.lane)
        in_vectors = {axis for axis, place in point.items() if sizes.axes_of(place) & lanes}
        across_rows = bool(in_vectors) and in_vectors.isdisjoint(axes)
        out.accumulate(reduction.op, wide if in_vectors else single, out.placed(body, point, known))

    each(axes, add)
    if across_rows:
        return wide
    out.accumulate(reduction.op, single, out.across_lanes(reduction.op, wide))
    return single


def _width_between_seams(nest: Nest, span: Span, widest: int) -> int:
    """The widest vector whose lanes all lie in the same part of a concatenation or a padding."""
    if not span.run:
        return 1
    axis = span.run[-1]
    margins = [item for item in margins_in(*nest.loads) if axis in axes_of(item)]
    steps = [stride_along(item, axis) for item in margins]
    strides = {stride_along(load.index[0], axis) for load in nest.loads}
    if not margins or not strides <= {0, 1} or not set(steps) <= {1, -1}:
        return 1
    seams = [
        item - axis.expr if step == 1 else item + axis.expr + 1
        for item, step in zip(margins, steps, strict=True)
    ]
    return min(widest_dividing(size, widest) for size in (span.length, *seams))


def _finds_in_vectors(nest: Nest, span: Span) -> bool:
    """Whether it works out in vectors where to read, and has few enough such reads to write out."""
    lanes = {*span.run}
    gathers = [load for load in nest.loads if lookups_in(load, lanes)]
    return len(gathers) * nest.terms <= _MOST_GATHERS and all(vector_lookups(load, lanes) for load in gathers)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    nest, widest = Nest(_rearranging(group)), capabilities.vector_width
    span = nest.inner_span(nest.reductions[0].args[1]) if nest.along_columns else nest.span(nest.rows)
    if nest.lookups_along(span) > min(MOST_LOOKUPS, len(nest.values) // 2):  # then little is left for vectors
        width = power_of_two_at_most(min(max(sizes.estimate(span.length), 1), widest))
        return ranked([Loops(width if _finds_in_vectors(nest, span) else 1)])
    width = _width_between_seams(nest, span, widest)
    if span.run and _is_steady(nest, span.run[-1]):  # only the vectors on a seam go lane by lane
        is_faster = width < 4 or (width < _FEWEST_LANES and sizes.estimate(span.length) >= 4 * widest)
    else:
        is_faster = width < 4 and not nest.gathers(span)
    width = width_for(span.length, widest) if is_faster else width
    return ranked([Loops(width), Loops(widest_dividing(span.length, widest)), Loops(1)])
