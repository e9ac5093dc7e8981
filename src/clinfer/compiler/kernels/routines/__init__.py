"""Kernels for the primitives that are neither loops nor products. Their tensors are whole and row-major."""

from collections.abc import Callable

from clinfer.compiler.kernels.routines import ordering, recurrence, scans, scatters, user
from clinfer.compiler.kernels.routines.launch import NewWriter
from clinfer.compiler.kernels.writer import Kernel
from clinfer.compiler.schedule.groups import Routine

_WRITERS: dict[str, Callable[[NewWriter, Routine], list[Kernel]]] = {
    "scan": scans.write_scan,
    "scatter": scatters.write_scatter,
    "arrange": scatters.write_arrangement,
    "place": scatters.write_place,
    "claim": scatters.write_claims,
    "sort": ordering.write_sort,
    "suppress": ordering.write_suppress,
    "draw": ordering.write_draw,
    "recurrence": recurrence.write,
    "user": user.write,
}


def write_routine(routine: Routine, new_writer: NewWriter) -> list[Kernel]:
    """The launches that make up the routine, in order."""
    return _WRITERS[routine.call.kind](new_writer, routine)
