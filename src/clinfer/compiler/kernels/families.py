"""Which kernel family serves a group on a device, and which of its choices to build."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import at_open_sizes_of_one
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Attention, Tensor
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.cpu.family import CpuFamily
from clinfer.compiler.kernels.family import Family
from clinfer.compiler.kernels.gpu.family import GpuFamily
from clinfer.compiler.kernels.gpu.occupancy import Problem
from clinfer.compiler.kernels.matrix.family import MatrixFamily
from clinfer.compiler.kernels.nvidia.family import NvidiaFamily
from clinfer.compiler.schedule.formats import HALVES, Format
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.compiler.schedule.target import Matrix, OperandRules, Traits
from clinfer.device.capabilities import Capabilities

_MOST_RANGES = 4
_WORTHWHILE = 1.1  # a further choice must be expected to be this much faster somewhere
_LARGEST_HEAD = 256


FAMILIES: tuple[Family, ...] = (
    NvidiaFamily(),
    MatrixFamily(),
    GpuFamily(),
    CpuFamily(),
)  # the more specialised first


@dataclass(frozen=True)
class DeviceTarget:
    """The schedule's view of the kernels."""

    capabilities: Capabilities

    @property
    def families(self) -> list[Family]:
        return [family for family in FAMILIES if family.serves(self.capabilities)]

    @property
    def traits(self) -> Traits:
        return self.multiplier(HALVES).traits(self.capabilities)

    def multiplier(self, format: Format) -> Family:
        return next(family for family in self.families if family.multiplies(self.capabilities, format))

    def operand_rules(self, format: Format) -> OperandRules:
        return self.multiplier(format).operand_rules(self.capabilities, format)

    def pack(self, matrix: Matrix, format: Format) -> Tensor:
        return self.multiplier(format).pack(self.capabilities, matrix, format)

    def code_at(self, packed: Tensor, format: Format, depth: Size, column: Size) -> Value:
        return self.multiplier(format).code_at(packed, format, depth, column)

    def stages_rows(self, format: Format, depth: int) -> bool:
        return self.multiplier(format).stages_rows(self.capabilities, format, depth)

    def slides_window(self, alone: Group, with_window: Group) -> bool:
        assert isinstance(alone.core, Product)
        device, work = self.capabilities, sizes.estimate(work_of(alone))
        if not self.multiplier(alone.core.format).has_windows(device):
            return False
        apart, together = (
            min(costs_of(item, device, work).values(), default=math.inf) for item in (alone, with_window)
        )
        return together <= apart + Problem.of(with_window, device, work).window_time

    def fuses_attention(self, depth: int, features: int) -> bool:
        fuses = any(family.fuses_attention(self.capabilities, depth, features) for family in self.families)
        return fuses and max(depth, features) <= _LARGEST_HEAD


def work_of(group: Group) -> Size:
    """The one size by which a group's choices are ranked."""
    if isinstance(group.core, Product):
        return count((*group.core.batch, *group.core.rows))
    return group.core.axes[-2].extent if isinstance(group.core, Attention) else count(group.axes)


def least_work(group: Group) -> int:
    return max(sizes.estimate(at_open_sizes_of_one(work_of(group))), 1)


def prefer(costs: Costs, tuned: Mapping[int, str], work: int, is_open: bool) -> None:
    """Put the measured winner first, if there is one for this amount of work, or near an open one."""
    near = [amount for amount in tuned if amount == work or (is_open and 3 * work < 4 * amount <= 6 * work)]
    for choice in costs if near else ():
        if set(str(choice).split()) <= set(tuned[near[0]].split()):  # a stored one may have more settings
            costs[choice] = min(costs.values()) / 1.5


def costs_of(group: Group, capabilities: Capabilities, work: int) -> Costs:
    target, avoided = DeviceTarget(capabilities), frozenset(capabilities.avoided_variants)
    # Only the family that packed a product's weights can read them.
    families = [target.multiplier(group.core.format)] if isinstance(group.core, Product) else target.families
    for costs in (
        found for family in families for found in family.choices(capabilities, group, max(work, 1))
    ):
        if usable := _without(costs, lambda choice: bool(avoided) and not avoided.isdisjoint(choice.names)):
            measured = dict(capabilities.tile_costs)
            return {choice: cost * measured.get(choice.variant, 1) for choice, cost in usable.items()}
    # The only way there is, though it failed the self-test or some of its choices don't build.
    return _without(costs, lambda choice: str(choice) in avoided) or costs


def _without(costs: Costs, is_unwanted: Callable[[Choice], bool]) -> Costs:
    return {choice: cost for choice, cost in costs.items() if not is_unwanted(choice)}


def choices_by_size(
    group: Group, capabilities: Capabilities, tuned: Mapping[int, str]
) -> list[tuple[int | None, Choice]]:
    """Choices by size range: each serves up to its amount of work, and the last one all the rest.

    `tuned` names the measured winners, by amount of work.
    """
    is_open, least = not isinstance(work_of(group), int), least_work(group)
    samples = [least]
    while samples[-1] < min(max(64 * least, _typical_most(group)), sizes.bounds(work_of(group))[1]):
        samples.append(2 * samples[-1])
    ends = {sample: costs_of(group, capabilities, sample) for sample in {least, samples[-1]}}
    is_steady = group.core is None and ends[least] == ends[samples[-1]]  # its rules only ever go one way
    tables = [
        dict(ends[least]) if is_steady else ends.get(sample) or costs_of(group, capabilities, sample)
        for sample in samples
    ]
    for sample, table in zip(samples, tables, strict=True):
        prefer(table, tuned, sample, is_open)
    bests = [min(table.values()) for table in tables]
    losses = [
        {choice: cost / best for choice, cost in table.items()}
        for table, best in zip(tables, bests, strict=True)
    ]

    def loss(table: dict[Choice, float], among: list[Choice]) -> float:
        return min(table.get(choice, 4.0) for choice in among)

    winners = list(dict.fromkeys(min(table, key=table.__getitem__) for table in losses))
    chosen: list[Choice] = []
    while len(chosen) < _MOST_RANGES and (
        not chosen or max(loss(table, chosen) for table in losses) > _WORTHWHILE
    ):
        chosen.append(
            min(winners, key=lambda choice: sum(loss(table, [*chosen, choice]) for table in losses))
        )
    picks = [min(chosen, key=lambda choice: loss(table, [choice])) for table in losses]
    ranges = zip(samples, picks, picks[1:], strict=False)
    return [
        *((sample * 3 // 2, pick) for sample, pick, following in ranges if pick != following),
        (None, picks[-1]),
    ]


def _typical_most(group: Group) -> int:
    if isinstance(group.core, Attention):
        return 256
    if group.core is None:
        return 1 << 23
    is_image = len(sizes.symbols_of(work_of(group))) >= 3
    return 1 << (16 if is_image else 14)
