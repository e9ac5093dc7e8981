"""Elementwise work and reductions on a CPU. A work-item takes some thousands of elements, a vector at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from clinfer.device.capabilities import Capabilities
from clinfer.ir import sizes
from clinfer.ir.indexing import is_multiple
from clinfer.ir.sizes import Atom, Size
from clinfer.ir.values import Value
from clinfer.kernels.choice import Choice, Costs, ranked
from clinfer.kernels.emitter import Emitter, is_unrolled
from clinfer.kernels.nests import Nest, Span, widest_dividing
from clinfer.kernels.writer import Kernel, KernelWriter
from clinfer.schedule.groups import Group, count

_SHARE = 8192  # elements for one work-item: enough to hide the cost of starting it
Places = dict[Atom, Size]


@dataclass(frozen=True)
class Loops(Choice):
    variant = "cpu-loops"
    width: int
    unroll: int = 1  # neighbouring windows that are computed together, and share their loads

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        nest, out = Nest(group), Emitter(writer, self.width)
        rows = Span(nest.rows, ()) if nest.along_columns else nest.span(nest.rows)
        stepped = rows.outer[-1:] if self.unroll > 1 else ()
        rows = Span(rows.outer[: len(rows.outer) - len(stepped)], rows.run)
        piece = max(self.width, _SHARE // nest.terms // self.width * self.width)
        pieces = sizes.maximum(sizes.ceil_div(rows.length, piece), 1)
        tasks = count(rows.outer) * pieces
        task_size = min(sizes.estimate(rows.length), piece) * sizes.estimate(count(stepped)) * nest.terms
        share = max(
            1,
            min(
                _SHARE // max(task_size, 1), sizes.estimate(tasks) // (4 * writer.capabilities.compute_units)
            ),
        )
        first = f"({writer.index_type})get_group_id(0) * {share}"
        with out.loop(
            "task", tasks, first, f"min({first} + {share}, ({writer.index_type}){writer.size(tasks)})"
        ) as task:
            outer = task // pieces
            part = None if pieces == 1 else (out.index(task % pieces), piece)

            def row(points: list[Places]) -> None:
                _sweep(
                    out,
                    rows.length,
                    part,
                    lambda along: _row(out, nest, [rows.places(outer, along) | point for point in points]),
                )

            if not stepped:
                row([{}])
            else:
                axis = stepped[0]
                with out.loop("block", axis.extent // self.unroll) as block:
                    row([{axis: block * self.unroll + step} for step in range(self.unroll)])
                if not is_multiple(axis.extent, self.unroll):
                    with out.loop(
                        "rest", axis.extent, writer.size(axis.extent // self.unroll * self.unroll)
                    ) as rest:
                        row([{axis: rest}])
        name = "window" if nest.windowed else "reduce" if nest.reductions else "map"
        return writer.finish(name, out.text(), sizes.ceil_div(tasks, share), 1)


def _sweep(out: Emitter, length: Size, part: tuple[str, int] | None, visit: Callable[[Size], None]) -> None:
    """Visit a run, or one numbered piece of it: whole vectors, then the elements that are left."""

    def limits(unit: int, start: Size, stop: Size) -> tuple[str, str]:
        first, last, index = out.writer.size(start), out.writer.size(stop), out.writer.index_type
        if part is None:
            return first, last
        begin = f"({index})({part[0]}) * {part[1] // unit}"
        return f"max({begin}, ({index}){first})", f"min({begin} + {part[1] // unit}, ({index}){last})"

    if length == 1:
        return visit(0)
    vectors = length // out.width
    if vectors != 0:
        with out.loop("vector", vectors, *limits(out.width, 0, vectors)) as vector:
            visit(vector * out.width + out.lane)
    if not is_multiple(length, out.width):
        with out.loop("single", length, *limits(1, vectors * out.width, length)) as single:
            visit(single)
    return None


def _row(out: Emitter, nest: Nest, points: list[Places]) -> None:
    group = nest.group
    if not (nest.along_columns or group.columns):
        return out.store([store for places in points for store in out.placed_stores(group.stores, places)])
    (places,) = points
    known: dict[Value, Value] = {}

    def each(axes: tuple[Atom, ...], visit: Callable[[Places], None]) -> None:
        span = nest.inner_span(axes)
        span = span if nest.along_columns else Span((*span.outer, *span.run), ())
        with out.loop("outer", count(span.outer)) as outer:
            _sweep(out, span.length, None, lambda along: visit(places | span.places(outer, along)))

    for reduction in nest.reductions:
        known[reduction] = _reduce(out, reduction, known, each)
    if group.columns:
        return each(group.columns, lambda point: out.store(out.placed_stores(group.stores, point, known)))
    return out.store(out.placed_stores(group.stores, places, known))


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


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    nest, widest = Nest(group), capabilities.vector_width
    span = nest.inner_span(nest.reductions[0].args[1]) if nest.along_columns else nest.span(nest.rows)
    length = sizes.estimate(span.length)
    dividing = widest_dividing(span.length, widest)
    width = dividing if dividing >= min(8, length // 2 + 1) or length < widest else widest
    width = 1 if nest.gathers(span) else width
    shares_loads = nest.windowed and span.outer and not (nest.along_columns or group.columns)
    if not (shares_loads and all(map(is_unrolled, nest.reductions))):
        return ranked([Loops(width), Loops(dividing), Loops(1)])
    stepped = span.outer[-1].extent
    unrolls = [size for size in (4, 7, 2) if is_multiple(stepped, size) and size * nest.terms <= 128]
    return ranked([Loops(width, unroll) for unroll in (*unrolls, 4 if nest.terms <= 25 else 2, 1)])
