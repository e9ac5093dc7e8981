"""Writes at computed places."""

import functools

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.rewriting import at_open_sizes_of_one
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.routines import merge_sort
from clinfer.compiler.kernels.routines.launch import (
    Named,
    NewWriter,
    independent_items,
    name_buffers,
)
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Buffer, Routine

_FEW_UPDATES = 64
_CPU_COLUMNS = 256


def write_scatter(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (data, _, updates) = new_writer(), routine.call.inputs
    (outer, length, inner), count = data.shape, updates.shape[1]
    on_cpu = writer.capabilities.family == "cpu"
    run = _CPU_COLUMNS if on_cpu else 1
    runs = sizes.ceil_div(inner, run)
    wanted = writer.capabilities.compute_units * (1 if on_cpu else 512)
    has_lines_enough = 4 * sizes.estimate(at_open_sizes_of_one(outer * inner)) >= wanted
    if not (on_cpu or has_lines_enough or sizes.bounds(count)[1] <= _FEW_UPDATES):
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
    length, writer = data.shape[1], new_writer()
    order = Buffer("scratch", INT32, places.size)
    starts = Buffer("scratch", INT32, keys.outer * keys.inner * (length + 1))
    names = _scatter_names(writer, routine) | {"order": Named(writer, order), "starts": Named(writer, starts)}
    body = writer.render("routines/scatter_sorted.cl", **names)
    return [
        *merge_sort.write(new_writer, keys, keys.length, order),
        _write_starts(new_writer(), keys, length, order, starts),
        writer.finish("scatter", body, *independent_items(writer, data.size)),
    ]


def _write_starts(
    writer: KernelWriter, keys: merge_sort.Keys, length: Size, order: Buffer, starts: Buffer
) -> Kernel:
    body = writer.render(
        "routines/scatter_starts.cl",
        place=functools.partial(keys.at, writer),
        order=Named(writer, order),
        starts=Named.written(writer, starts),
        lines=keys.outer * keys.inner,
        length=length,
        count=keys.length,
    )
    return writer.finish("starts", body, *independent_items(writer, starts.size))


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
