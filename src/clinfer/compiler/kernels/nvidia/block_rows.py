"""A few rows times weights in blocks, on tensor cores, at the speed at which the codes can be read."""

import itertools
import math
from dataclasses import asdict, dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.gpu.occupancy import Problem
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group
from clinfer.device.capabilities import Capabilities

_FEW_ROWS = 32


@dataclass(frozen=True)
class BlockRows(Choice):
    variant = "nvidia-block-rows"
    rows: int
    columns: int
    warps: int

    @property
    def local_memory(self) -> int:
        return 4 * self.warps * self.rows * (self.columns + 4)

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        row_tiles, writer.is_rough = sizes.ceil_div(holes.rows, self.rows), True
        body = writer.render(
            "nvidia/block_rows.cl",
            **asdict(self),
            holes=holes,
            row_tiles=row_tiles,
            local_memory=self.local_memory,
            padded_columns=sizes.round_up(holes.columns, 32),
        )
        groups = row_tiles * sizes.ceil_div(holes.columns, self.columns)
        return writer.finish("tensor_product", body, groups, 32 * self.warps)

    def cost(self, problem: Problem) -> float:
        """In microseconds. A turn is 128 weights of each column."""
        turns = math.ceil(problem.depth / 128 / self.warps)
        turn = self.columns * (6e-4 * problem.bits + 3e-5 * self.rows) + 3e-3 * min(self.rows, problem.rows)
        busy, resident = (
            self.warps * (turns * turn + 0.01),
            65536 / (32 * self.warps * (60 + 2 * self.columns)),
        )
        return problem.time(problem.tiles(self.rows, self.columns), resident, busy, 0.5 * turns + 1)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    problem = Problem.of(group, capabilities, work)
    if not problem.bits or work > _FEW_ROWS:
        return {}
    shapes = itertools.product((8, 16), (16, 32, 64), (4, 8, 16))
    return {
        tiles: tiles.cost(problem)
        for tiles in itertools.starmap(BlockRows, shapes)
        if tiles.local_memory <= capabilities.local_memory
        and tiles.columns * tiles.warps * max(problem.bits, 4) <= 2048
    }
