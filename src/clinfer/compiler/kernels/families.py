"""Which kernel family serves a group on a device, and which of its choices to build."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Attention, Tensor
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.cpu import attention as cpu_attention
from clinfer.compiler.kernels.cpu import loops as cpu_loops
from clinfer.compiler.kernels.cpu import product as cpu_product
from clinfer.compiler.kernels.cpu import windows as cpu_windows
from clinfer.compiler.kernels.cpu import winograd as cpu_winograd
from clinfer.compiler.kernels.gpu import attention as gpu_attention
from clinfer.compiler.kernels.gpu import loops as gpu_loops
from clinfer.compiler.kernels.gpu import product as gpu_product
from clinfer.compiler.kernels.nvidia import attention as nvidia_attention
from clinfer.compiler.kernels.nvidia import product as nvidia_product
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.compiler.schedule.target import Matrix, OperandRules
from clinfer.device.capabilities import Capabilities

_MOST_VARIANTS = 4
_WORTHWHILE = 1.1  # a variant must be expected to be this much faster somewhere
_LARGEST_HEAD = 256


@dataclass(frozen=True)
class DeviceTarget:
    """The schedule's view of the kernels."""

    capabilities: Capabilities

    @property
    def half_activations(self) -> bool:
        return self.capabilities.family == "gpu"  # a CPU would convert them again for every panel

    @property
    def lanes(self) -> int:
        return self.capabilities.compute_units * (1 if self.capabilities.family == "cpu" else 2)

    @property
    def has_winograd(self) -> bool:
        avoided = cpu_winograd.Patches.variant in self.capabilities.avoided_variants
        return self.capabilities.family == "cpu" and not avoided

    @property
    def zeroes_subnormals(self) -> bool:
        return self.capabilities.family == "cpu"

    def operand_rules(self, half: bool) -> OperandRules:
        if self.capabilities.family == "cpu":
            return OperandRules(FLOAT32, 0)
        alignment = 8 if on_tensor_cores(self.capabilities, half) else 4
        return OperandRules(FLOAT16 if half else FLOAT32, alignment)

    def pack(self, matrix: Matrix, half: bool) -> Tensor:
        if on_tensor_cores(self.capabilities, half):
            return nvidia_product.pack(matrix)
        family = cpu_product if self.capabilities.family == "cpu" else gpu_product
        return family.pack(matrix, half, self.capabilities)

    def fuses_attention(self, depth: int, features: int) -> bool:
        if self.capabilities.family == "cpu":
            usable = cpu_attention.QueryLanes.variant not in self.capabilities.avoided_variants
        else:
            usable = gpu_attention.KeyTiles.variant not in self.capabilities.avoided_variants
            usable &= bool(gpu_attention.fitting(depth, features, self.capabilities))
        return usable and max(depth, features) <= _LARGEST_HEAD


def on_tensor_cores(capabilities: Capabilities, half: bool) -> bool:
    return (
        half
        and capabilities.tensor_cores
        and nvidia_product.WarpTiles.variant not in capabilities.avoided_variants
    )


def work_of(group: Group) -> Size:
    """The one size by which a group's choices are ranked."""
    if isinstance(group.core, Product):
        return count((*group.core.batch, *group.core.rows))
    return group.core.axes[-2].extent if isinstance(group.core, Attention) else count(group.axes)


def least_work(group: Group) -> int:
    work = work_of(group)
    return max(sizes.estimate(substitute(work, dict.fromkeys(sizes.symbols_of(work), 1))), 1)


def prefer(costs: Costs, tuned: Mapping[int, str], work: int, is_open: bool) -> None:
    """Put the measured winner first, if there is one for this amount of work, or near an open one."""
    near = [amount for amount in tuned if amount == work or (is_open and 3 * work < 4 * amount <= 6 * work)]
    for choice in costs if near else ():
        if str(choice) == tuned[near[0]]:
            costs[choice] = min(costs.values()) / 1.5


def costs_of(group: Group, capabilities: Capabilities, work: int) -> Costs:
    on_cpu, avoided = capabilities.family == "cpu", frozenset(capabilities.avoided_variants)
    sources: list[Callable[[Group, Capabilities, int], Costs]]
    if isinstance(group.core, Product) and group.core.winograd:
        sources = [cpu_winograd.choices]
    elif isinstance(group.core, Product):
        on_gpu = nvidia_product if on_tensor_cores(capabilities, group.core.half) else gpu_product
        sources = [(cpu_product if on_cpu else on_gpu).choices]
    elif isinstance(group.core, Attention):
        sources = [nvidia_attention.choices] * capabilities.tensor_cores
        sources.append((cpu_attention if on_cpu else gpu_attention).choices)
    else:
        sources = [cpu_windows.choices, cpu_loops.choices] if on_cpu else [gpu_loops.choices]
    for source in sources:
        costs = source(group, capabilities, max(work, 1))
        if usable := _without(costs, lambda choice: bool(avoided) and not avoided.isdisjoint(choice.names)):
            return usable
    # The only way there is, though it failed the self-test or some of its choices don't build.
    return _without(costs, lambda choice: str(choice) in avoided) or costs


def _without(costs: Costs, is_unwanted: Callable[[Choice], bool]) -> Costs:
    return {choice: cost for choice, cost in costs.items() if not is_unwanted(choice)}


def variants_of(
    group: Group, capabilities: Capabilities, tuned: Mapping[int, str]
) -> list[tuple[int | None, Choice]]:
    """Choices by size range: each serves up to its amount of work, and the last one all the rest.

    `tuned` names the measured winners, by amount of work.
    """
    is_open, least = not isinstance(work_of(group), int), least_work(group)
    samples = [least]
    while is_open and samples[-1] < max(64 * least, _typical_most(group)):
        samples.append(2 * samples[-1])
    tables = [costs_of(group, capabilities, sample) for sample in samples]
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
    while len(chosen) < _MOST_VARIANTS and (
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
