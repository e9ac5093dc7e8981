"""A recurrence on a CPU. Cores share out the directions, then a wide layer's units, then the sequences."""

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.routines.cells import Cell
from clinfer.compiler.kernels.writer import Kernel, KernelWriter

_BYTES_A_SLICE = 3 << 18  # of weights; a core reads fewer in little more than the time of a launch
_CHAINS = 8  # independent sums that keep a core's multipliers busy


def write(writer: KernelWriter, cell: Cell) -> Kernel:
    device, hidden, vector = writer.capabilities, int(cell.hidden), cell.options["panel"]
    cores = max(device.compute_units // cell.ways, 1)
    slices = max(min(cores, 4 * cell.gates * hidden**2 // _BYTES_A_SLICE), 1)
    share = sizes.maximum(sizes.ceil_div(cell.batch, cores // slices), 1)
    parts, most = sizes.ceil_div(cell.batch, share), min((device.vector_registers - 4) // cell.gates - 1, 8)
    counts = (
        [sizes.ceil_div(share, sizes.ceil_div(share, most))]
        if isinstance(share, int)
        else sorted({1, 2, most})
    )
    body = writer.render(
        "routines/panel_recurrence.cl",
        **cell.names(writer),
        vector=vector,
        slices=slices,
        share=share,
        parts=parts,
        counts=counts,
        chains_for=lambda sums: widest_dividing(hidden, max(_CHAINS // sums, 1)),
    )
    groups = slices * cell.ways * parts
    return writer.finish(
        cell.name,
        body,
        groups * cell.passes if slices > 1 else groups,
        1,
        preamble=cell.activations(writer, vector),
        turn=groups if slices > 1 else None,
    )
