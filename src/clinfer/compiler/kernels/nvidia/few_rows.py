"""A few rows times halves or codes, on tensor cores, at the speed at which the weights can be read."""

import itertools
import math
from dataclasses import asdict, dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.gpu.loops import stage_rows
from clinfer.compiler.kernels.gpu.occupancy import REGISTERS, Problem, soft_maximum
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group
from clinfer.device.capabilities import Capabilities

_FEW_ROWS = 32
_MOST_REGISTERS = 200


@dataclass(frozen=True)
class FewRows(Choice):
    variant = "nvidia-few-rows"
    rows: int
    columns: int
    warps: int
    ahead: int

    @property
    def local_memory(self) -> int:
        return 4 * self.warps * self.rows * (self.columns + 4)

    @property
    def left_ahead(self) -> int:
        return min(self.ahead, 16 // self.rows)

    def registers(self, bits: int) -> int:
        each_turn = self.columns // 8 * (bits + 2 if bits else 16)
        return self.ahead * each_turn + 2 * self.rows * self.left_ahead + self.rows * self.columns // 16 + 28

    def as_member(self, threads: int) -> Choice | None:
        return self if 32 * self.warps == threads else None

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        row_tiles, writer.is_rough = sizes.ceil_div(holes.rows, self.rows), True
        prologue = holes.product.prologue
        pitch = (int(holes.depth) // 8 | 1) if prologue else 0  # odd, which spreads the rows over the banks
        if not holes.product.format.bits:  # asking for many codes at once only holds up their first reads
            writer.streamed.add(holes.product.packed.source)
        body = writer.render(
            "nvidia/few_rows.cl",
            **asdict(self),
            holes=holes,
            row_tiles=row_tiles,
            staged_pitch=pitch,
            left_ahead=self.left_ahead,
            staging=lambda: prologue and stage_rows(writer, prologue, 32 * self.warps, self.rows, pitch),
            local_memory=self.local_memory,
            padded_columns=sizes.round_up(holes.columns, 32),
        )
        groups = row_tiles * sizes.ceil_div(holes.columns, self.columns)
        return writer.finish("tensor_product", body, groups, 32 * self.warps)

    def cost(self, problem: Problem) -> float:
        """In microseconds. A turn is 128 weights of each column."""
        turns, bits = math.ceil(problem.depth / 128 / self.warps), problem.bits or 16
        reading = self.columns * 3.5e-4 * bits + 2e-3 * min(self.rows, problem.rows)
        working = self.columns * (7e-4 * bool(problem.bits) + 3e-5 * self.rows)
        busy = self.warps * (turns * soft_maximum(reading, working) + 0.02)
        alone = math.ceil(turns / self.ahead) * 1.2 + turns * working * 6 + 0.8
        staging = problem.is_staged * min(self.rows, problem.rows) * 0.5
        busy, alone = busy + staging / 4, alone + staging
        resident = REGISTERS / (32 * self.warps * self.registers(problem.bits))
        return problem.time(problem.tiles(self.rows, self.columns), resident, busy, alone)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    problem = Problem.of(group, capabilities, work)
    if not problem.is_one_matrix or problem.item_size != 2 or work > _FEW_ROWS:
        return {}
    shapes = itertools.product((8, 16) if work > 8 else (8,), (16, 32, 64), (4, 8), (1, 2, 4))
    return {
        tiles: tiles.cost(problem)
        for tiles in itertools.starmap(FewRows, shapes)
        if tiles.local_memory + problem.is_staged * (tiles.rows * (2 * problem.depth + 16) + 2048)
        <= capabilities.local_memory
        and 32 * tiles.warps <= capabilities.max_work_group
        and tiles.registers(problem.bits) <= _MOST_REGISTERS
        and (tiles.ahead == 1 or tiles.ahead * tiles.warps * 128 <= problem.depth)
    }
