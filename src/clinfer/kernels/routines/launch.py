"""What the routines share: names for their buffers, and the size of their work-groups."""

from collections.abc import Sequence

from clinfer.ir import sizes
from clinfer.ir.sizes import Size
from clinfer.kernels.choice import power_of_two_at_least, power_of_two_at_most
from clinfer.kernels.writer import KernelWriter
from clinfer.schedule.groups import Routine

_LARGEST_GROUP = 256


def name_buffers(
    writer: KernelWriter, routine: Routine, inputs: Sequence[str], results: Sequence[str]
) -> dict[str, str]:
    """Each buffer's name in the kernel, under the name that the template has for it."""
    named = {
        name: writer.buffer(item, written=True) for name, item in zip(results, routine.results, strict=True)
    }
    return named | {name: writer.buffer(item) for name, item in zip(inputs, routine.inputs, strict=True)}


def lanes_for(writer: KernelWriter, work: Size) -> int:
    """How many work-items share some work. On a CPU a work-group is one thread, so one item does it all."""
    if writer.capabilities.family == "cpu":
        return 1
    most = power_of_two_at_most(min(writer.capabilities.max_work_group, _LARGEST_GROUP))
    return min(most, power_of_two_at_least(sizes.bounds(work)[1]))


def independent_items(writer: KernelWriter, count: Size) -> tuple[Size, int]:
    """The number and size of work-groups for many items that share nothing."""
    group = min(64, writer.capabilities.max_work_group)
    return sizes.ceil_div(count, group), group
