"""Which groups are short enough to be links of a chain, and which choice each then takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from clinfer.device.capabilities import Capabilities
from clinfer.kernels.choice import Choice, Costs
from clinfer.kernels.families import costs_of, least_work, on_tensor_cores, prefer, work_of
from clinfer.kernels.gpu.occupancy import Problem
from clinfer.kernels.nvidia.costs import LINKED, expected_time
from clinfer.kernels.nvidia.product import Tiles
from clinfer.kernels.workload import buffers_of
from clinfer.schedule.groups import Group, Product, Routine

_RESIDENT = 2  # work-groups on a unit: one that works, and one that fetches its weights and waits
_MOST_BUFFERS = 10  # OpenCL promises room for 128 arguments
_MOST_ELEMENTS = 8192  # of loops, for each unit
_LONGEST = 16.0  # microseconds of a product; past that its launch is hidden behind it
_SAVING = 2.0  # microseconds that a link may be slower than the best kernel of its own


def link_threads(groups: Sequence[Group], capabilities: Capabilities) -> int:
    """The work-group size of this run's chains, or 0 if it is to have none."""
    if not capabilities.chains or capabilities.family != "gpu":
        return 0
    half = any(isinstance(group.core, Product) and group.core.half for group in groups)
    return min(128 if on_tensor_cores(capabilities, half) else 256, capabilities.max_work_group)


def most_work_groups(capabilities: Capabilities) -> int:
    return 6 * capabilities.compute_units


def link_choice(
    group: Group, capabilities: Capabilities, threads: int, tuned: Mapping[int, str]
) -> tuple[int, Choice] | None:
    """The most work for which the group is short, and the choice that does best up to there."""
    if isinstance(group.core, Routine) or len(buffers_of(group)) > _MOST_BUFFERS:
        return None
    share = replace(capabilities, local_memory=capabilities.local_memory // _RESIDENT - 1024)
    is_open = not isinstance(work_of(group), int)
    work, totals = least_work(group), None
    while (costs := _short_costs(group, capabilities, share, threads, work)) is not None:
        prefer(costs, tuned, work, is_open)
        least = min(costs.values())
        joined = {
            choice: cost / least + (totals[choice] if totals else 0)
            for choice, cost in costs.items()
            if totals is None or choice in totals
        }
        if not joined:
            break
        totals, work = joined, 2 * work
        if not is_open:
            break
    return (work * 3 // 4, min(totals, key=totals.__getitem__)) if totals else None


def _short_costs(
    group: Group, capabilities: Capabilities, share: Capabilities, threads: int, work: int
) -> Costs | None:
    costs: Costs = {}
    for choice, cost in costs_of(group, share, work).items():
        if (link := choice.as_link(threads)) and link.variant not in capabilities.avoided_variants:
            costs[link] = min(cost, costs.get(link, cost))
    if isinstance(group.core, Product):
        problem = Problem.of(group, capabilities, work)
        costs |= {item: expected_time(item, problem, LINKED) for item in costs if isinstance(item, Tiles)}
        alone = min(costs_of(group, capabilities, work).values())
        is_short = min(costs.values(), default=_LONGEST + 1) <= min(_LONGEST, alone + _SAVING)
    elif group.core:
        is_short = work <= 256
    else:
        is_short = work <= _MOST_ELEMENTS * capabilities.compute_units
    return costs if costs and is_short else None
