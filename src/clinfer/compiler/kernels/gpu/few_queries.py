"""Attention for a few queries over a few keys, on any GPU. It is short enough to be all waiting."""

from dataclasses import dataclass

from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels import registers
from clinfer.compiler.kernels.choice import Choice, Costs, ranked
from clinfer.compiler.kernels.holes import AttentionHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group
from clinfer.device.capabilities import Capabilities


@dataclass(frozen=True)
class FewQueries(Choice):
    variant = "gpu-few-queries"
    threads: int

    def as_member(self, threads: int) -> Choice:
        return FewQueries(threads)

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes, preamble = AttentionHoles(writer, group), registers.at_most_full_width(writer.capabilities)
        body = writer.render("gpu/few_queries.cl", holes=holes, threads=self.threads)
        return writer.finish("attention", body, holes.batches, self.threads, preamble=preamble)


def choices(group: Group, capabilities: Capabilities) -> Costs:
    attention = group.core
    assert isinstance(attention, Attention)
    rows, features, keys, depth = (
        axis.extent for axis in (*attention.axes[-2:], attention.keys, attention.depth)
    )
    if not (AttentionHoles.has_few_queries(attention) and is_multiple(depth, 8) and is_multiple(features, 8)):
        return {}
    fits = 4 * (rows * (depth + 2 * keys + 9) + keys * features) + 320 <= capabilities.local_memory
    return ranked(
        [FewQueries(threads) for threads in (128, 64) if fits and threads <= capabilities.max_work_group]
    )
