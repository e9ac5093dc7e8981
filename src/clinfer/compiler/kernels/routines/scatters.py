"""Writes at computed places."""

import functools

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.routines import merge_sort
from clinfer.compiler.kernels.routines.launch import Named, NewWriter, independent_items, name_buffers
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Routine

_CPU_COLUMNS = 256


def write_scatter(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (data, places, updates) = new_writer(), routine.call.inputs
    outer, length, inner = data.shape
    on_cpu = writer.capabilities.family == "cpu"
    run = _CPU_COLUMNS if on_cpu else 1
    runs = sizes.ceil_div(inner, run)
    wanted = writer.capabilities.compute_units * (1 if on_cpu else 512)
    rows = sizes.maximum(sizes.ceil_div(length * outer * runs, wanted), 1)
    bands = sizes.ceil_div(length, rows)
    items = outer * bands * runs
    body = writer.render(
        "routines/scatter.cl",
        **name_buffers(writer, routine, ["data", "places", "updates"], ["result"]),
        outer=outer,
        length=length,
        inner=inner,
        count=updates.shape[1],
        type=writer.stored_type(data.dtype),
        op=routine.call.options["op"],
        whole_rows=places.shape[2] == 1,
        items=items,
        run=run,
        runs=runs,
        rows=rows,
        bands=bands,
    )
    return [writer.finish("scatter", body, *((items, 1) if on_cpu else independent_items(writer, items)))]


def write_arrangement(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    """Each line's updates in the order of their places, and where each row's start among them."""
    writer, (outer, count, inner) = new_writer(), routine.call.inputs[0].shape
    keys, (order, starts) = merge_sort.Keys(routine.inputs[0], outer, count, inner), routine.results
    body = writer.render(
        "routines/scatter_starts.cl",
        place=functools.partial(keys.at, writer),
        order=Named(writer, order),
        starts=Named.written(writer, starts),
        lines=outer * inner,
        length=routine.call.results[1].shape[2] - 1,
        count=count,
    )
    finding = writer.finish("starts", body, *independent_items(writer, starts.size))
    return [*merge_sort.write(new_writer, keys, count, order), finding]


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
