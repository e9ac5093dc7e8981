"""Matrix products and convolutions of halves or bytes on tensor cores."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT32, INT32
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import codes
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.kernels.gpu.occupancy import REGISTERS, Problem
from clinfer.compiler.kernels.halos import Halo, strip_for
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.nvidia.costs import ALONE, Pace, expected_times, pace_of
from clinfer.compiler.kernels.nvidia.tiling import STEP_WORDS, Tiling
from clinfer.compiler.kernels.patches import Patches
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.groups import Buffer, Group, Product, count
from clinfer.compiler.schedule.target import Matrix
from clinfer.device.capabilities import Capabilities

_CACHED_WEIGHTS = 8 << 20  # bytes that stay in the cache while the rows stream past
_FEW_SUMS = 32  # of a work-item, which leave room for what its epilogue reads
_WIDTHS = (32, 64, 96, 128, 192, 256)
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_WRITTEN_STEPS = 24


def pack(matrix: Matrix, format: Format) -> Tensor:
    """As in local memory: [step][column][depth], 16-byte chunks swizzled, columns in order of lanes.

    Codes are [step][column][word], as `pieces.cl` has them.
    """
    per_chunk = 16 // format.left.itemsize
    steps, padded = sizes.ceil_div(matrix.depth, 8 * per_chunk), sizes.round_up(matrix.columns, 32)
    if format.bits:

        def dealt(batch: Size, place: Size, column: Size) -> Value:
            return matrix.element(
                batch, place // 64 * 64 + place // 8 % 2 * 32 + place // 16 % 4 * 8 + place % 8, column
            )

        words = codes.as_words(replace(matrix, depth=steps * 64, element=dealt), format)
        length = 2 * format.bits
        return compute(
            (steps, padded, length), lambda step, column, word: words.padded(column, step * length + word)
        )

    def element(
        batch: Size, step: Size, run: Size, block: Size, lane: Size, odd: Size, chunk: Size, part: Size
    ) -> Value:
        line = lane * 2 + odd
        swizzled = sizes.total((chunk // bit + line // bit) % 2 * bit for bit in (1, 2, 4))  # chunk xor line
        return plain.at(
            batch, run * 32 + lane * 8 + block * 2 + odd, (step * 8 + swizzled) * per_chunk + part
        )

    plain = compute(
        (matrix.batch, padded, steps * 8 * per_chunk),
        lambda batch, column, depth: matrix.element(batch, depth, column),
        format.right,
    )
    return compute((matrix.batch, steps, padded // 32, 4, 4, 2, 8, per_chunk), element, format.right)


@dataclass(frozen=True)
class Tiles(Tiling):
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
        resident_groups = self.persistent * resident * capabilities.compute_units
        band = math.isqrt(resident * capabilities.compute_units * self.columns // self.rows)
        all_in_stages = steps == self.stages * self.splits and not self.persistent
        writer.is_rough = True
        names = asdict(self)
        if self.splits > 1:
            shares = Buffer("scratch", FLOAT32, tiles * self.splits * self.rows * self.columns)
            arrivals = Buffer("counters", INT32, tiles)
            names |= {
                "shares": writer.buffer(shares, written=True),
                "arrivals": writer.buffer(arrivals, written=True),
            }
        body = writer.render(
            "nvidia/halo.cl" if halo else "nvidia/product.cl",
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
            bulk=self.warpgroups and down > 4 and self.columns >= 128 and not (all_in_stages or problem.bits),
            local_memory=self.local_memory(problem),
            fetches_epilogue=self.splits == 1 and self.rows * self.columns <= _FEW_SUMS * self.threads,
            threads=self.threads,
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
            body,
            sizes.minimum(tiles, resident_groups) if self.persistent else tiles * self.splits,
            self.threads,
            exact_architecture=self.warpgroups,
        )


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
    warpgroups = True
    teams: int = 1  # of four warps

    @property
    def warps(self) -> tuple[int, int]:
        return 4 * self.teams, 1

    def halo_bytes(self, problem: Problem) -> int:
        assert problem.image
        pixel = problem.depth // problem.image.taps * problem.item_size // self.splits
        return strip_for(problem.image, self.rows)[0] * (pixel + 16)


def _halo_tiles(layer: Problem, widths: Sequence[int], steps: int) -> Iterator[Tiles]:
    """An instruction takes 32 bytes of one pixel, and a work-group's share of it is whole steps."""
    pixel = layer.depth // layer.image.taps * layer.item_size if layer.image else 0
    if not pixel or pixel % 32 or layer.bits or steps < 2:
        return
    for teams, bands, columns, splits in itertools.product((1, 2, 3), (1, 2), widths, _SPLITS):
        own, share = steps // splits, pixel / splits
        is_short = own <= _MOST_WRITTEN_STEPS or share % 256 == 0  # else no loop can take a tap at a turn
        fits = columns <= 128 and bands * (columns // 2 + 32) <= (112 if teams == 3 else 192)  # registers
        if is_short and fits and (splits == 1 or share % 128 == 0):
            for stages in {min(number, own) for number in (4, 6, 8, 12, 18)}:
                yield HaloTiles(64 * teams * bands, columns, stages, splits, teams=teams)


def _stage_counts(steps: int, splits: int, known_depth: bool) -> list[int]:
    own = math.ceil(steps / splits)
    all_at_once = [own] * (known_depth and own * splits == steps and own <= 12)
    return [*all_at_once, *(number for number in (2, 3, 4, 5, 6, 8) if number < own)] or [2]


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    assert isinstance(group.core, Product)
    return dict(
        _costs(Problem.of(group, capabilities, work), isinstance(count(group.core.inner), int)).items()
    )


@functools.lru_cache(1024)  # layers repeat
def _costs(problem: Problem, known_depth: bool) -> Mapping[Tiles, float]:
    units, layer, paces = problem.capabilities.compute_units, replace(problem, rows=1), {}
    for shape, options in _shapes(layer, known_depth).items():
        tiles = problem.tiles(*shape)
        for item, pace in options:
            leaves_room = item.splits == 1 or tiles * item.splits <= 2 * units
            if leaves_room and tiles > item.persistent * pace.resident * units:
                paces[item] = pace
    return expected_times(paces, problem, ALONE)


@functools.lru_cache(64)  # an open size is costed at a dozen values
def _shapes(layer: Problem, known_depth: bool) -> dict[tuple[int, int], list[tuple[Tiles, Pace]]]:
    """The choices that fit the device, by their rows and columns."""
    steps, device = math.ceil(layer.words / STEP_WORDS), layer.capabilities
    widths = [
        size for size in _WIDTHS if size < (2 * layer.columns if size % 64 == 0 else layer.columns + 32)
    ]
    kinds: list[tuple[type[Tiles], tuple[int, ...], int]] = [(WarpTiles, (32, 64, 128), 128 * 128)]
    kinds += [(WarpgroupTiles, (64, 128, 192, 256), 192 * 192)] * device.warpgroup_mma
    pipelines = [
        (stages, splits, False)
        for splits in _SPLITS
        if splits == 1 or (known_depth and steps >= 3 * splits)
        for stages in _stage_counts(steps, splits, known_depth)
    ]
    pipelines += [(stages, 1, True) for stages in (2, 3, 4, 5, 6) if not layer.window]
    streaming = (
        kind(rows, columns, stages, splits, cached, persistent)
        for kind, heights, largest in kinds
        for rows, columns, (stages, splits, persistent), cached in itertools.product(
            heights, widths, pipelines, {False, layer.has_taps}
        )
        if rows * columns <= largest
    )
    found = defaultdict(list)
    for item in (*streaming, *_halo_tiles(layer, widths, steps)):
        if item.local_memory(layer) <= device.local_memory and item.threads <= device.max_work_group:
            found[item.rows, item.columns].append((item, pace_of(item, layer, ALONE)))
    return found
