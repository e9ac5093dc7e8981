"""Attention for a few queries over a few keys, on a CPU."""

import math
from dataclasses import dataclass

from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels.choice import Choice, Costs, ranked
from clinfer.compiler.kernels.holes import AttentionHoles
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group
from clinfer.device.capabilities import Capabilities


@dataclass(frozen=True)
class FeatureLanes(Choice):
    variant = "cpu-few-queries"
    width: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = AttentionHoles(writer, group)
        vectors = widest_dividing(holes.columns // self.width, writer.capabilities.vector_registers // 8)
        rows = math.ceil(int(holes.rows) / math.ceil(int(holes.rows) / 5))
        body = writer.render(
            "cpu/few_queries.cl", holes=holes, width=self.width, tile_rows=rows, tile_vectors=vectors
        )
        return writer.finish("attention", body, holes.batches, 1)


def feature_lanes(attention: Attention, capabilities: Capabilities) -> int:
    features = attention.depth, attention.axes[-1]
    return min(widest_dividing(axis.extent, capabilities.vector_width) for axis in features)


def choices(group: Group, capabilities: Capabilities) -> Costs:
    attention = group.core
    assert isinstance(attention, Attention)
    width = feature_lanes(attention, capabilities)
    return ranked([FeatureLanes(width)] if AttentionHoles.has_few_queries(attention) and width >= 4 else [])
