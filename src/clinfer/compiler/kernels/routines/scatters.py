"""Writes at computed places."""

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.routines.launch import (
    Named,
    NewWriter,
    independent_items,
    lanes_for,
    name_buffers,
)
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Buffer, Routine

_CPU_COLUMNS = 256
_COUNTED_A_UNIT = 8  # updates of one place; counting takes the square of their number, but on all units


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
    """The numbers of each place's updates in their order, where each place's start, and how many it has."""
    (outer, count, inner), (order, firsts, counts) = routine.call.inputs[0].shape, routine.results
    length, total = routine.call.results[1].shape[1], outer * count * inner
    tickets, dealt = (Buffer("scratch", INT32, total) for _ in range(2))
    buffers = {"places": routine.inputs[0], "counts": counts, "firsts": firsts, "order": order}
    buffers |= {"tickets": tickets, "dealt": dealt}

    def step(name: str, items: Size, *written: Buffer) -> Kernel:
        writer = new_writer()
        lanes = lanes_for(writer, items)
        body = writer.render(
            "routines/counting_sort.cl",
            **{
                key: (Named.written if item in written else Named)(writer, item)
                for key, item in buffers.items()
            },
            step=name,
            count=count,
            inner=inner,
            length=length,
            total=total,
            bins=firsts.size,
            lanes=lanes,
            largest_counted=max(_COUNTED_A_UNIT * writer.capabilities.compute_units, lanes),
        )
        return writer.finish(name, body, sizes.ceil_div(items, lanes), lanes)

    return [
        _write_fill(new_writer(), "no_tickets", counts, 0),
        step("tally", total, counts, tickets),
        step("allot", firsts.size, counts, firsts),
        step("deal", total, dealt),
        step("rank", total, order),
    ]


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
    return [_write_fill(new_writer(), "no_claims", routine.results[0], -1), claims]


def _write_fill(writer: KernelWriter, name: str, buffer: Buffer, number: int) -> Kernel:
    filled = writer.buffer(buffer, written=True)
    body = f"if (get_global_id(0) < {writer.size(buffer.size)}) {filled}[get_global_id(0)] = {number};"
    return writer.finish(name, body, *independent_items(writer, buffer.size))
