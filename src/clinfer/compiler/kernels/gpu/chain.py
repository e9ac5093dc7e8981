"""Several short kernels as one launch, since a launch costs the host more than each costs the device.

The links' work-groups are numbered one after another. Each waits until all those of the earlier links have
finished, and may fetch its weights meanwhile. A work-group waits only for ones with lower numbers, so nothing
need be resident at once: it is enough that the device starts work-groups in order. A probe checks
that, but nobody promises it, so a wait that runs out ends the model's use of chains.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, Tables
from clinfer.compiler.schedule.groups import Buffer
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.precautions import CHAIN, Precautions, Report

_NAME = "LINK"
_MOST_PREFETCHED = 10 << 20  # bytes; what is larger is a table, of which a few rows are read
PROGRESS = Buffer("progress", np.dtype(np.uint32), 1)


@dataclass(frozen=True)
class Link(Kernel):
    """Its source is one function."""

    definitions: tuple[str, ...] = ()
    written: frozenset[Buffer] = frozenset()


class LinkWriter(KernelWriter):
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
        preamble: str = "", local_memory: int = 0, exact_architecture: bool = False,
    ) -> Link:  # fmt: skip
        body = (
            self._with_overflow_check(body)
            .replace("get_group_id(0)", "link_group")
            .replace("get_global_id(0)", f"(link_group * {work_group_size} + get_local_id(0))")
        )
        opening = [
            *self._prefetches(work_groups, work_group_size),
            *([] if self._awaits else [self.await_inputs()]),
        ]
        parameters = [*self._parameters(), "__local uchar* chain_memory", "__global uint* progress"]
        parameters += [
            "const int link_group",
            "const int earlier_groups",
            "const int nearly",
            "const int stall",
        ]
        heading = f"__attribute__((always_inline)) void {_NAME}({', '.join(parameters)})"
        return Link(
            name,
            self._function(heading, body, opening),
            tuple(self._buffers),
            self._reads_sizes,
            tuple(self._reports),
            work_groups,
            work_group_size,
            self._local_bytes,
            exact_architecture,
            (*self._definitions(), preamble),
            frozenset(self._written),
        )

    def _prefetches(self, work_groups: Size, threads: int) -> list[str]:
        """Together the link's work-groups bring its weights into the cache."""
        return [
            f"{self.helper('prefetch_lines', 'uchar')}((__global const uchar*){label}, {nbytes}, "
            f"link_group * {threads} + get_local_id(0), {self.size(work_groups * threads)});"
            for buffer, label in self._buffers.items()
            if buffer.role == "constant"
            and self.capabilities.ptx
            and (nbytes := int(buffer.size) * buffer.dtype.itemsize) <= _MOST_PREFETCHED
        ]

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return buffer.role == "constant"  # other work-groups write the rest while this one waits


def write_chain(links: Sequence[Link], capabilities: Capabilities, tables: Tables) -> Kernel:
    writer = _ChainWriter(capabilities, tables, links)
    functions: dict[str, str] = {}
    branches, bounds = [], ["0", "0"]
    groups: Size = 0
    wait = writer.helper("await_groups", "uint")
    stall = writer.word_of(Report("stall", "", Precautions(avoided=(CHAIN,))))
    for link in links:
        function = functions.setdefault(link.source, f"{link.name}{len(functions)}")
        real = writer.size(groups + link.work_groups)
        # With a work-group of each link on every unit, no unit comes to have two that work at once.
        groups += sizes.round_up(link.work_groups, capabilities.compute_units)
        nearly, first, end = *bounds[-2:], writer.size(groups)
        arguments = [writer.buffer(buffer, written=buffer in link.written) for buffer in link.buffers]
        arguments += ["sizes"] * link.reads_sizes + ["status", *writer.adopt(link.reports)]
        arguments += ["chain_memory", writer.progress, f"group - {first}", first, nearly, stall]
        branches.append(f"if (group < {real}) {function}({', '.join(arguments)});")
        branches += [f"if (group < {end}) {wait}({writer.progress}, {first}, {nearly}, status, {stall});"] * (
            end != real
        )
        bounds.append(end)
    nbytes = max(*(link.local_memory for link in links), 16)
    body = [
        "// Each range of work-groups runs one link, once all the earlier work-groups have finished.",
        writer.local("uchar", "chain_memory", nbytes, nbytes, 1024),
        "const int group = get_group_id(0);",
        "\nelse ".join(branches),
        f"{writer.helper('finish_group', 'uint')}({writer.progress}, {bounds[-1]});",
    ]
    own = writer._definitions()
    definitions = [
        *dict.fromkeys(text for link in links for text in link.definitions if text not in own),
        *(source.replace(_NAME, name, 1) for source, name in functions.items()),
    ]
    return writer.finish(
        "chain",
        "\n".join(body),
        groups,
        links[0].work_group_size,
        preamble="\n".join(definitions),
        exact_architecture=any(link.exact_architecture for link in links),
    )


class _ChainWriter(KernelWriter):
    def __init__(self, capabilities: Capabilities, tables: Tables, links: Sequence[Link]) -> None:
        super().__init__(capabilities, tables)
        self.progress = self.buffer(PROGRESS, written=True)
        self._reads_sizes = any(link.reads_sizes for link in links)

    def adopt(self, reports: Sequence[Report]) -> list[str]:
        """The argument that numbers a link's reports, if it has any."""
        first = f"first_report + {len(self._reports)}"
        self._reports += reports
        return [first] * bool(reports)

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return buffer not in self._written
