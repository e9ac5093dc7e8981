"""Fusions of a group with the next, which show only once their buffers are flat."""

from collections import Counter
from collections.abc import Sequence

from clinfer.compiler.schedule.groups import Group, ReadSizes, buffers_of
from clinfer.compiler.schedule.norms import norm_with_its_input
from clinfer.compiler.schedule.prologues import product_with_prologue
from clinfer.compiler.schedule.target import Target
from clinfer.compiler.schedule.windows import product_with_window


def fuse_neighbours(steps: Sequence[Group | ReadSizes], target: Target) -> list[Group | ReadSizes]:
    users = Counter(buffer for step in steps if isinstance(step, Group) for buffer in buffers_of(step))

    def joined(first: Group, second: Group) -> Group | None:
        if len(first.stores) != 1:
            return None
        handed = first.stores[0].buffer
        if handed.role == "scratch" and users[handed] == 2 and not handed.range_at:
            both = product_with_prologue(first, second, target) or product_with_window(first, second, target)
            if both:
                return both
        return norm_with_its_input(first, second)

    fused: list[Group | ReadSizes] = []
    for step in steps:
        before = fused[-1] if fused else None
        if isinstance(before, Group) and isinstance(step, Group) and (both := joined(before, step)):
            fused[-1] = both
        else:
            fused.append(step)
    return fused
