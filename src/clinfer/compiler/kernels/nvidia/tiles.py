"""The kinds of tiles in which tensor cores multiply, and how each one's kernel is written."""

import functools
import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT32, INT32
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.gpu.occupancy import REGISTERS, Problem
from clinfer.compiler.kernels.halos import Halo, strip_for
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.nvidia.tiling import Tiling
from clinfer.compiler.kernels.patches import Patches
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Buffer, Group

_CACHED_WEIGHTS = 8 << 20  # bytes that stay in the cache while the rows stream past
_FEW_SUMS = 32  # of a work-item, which leave room for what its epilogue reads
_TABLES = 2  # an epilogue's rows of floats that a mapped tile keeps in local memory
_MAP_BYTES = 128


@dataclass(frozen=True)
class Tiles(Tiling):
    template: ClassVar[str] = "nvidia/product.cl"

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        patches = Patches.of(writer, group, self.rows, self.columns)
        halo = Halo(writer, group, self.rows) if isinstance(self, HaloTiles) else None
        holes = ProductHoles(writer, patches.product if patches else halo.group if halo else group)
        per_chunk = 16 // holes.product.format.left.itemsize
        step = 8 * per_chunk
        steps = sizes.ceil_div(holes.depth, step)
        row_tiles, column_tiles = (
            sizes.ceil_div(holes.rows, self.rows),
            sizes.ceil_div(holes.columns, self.columns),
        )
        tiles, padded = holes.batches * row_tiles * column_tiles, sizes.round_up(holes.columns, 32)
        down, across = self.warps
        capabilities = writer.capabilities
        resident = self.resident(problem := Problem.of(group, capabilities, 1))
        resident_groups = self._groups(tiles, resident * capabilities.compute_units) * self.persistent
        band = math.isqrt(resident * capabilities.compute_units * self.columns // self.rows)
        all_in_stages = steps == self.stages * self.splits and not self.persistent
        is_wide, writer.is_rough = down > 4 and self.columns >= 128, True
        names = asdict(self)
        if self.splits > 1:
            shares = Buffer("scratch", FLOAT32, tiles * self.splits * self.rows * self.columns)
            arrivals = Buffer("counters", INT32, tiles)
            names |= {
                "shares": writer.buffer(shares, written=True),
                "arrivals": writer.buffer(arrivals, written=True),
            }
        write_body = functools.partial(
            writer.render,
            self.template,
            **names,
            holes=holes,
            format=holes.product.format,
            per_chunk=per_chunk,
            warpgroups=self.warpgroups,
            lag=self.lag,
            first_step_clears=self.warpgroups and sizes.bounds(steps)[0] > 0,
            most_registers=self.warpgroups
            and not writer.chained
            and REGISTERS // (resident * self.threads) // 8 * 8 % 256,
            band=band
            if sizes.estimate(holes.columns * holes.depth) * 16 // per_chunk > _CACHED_WEIGHTS
            else 1,
            resident_groups=resident_groups,
            tile_count=tiles,
            chained=writer.chained,
            # A narrowing layer reads what a widening one has just written, whose end is still in the cache.
            backwards=not writer.chained and sizes.estimate(holes.channels) > sizes.estimate(holes.columns),
            patches=patches,
            halo=halo,
            all_in_stages=all_in_stages,
            bulk=self.warpgroups and is_wide and not (all_in_stages or problem.bits or writer.chained),
            local_memory=self.local_memory(problem),
            fetches_epilogue=self.splits == 1 and self.rows * self.columns <= _FEW_SUMS * self.threads,
            threads=self.threads,
            copiers=self.threads,
            warps_down=down,
            bands=self.rows // (16 * down),
            warp_columns=self.columns // across,
            runs=[f"run{run}" for run in range(self.columns // across // 32)],
            steps=steps,
            quarters=min(4, sizes.ceil_div(holes.depth, 2 * per_chunk))
            if isinstance(holes.depth, int)
            else 4,
            row_tiles=row_tiles,
            column_tiles=column_tiles,
            padded_columns=padded,
            uniform_taps=is_multiple(holes.channels, step),
            reuses_rows=self.cached,
            whole_steps=is_multiple(holes.depth, step),
            whole_panels=is_multiple(padded, self.columns),
            whole_tiles=is_multiple(holes.rows, self.rows),
        )
        return writer.finish(
            "tensor_product",
            write_body(**self._own_names(writer, holes, resident_groups)),
            sizes.minimum(tiles, resident_groups) if self.persistent else tiles * self.splits,
            self.threads,
            exact_architecture=self.warpgroups,
        )

    def _groups(self, tiles: Size, most: int) -> int:
        """How many work-groups stay, of the most that fit at once."""
        return most

    def _own_names(self, writer: KernelWriter, holes: ProductHoles, groups: int) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class WarpTiles(Tiles):
    variant = "nvidia-mma"
    warpgroups = False

    @property
    def warps(self) -> tuple[int, int]:
        across = 2 if self.columns % 64 == 0 else 1
        return 4 if self.rows > 32 and across == 1 else 2, across


@dataclass(frozen=True)
class WarpgroupTiles(Tiles):
    variant = "nvidia-wgmma"
    warpgroups = True

    @property
    def warps(self) -> tuple[int, int]:
        return 8 if self.rows == 256 else self.rows // 16, 1


@dataclass(frozen=True)
class HaloTiles(Tiles):
    """For a convolution. Where several work-groups share a tile, each takes a range of the channels."""

    variant = "nvidia-wgmma-halo"
    template = "nvidia/halo.cl"
    warpgroups = True
    teams: int = 1  # of four warps

    @property
    def warps(self) -> tuple[int, int]:
        return 4 * self.teams, 1

    def halo_bytes(self, problem: Problem) -> int:
        assert problem.image
        pixel = problem.depth // problem.image.taps * problem.item_size // self.splits
        return strip_for(problem.image, self.rows)[0] * (pixel + 16)


@dataclass(frozen=True)
class MappedTiles(Tiles):
    """For rows at equal distances, which the copy engine fetches too. Four more warps do nothing but copy."""

    variant = "nvidia-wgmma-mapped"
    template = "nvidia/mapped.cl"
    warpgroups = True
    teams: int = 2  # of four warps that multiply
    alternate: bool = False  # each team takes whole tiles, in turn

    @property
    def warps(self) -> tuple[int, int]:
        return 4 if self.alternate else 4 * self.teams, 1

    @property
    def threads(self) -> int:
        return 128 * (self.teams + 1)

    def resident(self, problem: Problem) -> int:
        return 1

    def local_memory(self, problem: Problem) -> int:
        """After the stages come each warp's tables, the map's draft, and twice the usual signals."""
        return super().local_memory(problem) + 4 * self.teams * _TABLES * 4 * self.columns + 2 * _MAP_BYTES

    def _groups(self, tiles: Size, most: int) -> int:
        """As few as end at the same time. They then stay in step, and share more of what they read."""
        if not isinstance(tiles, int) or not tiles:
            return most
        return math.ceil(tiles / max(math.ceil(tiles / most), 1 + self.alternate))

    def _own_names(self, writer: KernelWriter, holes: ProductHoles, groups: int) -> dict[str, Any]:
        maps = Buffer("scratch", INT32, groups * _MAP_BYTES // INT32.itemsize)
        return {
            "maps": writer.buffer(maps, written=True),
            "tables": holes.take_tables(
                [f"tables + {number * self.columns} - first_column" for number in range(_TABLES)]
            ),
            "table_room": _TABLES * self.columns,
            "copiers": 128,
            "bulk": True,
        }
