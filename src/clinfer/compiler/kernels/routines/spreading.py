"""Running totals, and writes at computed places."""

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.routines.launch import independent_items, lanes_for, name_buffers
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Routine

_ENOUGH_LINES = 4096  # to fill a GPU with one work-item each
_SHORT_LINE = 64
_CPU_COLUMNS = 256


def write_scan(writer: KernelWriter, routine: Routine) -> Kernel:
    (source,) = routine.call.inputs
    outer, length, inner = source.shape
    width = 1
    if writer.capabilities.family == "cpu" and source.dtype.kind == "f":  # neighbouring lines go together
        width = widest_dividing(inner, writer.capabilities.vector_width)
    lines = outer * inner // width
    shared = sizes.bounds(length)[1] > _SHORT_LINE and sizes.estimate(lines) < _ENOUGH_LINES
    lanes = lanes_for(writer, length) if shared else 1
    adds = routine.call.options["op"] == "add"
    body = writer.render(
        "routines/scan.cl",
        **name_buffers(writer, routine, ["source"], ["result"]),
        type=writer.stored_type(source.dtype),
        op="add" if adds else "mul",
        neutral=int(not adds),
        lines=lines,
        length=length,
        inner=inner,
        lanes=lanes,
        width=width,
    )
    grid = (lines, lanes) if shared or width > 1 else independent_items(writer, lines)
    return writer.finish("scan", body, *grid)


def write_scatter(writer: KernelWriter, routine: Routine) -> Kernel:
    data, places, updates = routine.call.inputs
    outer, length, inner = data.shape
    on_cpu = writer.capabilities.family == "cpu"
    run = _CPU_COLUMNS if on_cpu else 1
    runs = sizes.ceil_div(inner, run)
    wanted = writer.capabilities.compute_units * (1 if on_cpu else 512)
    rows = sizes.maximum(sizes.ceil_div(length * outer * runs, wanted), 1)
    bands = sizes.ceil_div(length, rows)
    body = writer.render(
        "routines/scatter.cl",
        **name_buffers(writer, routine, ["data", "places", "updates"], ["result"]),
        type=writer.stored_type(data.dtype),
        op=routine.call.options["op"],
        items=outer * bands * runs,
        length=length,
        inner=inner,
        count=updates.shape[1],
        whole_rows=places.shape[2] == 1,
        run=run,
        runs=runs,
        rows=rows,
        bands=bands,
    )
    items = outer * bands * runs
    return writer.finish("scatter", body, *((items, 1) if on_cpu else independent_items(writer, items)))


def write_place(writer: KernelWriter, routine: Routine) -> Kernel:
    count, length = routine.call.inputs[0].size, routine.call.results[0].size
    names = name_buffers(writer, routine, ["places", "updates"], ["result"])
    body = writer.render("routines/place.cl", **names, count=count, length=length)
    return writer.finish("place", body, *independent_items(writer, count))


def write_no_claims(writer: KernelWriter, routine: Routine) -> Kernel:
    winners, count = writer.buffer(routine.results[0], written=True), routine.call.results[0].size
    body = f"if (get_global_id(0) < {writer.size(count)}) {winners}[get_global_id(0)] = -1;"
    return writer.finish("no_claims", body, *independent_items(writer, count))


def write_claims(writer: KernelWriter, routine: Routine) -> Kernel:
    (places,), (winners,) = routine.call.inputs, routine.call.results
    outer, count, inner = places.shape
    body = writer.render(
        "routines/claim.cl",
        **name_buffers(writer, routine, ["places"], ["winners"]),
        outer=outer,
        count=count,
        inner=inner,
        length=winners.shape[1],
    )
    return writer.finish("claim", body, *independent_items(writer, places.size))
