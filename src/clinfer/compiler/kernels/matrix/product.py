"""Matrix products and convolutions of halves or bytes on a matrix unit."""

import functools
import itertools
import math
from dataclasses import asdict, dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import registers
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.dots import centred
from clinfer.compiler.kernels.gpu.occupancy import Problem
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.matrix.instruction import Instruction
from clinfer.compiler.kernels.matrix.units import Unit, unit_of
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.groups import Group
from clinfer.compiler.schedule.target import Matrix
from clinfer.device.capabilities import Capabilities

_CHUNKS = 4  # of 16 bytes, that a subgroup takes of a row in one step
_MOST_LOCAL_MEMORY = 24 << 10  # so that several work-groups share a unit, and hide each other's barriers


def pack(matrix: Matrix, unit: Unit, format: Format) -> Tensor:
    """[block of the depth][block of columns][lane]: each lane's operand is one load."""

    def element(batch: Size, deep: Size, across: Size, lane: Size, part: Size) -> Value:
        column, depth = unit.weight(lane, part)
        return matrix.element(batch, deep * unit.k + depth, across * unit.m + column)

    blocks = sizes.ceil_div(matrix.depth, unit.k), sizes.ceil_div(matrix.columns, unit.m)
    return compute((matrix.batch, *blocks, unit.owners, unit.a_length), element, format.right)


@dataclass(frozen=True)
class UnitTiles(Choice):
    variant = "matrix-product"
    rows: int  # of a subgroup
    columns: int
    down: int  # subgroups in a work-group
    across: int
    slices: int
    ahead: int  # blocks of weights that are on their way

    def threads(self, unit: Unit) -> int:
        return unit.lanes * self.down * self.across * self.slices

    def chunks(self, unit: Unit) -> int:
        """Of a row, in one step."""
        return self.slices * _CHUNKS

    def left_loads(self, unit: Unit) -> int:
        return math.ceil(self.rows * self.down * self.chunks(unit) / self.threads(unit))

    def local_memory(self, unit: Unit) -> int:
        shares = 4 * self.slices * self.rows * self.down * self.columns * self.across * (self.slices > 1)
        return max(2 * 16 * self.rows * self.down * (self.chunks(unit) + 1), shares)

    def registers(self, unit: Unit) -> int:
        """Its sums, its weights, two blocks of rows, and the next chunks with their addresses."""
        weights = self.ahead * self.columns // unit.m * unit.a_length // unit.per_word
        return (
            self.rows * self.columns // unit.lanes
            + weights
            + 2 * unit.b_length // unit.per_word
            + 8 * self.left_loads(unit)
            + 16
            # Intel's operands must be whole runs of registers.
            + (20 + 5 * self.left_loads(unit)) * unit.has_lane_choice
        )

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes, unit = ProductHoles(writer, group), _unit_for(Problem.of(group, writer.capabilities, 1))
        instruction, step = (
            Instruction(writer, unit, self.threads(unit)),
            self.chunks(unit) * 4 * unit.per_word,
        )
        row_tiles = sizes.ceil_div(holes.rows, self.rows * self.down)
        column_tiles = sizes.ceil_div(holes.columns, self.columns * self.across)
        body = writer.render(
            "matrix/product.cl",
            **asdict(self),
            holes=holes,
            unit=unit,
            instruction=instruction,
            threads=self.threads(unit),
            blocks=_CHUNKS * 4 * unit.per_word // unit.k,
            centred=functools.partial(centred, centre=unit.signed_only),
            chunks=self.chunks(unit),
            left_loads=self.left_loads(unit),
            local_memory=self.local_memory(unit),
            row_tiles=row_tiles,
            column_tiles=column_tiles,
            depth_blocks=sizes.ceil_div(holes.depth, unit.k),
            column_blocks=sizes.ceil_div(holes.columns, unit.m),
            steps=sizes.ceil_div(holes.depth, step),
            whole_steps=is_multiple(holes.depth, step) and not sizes.symbols_of(holes.depth),
            each_sum=[
                [f"sums[{i}][{j}]"] for i in range(self.rows // unit.n) for j in range(self.columns // unit.m)
            ],
        )
        groups = holes.batches * row_tiles * column_tiles
        return writer.finish("product", body, groups, self.threads(unit), preamble=instruction.preamble())

    def cost(self, problem: Problem, unit: Unit) -> float:
        """From published rates of one compute unit, in microseconds. No timing has confirmed it."""
        rows, columns = self.rows * self.down, self.columns * self.across
        depth = self.chunks(unit) * 8  # in halves, for each of which a unit takes two bytes
        arithmetic = rows * columns * depth / 1.2e6
        from_cache = 2 * depth * (rows + columns * self.down) / 1.2e5
        from_local = 2 * depth * rows * (self.across * unit.copies + 1) / 3e5
        step = max(arithmetic, from_cache, from_local) + 0.25 * (arithmetic + from_cache + from_local)
        steps, finish = math.ceil(2 * problem.words / depth), rows * columns / 1e4 * (0.5 + 0.2 * self.slices)
        crowd = max(1.0, 128 / self.threads(unit))
        resident = min(65536 / self.local_memory(unit), 512 / self.threads(unit))
        alone = steps * math.hypot(step * crowd, 0.6 / self.ahead) + finish * crowd + 0.7
        return problem.time(problem.tiles(rows, columns), resident, steps * step + finish + 0.05, alone)


@functools.cache
def _fitting(unit: Unit, room: int, max_work_group: int) -> list[UnitTiles]:
    shapes = itertools.product(
        (8, 16, 32, 64), (8, 16, 32, 64), (1, 2, 4, 8), (1, 2, 4, 8, 16), (1, 4, 8), (2, 1)
    )
    return [
        tiles
        for tiles in itertools.starmap(UnitTiles, shapes)
        if tiles.rows >= unit.n
        and tiles.columns >= unit.m
        and (tiles.slices == 1 or tiles.down == 1)
        and 64 <= tiles.threads(unit) <= min(max_work_group, 256)
        and tiles.registers(unit) <= room
        and tiles.local_memory(unit) <= _MOST_LOCAL_MEMORY
    ]


def _unit_for(problem: Problem) -> Unit:
    return unit_of(problem.capabilities.matrix_unit, problem.item_size == 1)


def registers_of(unit: Unit, device: Capabilities) -> int:
    """A record counts them at its own size of subgroup."""
    return registers.for_products(device) * (device.subgroup_size or unit.lanes) // unit.lanes


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    return dict(_costs(Problem.of(group, capabilities, work)))


@functools.lru_cache(1024)  # layers repeat
def _costs(problem: Problem) -> Costs:
    device = problem.capabilities
    unit = _unit_for(problem)
    options = _fitting(unit, registers_of(unit, device), device.max_work_group)
    return {tiles: tiles.cost(problem, unit) for tiles in options}
