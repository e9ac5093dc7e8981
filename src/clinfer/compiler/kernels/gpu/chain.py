"""Several short kernels as one launch, since a launch costs the host more than each costs the device.

The members' work-groups are numbered one after another. Each waits until those of the earlier members have
finished, and may fetch its weights meanwhile. A work-group waits only for ones with lower numbers, so nothing
need be resident at once: it is enough that the device starts work-groups in order. A probe checks
that, but nobody promises it, so a wait that runs out ends the model's use of chains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, Tables
from clinfer.compiler.schedule.groups import Buffer
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.precautions import CHAIN, Precautions, Report

_NAME = "MEMBER"
_MOST_PREFETCHED = 10 << 20  # bytes; a larger buffer may be a table, of which a few rows are read
PROGRESS = Buffer("progress", np.dtype(np.uint32), 1)
STALL = Report("stall", "", Precautions(avoided=(CHAIN,)))


@dataclass(frozen=True)
class Member(Kernel):
    """Its source is one function."""

    definitions: tuple[str, ...] = ()


class MemberWriter(KernelWriter):
    chained = True
    _awaits = False

    def await_inputs(self) -> str:
        self._awaits = True
        return f"{self.helper('await_groups', 'uint')}(progress, earlier_groups, nearly, status, stall);"

    def local(self, c_type: str, name: str, length: int, nbytes: int, alignment: int = 0) -> str:
        start = -(-self._local_bytes // max(alignment, 64)) * max(alignment, 64)
        self._local_bytes = start + nbytes
        return f"__local {c_type}* const {name} = (__local {c_type}*)(chain_memory + {start});"

    def finish(
        self, name: str, body: str, work_groups: Size, work_group_size: int, *,
        preamble: str = "", local_memory: int = 0, exact_architecture: bool = False, turn: Size | None = None,
    ) -> Member:  # fmt: skip
        body = (
            self._with_closing(body)
            .replace("get_group_id(0)", "member_group")
            .replace("get_global_id(0)", f"(member_group * {work_group_size} + get_local_id(0))")
        )
        opening = [
            *self._prefetches(work_groups, work_group_size),
            *([] if self._awaits else [self.await_inputs()]),
        ]
        parameters = [*self._parameters(), "__local uchar* chain_memory", "__global uint* progress"]
        parameters += [
            "const int member_group",
            "const int earlier_groups",
            "const int nearly",
            "const int stall",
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
        """Together the member's work-groups bring its weights into the cache."""
        return [
            f"{self.helper('prefetch_lines', 'uchar')}((__global const uchar*){label}, "
            f"{min(nbytes, _MOST_PREFETCHED)}, member_group * {threads} + get_local_id(0), "
            f"{self.size(work_groups * threads)});"
            for buffer, label in self._buffers.items()
            if buffer.role == "constant"
            and self.capabilities.ptx
            and (nbytes := int(buffer.size) * buffer.dtype.itemsize)
            <= (1 << 31 if buffer in self.streamed else _MOST_PREFETCHED)
        ]

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return buffer.role == "constant"  # other work-groups write the rest while this one waits


def write_chain(members: Sequence[Member], capabilities: Capabilities, tables: Tables) -> Kernel:
    writer = _ChainWriter(capabilities, tables, members)
    functions: dict[str, str] = {}
    branches, bounds = [], ["0", "0"]
    groups: Size = 0
    wait = writer.helper("await_groups", "uint")
    stall = writer.word_of(STALL)
    for member in members:
        function = functions.setdefault(member.source, f"{member.name}{len(functions)}")
        real = writer.size(groups + member.work_groups)
        # With a work-group of each member on every unit, no unit comes to have two that work at once.
        groups += sizes.round_up(member.work_groups, capabilities.compute_units)
        nearly, first, end = *bounds[-2:], writer.size(groups)
        arguments = [writer.buffer(buffer, written=buffer in member.written) for buffer in member.buffers]
        for number, start in member.starts:
            arguments[number] += f" + {writer.start(start)}"
        arguments += ["sizes"] * member.reads_sizes + ["status", *writer.adopt(member.reports)]
        arguments += ["chain_memory", writer.progress, f"group - {first}", first, nearly, stall]
        branches.append(f"if (group < {real}) {function}({', '.join(arguments)});")
        branches += [f"if (group < {end}) {wait}({writer.progress}, {first}, {nearly}, status, {stall});"] * (
            end != real
        )
        bounds.append(end)
    nbytes = max(*(member.local_memory for member in members), 16)
    body = [
        "// Each range of work-groups runs one member, once all the earlier work-groups have finished.",
        writer.local("uchar", "chain_memory", nbytes, nbytes, 1024),
        "const int group = get_group_id(0);",
        "\nelse ".join(branches),
        f"{writer.helper('finish_group', 'uint')}({writer.progress}, {bounds[-1]});",
    ]
    own = writer._definitions()
    definitions = [
        *dict.fromkeys(text for member in members for text in member.definitions if text not in own),
        *(source.replace(_NAME, name, 1) for source, name in functions.items()),
    ]
    kernel = writer.finish(
        "chain",
        "\n".join(body),
        groups,
        members[0].work_group_size,
        preamble="\n".join(definitions),
        exact_architecture=any(member.exact_architecture for member in members),
    )
    return replace(kernel, starts=tuple(enumerate(writer.starts)))


class _ChainWriter(KernelWriter):
    def __init__(self, capabilities: Capabilities, tables: Tables, members: Sequence[Member]) -> None:
        super().__init__(capabilities, tables)
        self.progress = self.buffer(PROGRESS, written=True)
        self._reads_sizes = any(member.reads_sizes for member in members)
        self.starts: list[int] = []

    def start(self, element: int) -> str:
        """A parameter that has this value."""
        self.starts.append(element)
        return f"start{len(self.starts)}"

    def _start_parameters(self) -> list[str]:
        return [f"int start{number + 1}" for number in range(len(self.starts))]

    def adopt(self, reports: Sequence[Report]) -> list[str]:
        """The argument that numbers a member's reports, if it has any."""
        first = f"first_report + {len(self._reports)}"
        self._reports += reports
        return [first] * bool(reports)

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return buffer not in self._written
