"""Running totals, and writes at computed places."""

import functools

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.rewriting import at_open_sizes_of_one
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.routines import merge_sort
from clinfer.compiler.kernels.routines.launch import (
    Named,
    NewWriter,
    independent_items,
    lanes_for,
    name_buffers,
)
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Buffer, Routine

_ENOUGH_LINES = 4096  # to fill a GPU with one work-item each
_SHORT_LINE = 64
_STRETCH = 8  # of a line, for each work-item, unless that leaves each more than so many pieces to add up
_CPU_COLUMNS = 256


def write_scan(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (source,) = new_writer(), routine.call.inputs
    outer, length, inner = source.shape
    width, on_cpu = 1, writer.capabilities.family == "cpu"
    if on_cpu and source.dtype.kind == "f":  # neighbouring lines go together
        width = widest_dividing(inner, writer.capabilities.vector_width)
    lines = outer * inner // width
    is_short = sizes.bounds(length)[1] <= _SHORT_LINE
    # Work-items with a line each read far apart, unless the lines lie side by side.
    are_enough = sizes.estimate(lines) >= _ENOUGH_LINES and (inner != 1 or sizes.estimate(length) < 256)
    lanes = 1 if is_short or are_enough else lanes_for(writer, sizes.ceil_div(length, 4))
    pieces = sizes.clamp(sizes.ceil_div(length, lanes * _STRETCH), 1, lanes * _STRETCH) if lanes > 1 else 1
    totals = Buffer("scratch", routine.results[0].dtype, lines * pieces) if pieces != 1 else None
    adds = routine.call.options["op"] == "add"

    def body(writer: KernelWriter, *, totals_only: bool) -> str:
        return writer.render(
            "routines/scan.cl",
            source=Named(writer, routine.inputs[0]),
            result=not totals_only and Named.written(writer, routine.results[0]),
            piece_totals=totals and (Named.written if totals_only else Named)(writer, totals),
            type=writer.stored_type(source.dtype),
            item_bytes=source.dtype.itemsize,
            op="add" if adds else "mul",
            neutral=int(not adds),
            lines=lines,
            length=length,
            inner=inner,
            lanes=lanes,
            pieces=pieces,
            width=width,
        )

    grid = (lines * pieces, lanes) if lanes > 1 or on_cpu else independent_items(writer, lines)
    scan = writer.finish("scan", body(writer, totals_only=False), *grid)
    if not totals:
        return [scan]
    writer, groups = new_writer(), lines * pieces * sizes.minimum(pieces - 1, 1)
    return [writer.finish("piece_totals", body(writer, totals_only=True), groups, lanes), scan]


def write_scatter(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (data, _, updates) = new_writer(), routine.call.inputs
    (outer, length, inner), count = data.shape, updates.shape[1]
    on_cpu = writer.capabilities.family == "cpu"
    run = _CPU_COLUMNS if on_cpu else 1
    runs = sizes.ceil_div(inner, run)
    wanted = writer.capabilities.compute_units * (1 if on_cpu else 512)
    has_lines_enough = 4 * sizes.estimate(at_open_sizes_of_one(outer * inner)) >= wanted
    if not (on_cpu or has_lines_enough or sizes.bounds(count)[1] <= _SHORT_LINE):
        return _write_sorted_scatter(new_writer, routine)
    rows = sizes.maximum(sizes.ceil_div(length * outer * runs, wanted), 1)
    bands = sizes.ceil_div(length, rows)
    items = outer * bands * runs
    body = writer.render(
        "routines/scatter.cl",
        **_scatter_names(writer, routine),
        places=Named(writer, routine.inputs[1]),
        items=items,
        run=run,
        runs=runs,
        rows=rows,
        bands=bands,
    )
    return [writer.finish("scatter", body, *((items, 1) if on_cpu else independent_items(writer, items)))]


def _write_sorted_scatter(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    """Otherwise every work-item of a line would go through all its updates."""
    data, places, _ = routine.call.inputs
    keys = merge_sort.Keys(routine.inputs[1], places.shape[0], places.shape[1], places.shape[2])
    lines, length = keys.outer * keys.inner, data.shape[1]
    order, starts = Buffer("scratch", INT32, places.size), Buffer("scratch", INT32, lines * (length + 1))
    finder, writer = new_writer(), new_writer()
    finding = finder.render(
        "routines/scatter_starts.cl",
        place=functools.partial(keys.at, finder),
        order=Named(finder, order),
        starts=Named.written(finder, starts),
        lines=lines,
        length=length,
        count=keys.length,
    )
    names = _scatter_names(writer, routine) | {"order": Named(writer, order), "starts": Named(writer, starts)}
    body = writer.render("routines/scatter_sorted.cl", **names)
    return [
        *merge_sort.write(new_writer, keys, keys.length, order),
        finder.finish("starts", finding, *independent_items(finder, starts.size)),
        writer.finish("scatter", body, *independent_items(writer, data.size)),
    ]


def _scatter_names(writer: KernelWriter, routine: Routine) -> dict[str, object]:
    data, places, updates = routine.call.inputs
    return {
        "result": Named.written(writer, routine.results[0]),
        "data": Named(writer, routine.inputs[0]),
        "updates": Named(writer, routine.inputs[2]),
        "type": writer.stored_type(data.dtype),
        "op": routine.call.options["op"],
        **dict(zip(("outer", "length", "inner"), data.shape, strict=True)),
        "count": updates.shape[1],
        "whole_rows": places.shape[2] == 1,
    }


def write_place(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, count, length = new_writer(), routine.call.inputs[0].size, routine.call.results[0].size
    names = name_buffers(writer, routine, ["places", "updates"], ["result"])
    body = writer.render("routines/place.cl", **names, count=count, length=length)
    return [writer.finish("place", body, *independent_items(writer, count))]


def write_claims(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (places,), (winners,) = new_writer(), routine.call.inputs, routine.call.results
    outer, count, inner = places.shape
    body = writer.render(
        "routines/claim.cl",
        **name_buffers(writer, routine, ["places"], ["winners"]),
        outer=outer,
        count=count,
        inner=inner,
        length=winners.shape[1],
    )
    claims = writer.finish("claim", body, *independent_items(writer, places.size))
    return [_write_no_claims(new_writer(), routine), claims]


def _write_no_claims(writer: KernelWriter, routine: Routine) -> Kernel:
    winners, count = writer.buffer(routine.results[0], written=True), routine.call.results[0].size
    body = f"if (get_global_id(0) < {writer.size(count)}) {winners}[get_global_id(0)] = -1;"
    return writer.finish("no_claims", body, *independent_items(writer, count))
