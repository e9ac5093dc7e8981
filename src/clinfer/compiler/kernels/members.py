"""Which groups are short enough to be members of a chain, and which choice each then takes."""

from collections.abc import Sequence
from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.families import DeviceTarget, costs_of, least_work, work_of
from clinfer.compiler.kernels.gpu.levels import RESIDENT
from clinfer.compiler.kernels.gpu.loops import Points
from clinfer.compiler.kernels.gpu.occupancy import Problem
from clinfer.compiler.kernels.gpu.product import LocalTiles
from clinfer.compiler.kernels.nests import Nest
from clinfer.compiler.kernels.nvidia.costs import CHAINED, expected_times, pace_of
from clinfer.compiler.kernels.nvidia.few_rows import FewRows
from clinfer.compiler.kernels.nvidia.tiles import Tiles
from clinfer.compiler.kernels.workload import flops_of
from clinfer.compiler.kernels.writer import Kernel
from clinfer.compiler.schedule.formats import BYTES
from clinfer.compiler.schedule.groups import Group, Product, Routine, buffers_of, count
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.precautions import CHAIN

_MOST_BUFFERS = 52
_MOST_REGISTERS = 140  # a chain has those of its greediest member
_MOST_GROUPS = 6  # for each unit
_MOST_OPERATIONS = 1024  # of a work-item, in loops
_MANY_CODES = 8 << 20  # bytes
_LONGEST = 16.0  # microseconds of a product; past that its launch is hidden behind it
_LONGEST_READING = 40.0
_SAVING = 2.0  # microseconds that a member may be slower than the best kernel of its own
_LATENESS = 0.5  # microseconds that the next member loses, where it finds no free track to get ready on
_CROWDING = _LATENESS + 0.8  # and that the rates miss, where two tiles of a member share a unit


def member_threads(groups: Sequence[Group], capabilities: Capabilities) -> int:
    """The work-group size of this run's chains, or 0 if it is to have none."""
    if not capabilities.chains or CHAIN in capabilities.avoided_variants:
        return 0
    target = DeviceTarget(capabilities)
    products = [group.core for group in groups if isinstance(group.core, Product)]
    families = [target.multiplier(core.format) for core in products if not _streams_codes(core)]
    return min(
        *(family.chain_threads for family in (target.families[-1], *families)), capabilities.max_work_group
    )


def _streams_codes(product: Product) -> bool:
    """Whether it takes the largest work-groups to keep enough of them on their way from memory."""
    weights = product.packed.source
    is_large = bool(product.format.bits) and weights.size * weights.dtype.itemsize >= _MANY_CODES
    return is_large and sizes.bounds(count(product.rows))[1] <= 16


def margin_of(group: Group, member: Kernel, most_work: int, capabilities: Capabilities) -> Size:
    """Not negative for the sizes at which the member is short."""
    work_items = member.work_groups * member.work_group_size
    own = most_work - work_of(group) if group.core else _MOST_OPERATIONS * work_items - flops_of(group)
    return sizes.minimum(own, _MOST_GROUPS * capabilities.compute_units - member.work_groups)


def member_choice(group: Group, capabilities: Capabilities, threads: int) -> tuple[int, Choice] | None:
    """The most work for which the group is short, and its choice.

    Tuning has no say: it times a kernel alone, and its winners make chains slower.
    """
    if isinstance(group.core, Routine) or len(buffers_of(group)) > _MOST_BUFFERS:
        return None
    is_open = not isinstance(work_of(group), int)
    work = _usual_work(group) if is_open else least_work(group)
    share = replace(capabilities, local_memory=capabilities.local_memory // RESIDENT - 1024)
    if group.columns and not group.core:  # a unit holds an eighth of the work-items that teams are sized for
        share = replace(share, compute_units=max(share.compute_units // 8, 1))
    costs: Costs = {}
    for alone, cost in costs_of(group, share, work).items():
        if member := alone.as_member(threads):
            costs[member] = min(cost, costs.get(member, cost))
    if isinstance(group.core, Product):
        problem = Problem.of(group, capabilities, work)
        costs = {member: _member_time(member, problem, _CROWDING) for member in costs}
    if not costs:
        return None
    choice = min(costs, key=costs.__getitem__)
    if any(name in capabilities.avoided_variants for name in choice.names):
        return None
    if not isinstance(group.core, Product):
        if isinstance(choice, Points) and not is_open:
            choice = _in_one_round(group, choice, capabilities.compute_units)
        return sizes.LARGEST, choice
    limit = 0
    while limit < sizes.bounds(work_of(group))[1] and _is_short(group, choice, capabilities, work):
        limit, work = work * 3 // 2, 2 * work
    return (limit, choice) if limit else None


def _in_one_round(group: Group, choice: Points, units: int) -> Points:
    """With more to each work-item, so that no track takes two work-groups. A map leaves one free."""
    if not Nest(group).reductions and (fitted := choice.within(group, units)) != choice:
        return fitted
    return choice.within(group, RESIDENT * units)


def _usual_work(group: Group) -> int:
    """A batch of one. Where that is next to nothing, the open size is a length, such as a sentence's."""
    least = least_work(group)
    usual = (least if least >= 16 else 128) if group.core else max(least, 1 << 15)
    return least if sizes.bounds(work_of(group))[1] <= 16 * least else usual


def _member_time(choice: Choice, problem: Problem, crowding: float) -> float:
    if isinstance(choice, Tiles):
        paces = {choice: pace_of(choice, problem, CHAINED, RESIDENT)}
        crowds = (
            problem.tiles(choice.rows, choice.columns) * choice.splits > problem.capabilities.compute_units
        )
        return expected_times(paces, problem, CHAINED)[choice] + crowds * crowding
    assert isinstance(choice, LocalTiles | FewRows)
    return choice.cost(problem) + _LONGEST_READING * (
        isinstance(choice, FewRows) and choice.registers(problem.bits) > _MOST_REGISTERS
    )


def _is_short(group: Group, choice: Choice, capabilities: Capabilities, work: int) -> bool:
    time = _member_time(choice, Problem.of(group, capabilities, work), _LATENESS)
    alone = min(costs_of(group, capabilities, work).values())
    if isinstance(choice, FewRows):  # it reads its weights while the members before it run
        return work <= 2 * choice.rows and time <= min(_LONGEST_READING, alone + 3 * _SAVING)
    assert isinstance(group.core, Product)
    # Windows and the epilogues of bytes keep a unit's few warps waiting for longer than the costs know.
    if group.core.window or group.core.format == BYTES:
        return time <= min(_LONGEST / 2, alone + _SAVING)
    return time <= min(_LONGEST, alone + _SAVING)
