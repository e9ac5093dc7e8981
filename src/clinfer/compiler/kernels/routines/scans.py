"""Running totals."""

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.routines.launch import Named, NewWriter, independent_items, lanes_for
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Buffer, Routine

_ENOUGH_LINES = 4096  # to fill a GPU with one work-item each
_SHORT_LINE = 64
_STRETCH = 8  # of a line, for each work-item, unless that leaves each more than so many pieces to add up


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
