"""Writes the kernels for a run of groups: each group's choices by size, and chains of the short ones."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import at_open_sizes_of_one
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.choice import Choice
from clinfer.compiler.kernels.families import choices_by_size, work_of
from clinfer.compiler.kernels.gpu.chain import PROGRESS, Member, MemberWriter, write_chain
from clinfer.compiler.kernels.gpu.levels import levels_of
from clinfer.compiler.kernels.lookalikes import AnyKernel, Lookalike, find_lookalikes
from clinfer.compiler.kernels.members import margin_of, member_choice, member_threads
from clinfer.compiler.kernels.workload import bytes_of, flops_of
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, Tables
from clinfer.compiler.schedule.groups import Buffer, Group, Routine, buffers_of
from clinfer.compiler.tuning import Results
from clinfer.compiler.tuning.keys import preferences
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.plan import Onlooker, Place

_CHAIN_LENGTHS = range(96, 84, -1)
_MOST_FUNCTIONS = 12  # of a chain, which one core compiles, and which has the greediest one's registers
_ANY_AMOUNT = 1 << 28  # of work, which no chain takes
_MOST_ARGUMENTS = 112  # besides its own; OpenCL promises room for 128
_FEWEST_MEMBERS = 3  # a pair between long kernels is launched while those run


@dataclass(frozen=True)
class Use:
    """The buffers of one way to compute a group."""

    alike: Lookalike
    buffers: tuple[Buffer, ...]
    chosen: Size  # 1 for the sizes that this way serves, else 0
    is_general: bool  # it serves every size until the other ways are built


@dataclass(frozen=True)
class Written:
    groups: tuple[Lookalike, ...]
    kernel: Kernel
    choice: str
    chosen: Size
    is_general: bool


@dataclass(frozen=True)
class _Chained:
    alike: Lookalike
    member: Member
    choice: str
    margin: Size  # not negative for the sizes at which the group is short
    level: int = 0


@dataclass(frozen=True)
class _Chain:
    items: Sequence[_Chained]
    chosen: Size


class RunWriter:
    def __init__(
        self,
        groups: Sequence[Group],
        capabilities: Capabilities,
        tuned: Results,
        tables: Tables,
        onlooker: Onlooker | None,
        choices: Mapping[Group, Choice] | None = None,
    ) -> None:
        """With `choices`, each group is one launch that no first result waits for."""
        self._onlooker, self._choices = onlooker, choices
        self.uses: list[Use] = []
        self._launches: list[Written | _Chain] = []
        self._capabilities, self._tuned, self._tables = capabilities, tuned, tables
        self._members: dict[int, _Chained | None] = {}  # these three by the identity of a model
        self._kernels: dict[int, list[tuple[Kernel, str, Size]]] = {}
        self._general: dict[int, tuple[list[tuple[int | None, Choice]], Kernel]] = {}
        groups = [group for group in groups if isinstance(group.core, Routine) or not _is_empty(group)]
        threads = 0 if choices else member_threads(groups, capabilities)
        lookalikes = find_lookalikes(groups)
        self._repeats = Counter(id(alike.model) for alike in lookalikes)
        for alike in lookalikes:  # a first result waits for these, so their builds start first
            is_routine = isinstance(alike.model.core, Routine)
            if not is_routine and (not threads or sizes.bounds(work_of(alike.model))[1] >= _ANY_AMOUNT):
                self._write_general(alike)
        chained = [(threads and self._member(alike, threads)) or alike for alike in lookalikes]
        for is_short, stretch in itertools.groupby(chained, lambda item: isinstance(item, _Chained)):
            if is_short:
                short = [item for item in stretch if isinstance(item, _Chained)]
                levels = levels_of([item.member for item in short], capabilities.compute_units)
                short = [replace(item, level=level) for item, level in zip(short, levels, strict=True)]
                for chain in _cut(sorted(short, key=lambda item: item.level)):
                    self._add_chain(chain)
            else:
                for item in stretch:
                    assert isinstance(item, Lookalike)
                    self._write_alone(item, 1)

    def finish(self, place_of: Callable[[Buffer], Place]) -> list[Written]:
        """Chains are written last: their arguments depend on the buffers' places, and those on `uses`."""
        return [
            item if isinstance(item, Written) else self._write_chain(item, place_of)
            for item in self._launches
        ]

    def first_choices(self) -> Iterator[tuple[Group, Choice]]:
        """Of the first groups, for as long as each is one launch that no open size has a say in."""
        for item in self._launches:
            if not isinstance(item, Written) or item.chosen != 1 or item.kernel.reads_sizes:
                break
            group, general = item.groups[0].group, self._general.get(id(item.groups[0].model))
            if not general or not sizes.is_static([work_of(group), bytes_of(group)]):
                break
            yield group, general[0][-1][1]

    def _member(self, alike: Lookalike, threads: int) -> _Chained | None:
        if id(alike.model) not in self._members:
            self._members[id(alike.model)] = self._write_member(alike, threads)
        first = self._members[id(alike.model)]
        return first and replace(first, alike=alike, member=_blaming(alike.own(first.member), alike.group))

    def _write_member(self, alike: Lookalike, threads: int) -> _Chained | None:
        group = alike.model
        found = member_choice(group, self._capabilities, threads)
        if found is None:
            return None
        limit, choice = found
        member = choice.write(MemberWriter(self._capabilities, self._tables, buffers_of(group)), group)
        assert isinstance(member, Member)
        margin = margin_of(group, member, limit, self._capabilities)
        return _Chained(alike, member, str(choice), margin) if sizes.bounds(margin)[1] >= 0 else None

    def _add_chain(self, chain: Sequence[_Chained]) -> None:
        margin: Size = 0 if len(chain) > 1 else -1
        for item in chain:
            margin = sizes.minimum(margin, item.margin)
        chosen = sizes.maximum(margin + 1, 0)
        for level in _by_level(chain):
            alive = tuple(buffer for item in level for buffer in item.member.buffers)
            for item in level:
                if chosen != 1:
                    self._write_alone(item.alike, 1 - chosen)
                if chosen != 0:
                    self.uses.append(Use(item.alike, (*alive, PROGRESS), chosen, chosen == 1))
        if chosen != 0:
            self._launches.append(_Chain(chain, chosen))

    def _write_chain(self, chain: _Chain, place_of: Callable[[Buffer], Place]) -> Written:
        items, is_general = chain.items, chain.chosen == 1
        levels = [[item.member for item in level] for level in _by_level(items)]
        kernel = write_chain(levels, self._capabilities, self._tables, place_of)
        self._offered(kernel, is_general=is_general)
        choices = "; ".join(item.choice for item in items)
        return Written(tuple(item.alike for item in items), kernel, choices, chain.chosen, is_general)

    def _write_alone(self, alike: Lookalike, wanted: Size) -> None:
        if id(alike.model) not in self._kernels:
            self._kernels[id(alike.model)] = [*self._by_size(alike)]
        ways = self._kernels[id(alike.model)]
        for number, (written, choice, serves) in enumerate(ways, 1):
            # A routine's kernels all run. Otherwise the last is the one with no limit.
            is_general = isinstance(alike.group.core, Routine) or (number == len(ways) and not self._choices)
            kernel = _blaming(alike.own(written) if alike.buffers else written, alike.group)
            chosen = sizes.minimum(serves, wanted) if wanted != 1 else serves
            self.uses.append(Use(alike, kernel.buffers, chosen, is_general))
            self._launches.append(Written((alike,), kernel, choice, chosen, is_general))

    def _writer(self, alike: Lookalike) -> KernelWriter:
        return KernelWriter(self._capabilities, self._tables, buffers_of(alike.model), alike.starts.keys())

    def _offered(self, kernel: Kernel, *, is_general: bool, flops: int = 0) -> Kernel:
        if self._onlooker:
            self._onlooker.offer(kernel.source, kernel.exact_architecture, is_general, flops)
        return kernel

    def _write_general(self, alike: Lookalike) -> tuple[list[tuple[int | None, Choice]], Kernel]:
        """Its choices by size, and the last one's kernel."""
        if id(group := alike.model) not in self._general:
            choices: list[tuple[int | None, Choice]] = (
                [(None, self._choices[alike.group])]
                if self._choices
                else choices_by_size(group, self._capabilities, preferences(group, self._tuned))
            )
            kernel = choices[-1][1].write(self._writer(alike), group)
            flops = _likely(flops_of(group)) * self._repeats[id(group)] if group.core else 0
            self._general[id(group)] = (
                choices,
                self._offered(kernel, is_general=not self._choices, flops=flops),
            )
        return self._general[id(group)]

    def _by_size(self, alike: Lookalike) -> Iterator[tuple[Kernel, str, Size]]:
        group = alike.model
        if isinstance(group.core, Routine):
            from clinfer.compiler.kernels.routines import write_routine

            for kernel in write_routine(group.core, lambda: self._writer(alike)):
                yield self._offered(kernel, is_general=True), group.core.call.kind, 1
            return
        served: Size = 0
        (*limited, (_, last)), general = self._write_general(alike)
        for limit, choice in limited:
            assert limit is not None
            so_far = sizes.clamp(limit + 1 - work_of(group), 0, 1)
            kernel = choice.write(self._writer(alike), group)
            yield self._offered(kernel, is_general=False), str(choice), so_far - served
            served = so_far
        yield general, str(last), 1 - served


def _blaming(kernel: AnyKernel, group: Group) -> AnyKernel:
    """With the group's nodes in the reports that name none."""
    nodes = " + ".join(group.nodes[:8])
    return replace(kernel, reports=tuple(replace(item, node=item.node or nodes) for item in kernel.reports))


def _likely(amount: Size) -> int:
    """In a first run. Where several sizes are open, most are often 1."""
    least = sizes.estimate(at_open_sizes_of_one(amount))
    return min(sizes.estimate(amount), least * sizes.TYPICAL_OPEN_SIZE)


def _is_empty(group: Group) -> bool:
    return all(store.buffer.size == 0 for store in group.stores)


def _by_level(chain: Sequence[_Chained]) -> list[list[_Chained]]:
    return [[*items] for _, items in itertools.groupby(chain, lambda item: item.level)]


def _cut(stretch: Sequence[_Chained]) -> list[Sequence[_Chained]]:
    """Into few chains that leave little to compile: where layers repeat, so should the chains."""

    def cost(chains: list[Sequence[_Chained]]) -> int:
        distinct = {tuple(item.member.function for item in chain) for chain in chains}
        return len(chains) + sum(len({*functions}) for functions in distinct)

    if len(stretch) < _FEWEST_MEMBERS:
        return [[item] for item in stretch]
    return min(([*_chains(stretch, length)] for length in _CHAIN_LENGTHS), key=cost)


def _chains(stretch: Sequence[_Chained], length: int) -> Iterator[Sequence[_Chained]]:
    first, functions, buffers, starts = 0, set[object](), set[Buffer](), 0
    for number, item in enumerate(stretch):
        own = {buffer for buffer in item.member.buffers if buffer.role != "constant"}
        functions.add(item.member.function)
        buffers |= own
        starts += len(item.member.starts)
        is_full = len(functions) > _MOST_FUNCTIONS or len(buffers) + starts > _MOST_ARGUMENTS
        if number > first and (is_full or number - first == length):
            yield stretch[first:number]
            first, functions, buffers, starts = number, {item.member.function}, own, len(item.member.starts)
    yield stretch[first:]
