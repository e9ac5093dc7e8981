"""The step-by-step part of LSTM, GRU and RNN."""

from clinfer.compiler.kernels.routines import panel_recurrence, spread_recurrence
from clinfer.compiler.kernels.routines.cells import Cell
from clinfer.compiler.kernels.routines.launch import NewWriter, lanes_for
from clinfer.compiler.kernels.writer import Kernel
from clinfer.compiler.schedule.groups import Routine


def write(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, cell = new_writer(), Cell(routine)
    if "panel" in cell.options:
        return [panel_recurrence.write(writer, cell)]
    if spread := spread_recurrence.spread_for(cell, writer.capabilities):
        return spread_recurrence.write(new_writer, cell, spread)
    lanes, c_type = lanes_for(writer, cell.gates * cell.hidden), writer.stored_type(cell.dtype)
    body = writer.render("routines/recurrence.cl", **cell.names(writer), type=c_type, lanes=lanes)
    return [
        writer.finish(cell.name, body, cell.ways * cell.batch, lanes, preamble=cell.activations(writer, 1))
    ]
