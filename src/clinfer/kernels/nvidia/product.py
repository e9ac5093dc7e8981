"""Half-precision matrix products and convolutions on tensor cores."""

import itertools
import math
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from clinfer.device.capabilities import Capabilities
from clinfer.ir import sizes
from clinfer.ir.dtypes import FLOAT16, FLOAT32, INT32
from clinfer.ir.indexing import is_multiple
from clinfer.ir.sizes import Size
from clinfer.ir.tensor import Tensor, compute
from clinfer.ir.values import Value
from clinfer.kernels.choice import Choice, Costs
from clinfer.kernels.holes import ProductHoles
from clinfer.kernels.writer import Kernel, KernelWriter
from clinfer.schedule.groups import Buffer, Group, Product, count
from clinfer.schedule.target import Matrix

STEP = 64  # the depth of one tile: a row of it fills the 128 bytes that the swizzle spans


def pack(matrix: Matrix) -> Tensor:
    """As local memory holds it: [step][column][depth], 16-byte chunks swizzled, columns in the order of lanes."""
    steps, padded = sizes.ceil_div(matrix.depth, STEP), sizes.round_up(matrix.columns, 32)

    def element(
        batch: Size, step: Size, run: Size, block: Size, lane: Size, odd: Size, chunk: Size, part: Size
    ) -> Value:
        line = lane * 2 + odd
        swizzled = sizes.total((chunk // bit + line // bit) % 2 * bit for bit in (1, 2, 4))  # chunk xor line
        return plain.at(batch, run * 32 + lane * 8 + block * 2 + odd, step * STEP + swizzled * 8 + part)

    plain = compute(
        (matrix.batch, padded, steps * STEP),
        lambda batch, column, depth: matrix.element(batch, depth, column),
        FLOAT16,
    )
    return compute((matrix.batch, steps, padded // 32, 4, 4, 2, 8, 8), element, FLOAT16)


@dataclass(frozen=True)
class _Tiles(Choice):
    warpgroups: ClassVar[bool]
    rows: int
    columns: int
    stages: int
    splits: int  # work-groups that share the depth of one tile
    cached: bool = (
        False  # the left operand goes through the first-level cache, where neighbouring taps find it
    )

    @property
    def warps(self) -> tuple[int, int]:
        """How many lie down and across the tile."""
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.warps)

    @property
    def local_memory(self) -> int:
        return self.stages * (self.rows + self.columns) * 2 * STEP

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        steps = sizes.ceil_div(holes.depth, STEP)
        row_tiles, column_tiles = (
            sizes.ceil_div(holes.rows, self.rows),
            sizes.ceil_div(holes.columns, self.columns),
        )
        tiles, padded = holes.batches * row_tiles * column_tiles, sizes.round_up(holes.columns, 32)
        down, across = self.warps
        names = asdict(self)
        if self.splits > 1:
            shares = Buffer("scratch", FLOAT32, tiles * self.splits * self.rows * self.columns)
            arrivals = Buffer("counters", INT32, tiles)
            names |= {
                "shares": writer.buffer(shares, written=True),
                "arrivals": writer.buffer(arrivals, written=True),
            }
        body = writer.render(
            "nvidia/product.cl",
            **names,
            holes=holes,
            warpgroups=self.warpgroups,
            # With stages to spare, one step's products may still be running when the next step starts.
            lag=int(self.warpgroups and self.stages >= 4),
            resident=steps == self.stages * self.splits,
            threads=self.threads,
            warps_down=down,
            bands=self.rows // (16 * down),
            warp_columns=self.columns // across,
            runs=[f"run{run}" for run in range(self.columns // across // 32)],
            steps=steps,
            quarters=min(4, sizes.ceil_div(holes.depth, 16)) if isinstance(holes.depth, int) else 4,
            row_tiles=row_tiles,
            column_tiles=column_tiles,
            padded_columns=padded,
            uniform_taps=is_multiple(holes.channels, STEP),
            reuses_rows=self.cached,
            whole_steps=is_multiple(holes.depth, STEP),
            whole_panels=is_multiple(padded, self.columns),
            whole_tiles=is_multiple(holes.rows, self.rows),
        )
        return writer.finish(
            "tensor_product",
            body,
            tiles * self.splits,
            self.threads,
            local_memory=self.local_memory,
            exact_architecture=self.warpgroups,
        )

    def cost(self, batches: int, rows: int, columns: int, depth: int, capabilities: Capabilities) -> float:
        """In clock cycles."""
        tiles = batches * math.ceil(rows / self.rows) * math.ceil(columns / self.columns)
        waves = math.ceil(tiles * self.splits / capabilities.compute_units)
        steps = math.ceil(math.ceil(depth / STEP) / self.splits)
        registers = self.rows * self.columns + 56 * self.threads
        resident = max(
            1, min(waves, 65536 // registers, capabilities.local_memory // (self.local_memory + 1024))
        )
        arithmetic = self.rows * self.columns * min(depth, STEP) / (1900 if self.warpgroups else 1200)
        busy = max(arithmetic, (self.rows + self.columns) * 2 * min(depth, STEP) / 44)
        in_flight = (
            self.stages if steps <= self.stages else self.stages - 1 - (self.warpgroups and self.stages >= 4)
        )
        alone = max(busy, 900 / in_flight) + 60
        finish = self.rows * self.columns / 12
        joining = (self.splits > 1) * (2500 + (self.splits + 1) * self.rows * self.columns / 12)
        crowded = waves * (steps * busy + finish * 0.6 + joining / 4)
        return (
            max(crowded, math.ceil(waves / resident) * (steps * alone + finish + 1500 + joining))
            + 0.1 * crowded
            + 3000
        )


@dataclass(frozen=True)
class WarpTiles(_Tiles):
    variant = "nvidia-mma"
    warpgroups = False

    @property
    def warps(self) -> tuple[int, int]:
        across = 2 if self.columns % 64 == 0 else 1
        return (
            4 if self.rows * self.columns > 128 * 128 or across == 1 else 2
        ) if self.rows > 32 else 2, across


@dataclass(frozen=True)
class WarpgroupTiles(_Tiles):
    variant = "nvidia-wgmma"
    warpgroups = True

    @property
    def warps(self) -> tuple[int, int]:
        return min(self.rows // 16, 8), 1


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    product = group.core
    assert isinstance(product, Product)
    batches, columns, depth = (
        sizes.estimate(count(axes)) for axes in (product.batch, product.columns, product.inner)
    )
    rows, steps = max(work // batches, 1), math.ceil(depth / STEP)
    known_depth = isinstance(count(product.inner), int)
    known_columns = sizes.is_static([count(product.columns)])
    kinds: list[tuple[type[_Tiles], tuple[int, ...]]] = [(WarpTiles, (32, 64, 128))]
    kinds += [(WarpgroupTiles, (64, 128, 256))] * capabilities.warpgroup_mma
    costs: Costs = {}
    for kind, heights in kinds:
        widths = [
            size
            for size in (32, 64, 96, 128, 192, 256)
            if size < columns + 32 or (size < 2 * columns and size % 64 == 0)
        ]
        for height, width, splits in itertools.product(heights, widths, (1, 2, 3, 4, 6, 8)):
            tiles = batches * math.ceil(rows / height) * math.ceil(columns / width)
            may_split = (
                known_depth
                and known_columns
                and steps >= 3 * splits
                and tiles * splits <= 2 * capabilities.compute_units
            )
            if height * width > (128 * 256 if kind.warpgroups else 128 * 128) or (
                splits > 1 and not may_split
            ):
                continue
            own = math.ceil(steps / splits)
            exact = [own] * (known_depth and own * splits == steps and own <= 12)
            for stages in {
                *exact,
                *(number for number in (2, 3, 4, 5, 6, 8) if number < own or (number == 2 and not exact)),
            }:
                choice = kind(height, width, stages, splits)
                if choice.local_memory <= capabilities.local_memory:
                    costs[choice] = choice.cost(batches, rows, columns, depth, capabilities)
                    if len(product.inner) > 1:
                        costs[replace(choice, cached=True)] = costs[choice] * 1.01
    return costs
