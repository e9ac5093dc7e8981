"""The step-by-step part of LSTM, GRU and RNN."""

from collections.abc import Callable

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.routines import spread_recurrence
from clinfer.compiler.kernels.routines.cells import Cell
from clinfer.compiler.kernels.routines.launch import lanes_for
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Routine


def write(new_writer: Callable[[], KernelWriter], routine: Routine) -> list[Kernel]:
    writer, cell = new_writer(), Cell(routine)
    if spread := spread_recurrence.spread_for(cell, writer.capabilities):
        return spread_recurrence.write(new_writer, cell, spread)
    return [_in_one_group(writer, cell)]


def _in_one_group(writer: KernelWriter, cell: Cell) -> Kernel:
    device, width = writer.capabilities, cell.gates * cell.hidden
    lanes = lanes_for(writer, width)
    vector = widest_dividing(cell.hidden, device.vector_width) if lanes == 1 else 1
    # On a CPU, sequences that would take turns on a core share each read of the weights instead.
    most = device.vector_registers // 8 if device.family == "cpu" else 1
    share = sizes.clamp(sizes.ceil_div(cell.ways * cell.batch, device.compute_units), 1, max(most, 1))
    share = sizes.clamp(cell.batch, 1, share)
    parts, together = sizes.ceil_div(cell.batch, share), int(sizes.bounds(share)[1])
    counts = [share] if isinstance(share, int) else sorted({1, together})
    body = writer.render(
        "routines/recurrence.cl",
        **cell.names(writer),
        type=writer.stored_type(cell.dtype),
        V=writer.computed_type(cell.dtype, vector),
        width=width,
        lanes=lanes,
        vector=vector,
        share=share,
        parts=parts,
        together=together,
        lines={count: widest_dividing(cell.hidden, 8 if count == 1 else 4) for count in counts},
    )
    return writer.finish(cell.name, body, cell.ways * parts, lanes, preamble=cell.activations(writer, vector))
