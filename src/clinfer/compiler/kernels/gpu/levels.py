"""Members of a chain that need nothing of each other run side by side, as one level."""

from collections.abc import Sequence

from clinfer.compiler.kernels.writer import Kernel
from clinfer.compiler.schedule.groups import Buffer

RESIDENT = 2  # tracks on a unit: as a rule one that works, and one that fetches its weights and waits


def levels_of(members: Sequence[Kernel], units: int) -> list[int]:
    """Each takes the first level that follows those it depends on, and that has room for it.

    One that reads only constants comes no sooner than the last level so far, or a model's widened weights
    would all be alive at once.
    """
    if not all(isinstance(member.work_groups, int) for member in members):
        return [*range(len(members))]
    levels: list[int] = []
    work_groups: list[int] = []  # of each level
    made: dict[Buffer, int] = {}
    used: dict[Buffer, int] = {}
    for member in members:
        own = int(member.work_groups)
        reads = [item for item in member.buffers if item.role != "constant" and item not in member.written]
        level = max((made.get(item, -1) + 1 for item in reads), default=len(work_groups) - 1)
        level = max(level, 0, *(used[item] + 1 for item in member.written if item in used))
        while level < len(work_groups) and work_groups[level] + own > RESIDENT * units:
            level += 1
        work_groups += [0] * (level == len(work_groups))
        work_groups[level] += own
        made |= dict.fromkeys(member.written, level)
        used |= {item: max(level, used.get(item, 0)) for item in member.buffers}
        levels.append(level)
    return levels
