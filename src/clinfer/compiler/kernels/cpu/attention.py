"""Attention on a CPU."""

import math
from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.cpu.few_queries import feature_lanes
from clinfer.compiler.kernels.cpu.masks import MaskedHoles
from clinfer.compiler.kernels.holes import AttentionHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group
from clinfer.device.capabilities import Capabilities


@dataclass(frozen=True)
class QueryLanes(Choice):
    variant = "cpu-attention"
    vectors: int  # of queries, for one work-item
    tile: int  # keys, or features, whose sums are in registers together

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes, width = MaskedHoles(writer, group), writer.capabilities.vector_width
        strips = sizes.ceil_div(holes.rows, width * self.vectors)
        body = writer.render(
            "cpu/attention.cl",
            holes=holes,
            width=width,
            vectors=self.vectors,
            tile=self.tile,
            block=sizes.round_up(64, math.lcm(self.tile, width if holes.planes else 1)),
            strips=strips,
            padded_features=sizes.round_up(holes.columns, self.tile),
        )
        return writer.finish("attention", body, holes.batches * strips, 1)


@dataclass(frozen=True)
class OneQuery(Choice):
    variant = "cpu-one-query"
    width: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = AttentionHoles(writer, group)
        body = writer.render("cpu/one_query.cl", holes=holes, width=self.width)
        return writer.finish("attention", body, holes.batches * holes.rows, 1)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    """`work` is the number of queries."""
    tiles = {1: 8, 2: 8, 3: 8, 4: 4} if capabilities.vector_registers >= 32 else {1: 8, 2: 6, 3: 4}
    costs: Costs = {
        QueryLanes(vectors, tile): sizes.round_up(work, vectors * capabilities.vector_width)
        * (1 + 0.5 / vectors**2)
        for vectors, tile in tiles.items()
    }
    assert isinstance(group.core, Attention)
    if (width := feature_lanes(group.core, capabilities)) >= 4:
        costs[OneQuery(width)] = 4 * work * capabilities.vector_width / width
    return costs
