"""Several short kernels as one launch, since a launch costs the host more than each costs the device.

A chain has one work-group on each unit, which is split into up to three tracks. The members' work-groups are
numbered one after another, and dealt out to the tracks, so each level is spread evenly over the units. Each
waits until those of the earlier levels have finished, and may fetch its weights meanwhile. Nobody promises
that all tracks run at once, so a wait that runs out ends the model's use of chains.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.gpu.levels import RESIDENT
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, Tables, function_text
from clinfer.compiler.schedule.groups import Buffer
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.plan import ARENA_UNIT, ARENAS, Place
from clinfer.runtime.precautions import CHAIN, Precautions, Report

_NAME = "MEMBER"
_MOST_PREFETCHED = 10 << 20  # bytes; a larger buffer may be a table, of which a few rows are read
_MOST_THREADS = 384  # with a third track, which leaves each work-item 168 registers
PROGRESS = Buffer("progress", np.dtype(np.uint32), 1)
STALL = Report("stall", "", Precautions(avoided=(CHAIN,)))


@dataclass(frozen=True)
class Member(Kernel):
    """Its source is one function."""

    definitions: tuple[str, ...] = ()

    @property
    def function(self) -> tuple[str, Size]:
        """Equal for members that can share one."""
        return self.source, self.work_groups


class MemberWriter(KernelWriter):
    chained = True
    cleared = " = {0}"  # or its registers would count as taken all round the chain's loop
    _awaits = False

    def await_inputs(self) -> str:
        self._awaits = True
        wait = self.helper("await_groups", "uint")
        return f"{wait}(progress, seen, earlier_groups, nearly, status, stall);"

    def local(self, c_type: str, name: str, length: int, nbytes: int, alignment: int = 0) -> str:
        start = -(-self._local_bytes // max(alignment, 64)) * max(alignment, 64)
        self._local_bytes = start + nbytes
        return f"__local {c_type}* const {name} = (__local {c_type}*)(chain_memory + {start});"

    def finish(
        self, name: str, body: str, work_groups: Size, work_group_size: int, *,
        preamble: str = "", exact_architecture: bool = False, turn: Size | None = None,
    ) -> Member:  # fmt: skip
        body = (
            self._with_closing(body)
            .replace("get_group_id(0)", "member_group")
            .replace("get_global_id(0)", f"(member_group * {work_group_size} + get_local_id(0))")
        )
        self.size(work_groups)  # for the chain, which is written once the plan's sizes are all listed
        opening = [
            *self._prefetches(work_groups, work_group_size),
            *([] if self._awaits else [self.await_inputs()]),
        ]
        parameters = [*self._parameters(), "__local uchar* chain_memory", "__global uint* progress"]
        parameters += [
            f"const int {number}" for number in ("member_group", "seen", "earlier_groups", "nearly", "stall")
        ]
        heading = f"__attribute__((always_inline)) void {_NAME}({', '.join(parameters)})"
        return Member(
            name,
            self._function(heading, body, opening),
            tuple(self._buffers),
            self._reads_sizes,
            tuple(self._reports),
            work_groups,
            work_group_size,
            self._local_bytes,
            exact_architecture,
            definitions=(*self._definitions(), preamble),
            written=frozenset(self._written),
        )

    def _prefetches(self, work_groups: Size, threads: int) -> list[str]:
        """Its first work-groups bring its weights into the cache: the others may start only at its turn."""
        fetchers = sizes.minimum(work_groups, self.capabilities.compute_units // 2) * threads
        return [
            f"{self.helper('prefetch_lines', 'uchar')}((__global const uchar*){label}, "
            f"{min(nbytes, _MOST_PREFETCHED)}, member_group * {threads} + get_local_id(0), "
            f"{self.size(fetchers)});"
            for buffer, label in self._buffers.items()
            if buffer.role == "constant"
            and self.capabilities.ptx
            and (nbytes := int(buffer.size) * buffer.dtype.itemsize)
            <= (1 << 31 if buffer in self.streamed else _MOST_PREFETCHED)
        ]

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return buffer.role == "constant"  # other work-groups write the rest while this one waits


def write_chain(
    levels: Sequence[Sequence[Member]],
    capabilities: Capabilities,
    tables: Tables,
    place_of: Callable[[Buffer], Place],
) -> Kernel:
    members = [member for level in levels for member in level]
    writer = _ChainWriter(capabilities, tables, place_of)
    functions: dict[tuple[str, Size], _Function] = {}
    stall, rows = writer.word_of(STALL), []
    for number, member in enumerate(members):
        function = functions.setdefault(member.function, _Function(len(functions), member))
        rows.append((function, *writer.next_numbers()))
        function.arguments[number] = writer.arguments_of(member)
    threads, lengths = members[0].work_group_size, [member.work_groups for member in members]
    work_groups = sizes.total(lengths)
    track_memory = sizes.round_up(max(*(member.local_memory for member in members), 1), 1024)
    if (tracks := _tracks(levels, int(track_memory), capabilities)) > 1:
        writer.define("tracks", function_text("gpu/tracks.cl", threads=threads))
    body = writer.render(
        "gpu/chain.cl",
        functions=functions.values(),
        rows=rows,
        members=members,
        leaders=[*itertools.accumulate(map(len, levels), initial=0)],
        is_fixed=sizes.is_static(lengths),
        tracks=tracks,
        track_memory=track_memory,
        # With over half of it, no unit can take two work-groups while another has none.
        local_memory=max(tracks * track_memory, capabilities.local_memory // 2 + 1024),
        progress=writer.progress,
        stall=stall,
        most_weights=max(sum(buffer.role == "constant" for buffer in member.buffers) for member in members),
        entries=len(writer.listed),
        arenas=ARENAS,
        unit=ARENA_UNIT,
    )
    own = writer._definitions()
    definitions = [
        *dict.fromkeys(text for member in members for text in member.definitions if text not in own),
        *(item.member.source.replace(_NAME, item.name, 1) for item in functions.values()),
    ]
    kernel = writer.finish(
        "chain",
        body,
        # A CPU that stands in for a GPU can't run all units at once, but starts work-groups in order.
        sizes.minimum(work_groups, capabilities.compute_units) if capabilities.ptx else work_groups,
        tracks * threads,
        preamble="\n".join(definitions),
        exact_architecture=any(member.exact_architecture for member in members),
    )
    return replace(kernel, starts=tuple(enumerate(writer.starts)), listed=tuple(writer.listed))


def _tracks(levels: Sequence[Sequence[Member]], local_memory: int, device: Capabilities) -> int:
    """A third costs registers, so only where a level would find no room beside the one before."""
    if not device.ptx:  # nothing else has barriers for a part of a work-group
        return 1
    threads = levels[0][0].work_group_size
    lengths = [sizes.bounds(sizes.total(member.work_groups for member in level))[1] for level in levels]
    is_crowded = any(sum(pair) > RESIDENT * device.compute_units for pair in itertools.pairwise(lengths))
    wanted = max(_MOST_THREADS // threads * is_crowded, RESIDENT)
    return min(wanted, device.local_memory // local_memory, device.max_work_group // threads)


@dataclass(frozen=True)
class _Function:
    """It is called from one place for all its members, so that its code is there once."""

    number: int
    member: Member
    arguments: dict[int, list[str]] = field(default_factory=dict)  # by the member's number

    @property
    def name(self) -> str:
        return f"{self.member.name}{self.number}"

    @property
    def buffers(self) -> Iterator[str]:
        """An expression for each, which depends on the `member`."""
        for options in zip(*self.arguments.values(), strict=True):
            usual, pairs = statistics.mode(options), zip(self.arguments, options, strict=True)
            yield "".join(f"member == {member} ? {own} : " for member, own in pairs if own != usual) + usual


class _ChainWriter(KernelWriter):
    """Each buffer among a launch's arguments costs the host as much as a tenth of a member costs the device.

    So buffers that share a place share an argument, and the weights are listed in a table.
    """

    def __init__(
        self, capabilities: Capabilities, tables: Tables, place_of: Callable[[Buffer], Place]
    ) -> None:
        super().__init__(capabilities, tables)
        self.progress = self.buffer(PROGRESS, written=True)
        self.starts: list[int] = []
        self.listed: list[Buffer] = []
        self._place_of, self._tenants = place_of, dict[Place, Buffer]()

    def next_numbers(self) -> tuple[int, int]:
        """Of the next member's first entry in the table, and of its first report."""
        return len(self.listed), len(self._reports)

    def arguments_of(self, member: Member) -> list[str]:
        first_entry, starts, arguments = len(self.listed), dict(member.starts), []
        for number, buffer in enumerate(member.buffers):
            if buffer.role == "constant":
                pointer = f"WEIGHTS({len(self.listed) - first_entry})"
                self.listed.append(buffer)
            else:
                pointer = self.buffer(self._tenants.setdefault(self._place_of(buffer), buffer), written=True)
            if number in starts:
                pointer += f" + start{len(self.starts)}"
                self.starts.append(starts[number])
            arguments.append(f"(__global {self.stored_type(buffer.dtype)}*){pointer}")
        self._reports += member.reports
        self._reads_sizes |= member.reads_sizes
        return arguments

    def _table_parameters(self) -> list[str]:
        arenas = (f"__global const uchar* restrict arena{number}" for number in range(ARENAS))
        return ["__global const uint* restrict table", *arenas] * bool(self.listed)

    def _start_parameters(self) -> list[str]:
        return [f"int start{number}" for number in range(len(self.starts))]

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return False
