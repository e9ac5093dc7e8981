"""Kernels for the primitives that are neither loops nor products. Their tensors are whole and row-major."""

from collections.abc import Callable

from clinfer.compiler.kernels.routines import ordering, recurrence, spreading, user
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Routine

_WRITERS: dict[str, Callable[[KernelWriter, Routine], Kernel]] = {
    "scan": spreading.write_scan,
    "scatter": spreading.write_scatter,
    "place": spreading.write_place,
    "sort": ordering.write_sort,
    "suppress": ordering.write_suppress,
    "draw": ordering.write_draw,
    "user": user.write,
}


def write_routine(routine: Routine, new_writer: Callable[[], KernelWriter]) -> list[Kernel]:
    """The launches that make up the routine, in order."""
    if routine.call.kind == "recurrence":
        return recurrence.write(new_writer, routine)
    if routine.call.kind == "claim":
        return [
            spreading.write_no_claims(new_writer(), routine),
            spreading.write_claims(new_writer(), routine),
        ]
    return [_WRITERS[routine.call.kind](new_writer(), routine)]
