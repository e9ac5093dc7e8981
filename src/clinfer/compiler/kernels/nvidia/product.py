"""Matrix products and convolutions of halves or bytes on tensor cores."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import codes
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.kernels.gpu.occupancy import Problem
from clinfer.compiler.kernels.nvidia.costs import ALONE, Pace, expected_times, mapped_pace, pace_of
from clinfer.compiler.kernels.nvidia.tiles import HaloTiles, MappedTiles, Tiles, WarpgroupTiles, WarpTiles
from clinfer.compiler.kernels.nvidia.tiling import STEP_WORDS
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.compiler.schedule.target import Matrix
from clinfer.device.capabilities import Capabilities

_WIDTHS = (32, 64, 96, 128, 192, 256)
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_WRITTEN_STEPS = 24
# Rows, columns and teams.
_MAPPED = ((128, 64, 2), (128, 192, 2), (128, 256, 2), (192, 128, 3), (192, 192, 3))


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


def _mapped_tiles(layer: Problem, widths: Sequence[int], steps: int) -> Iterator[MappedTiles]:
    """With as many stages as fit. A shallow or narrow layer waits for memory, and would gain nothing."""
    if not layer.can_be_mapped or layer.bits or steps < 5 or layer.columns <= 64:
        return
    shapes = [(*shape, False) for shape in _MAPPED] + [(128, 128, 2, True)]
    if layer.item_size == 2 and not layer.reads_residual:  # else the epilogue has too few registers
        shapes.append((128, 192, 2, True))
    for rows, columns, teams, alternate in shapes:
        for stages in range(8, 2, -1) if columns in widths else ():
            tiles = MappedTiles(rows, columns, stages, 1, persistent=True, teams=teams, alternate=alternate)
            if tiles.local_memory(layer) <= layer.capabilities.local_memory:
                yield tiles
                break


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
    units, layer = problem.capabilities.compute_units, replace(problem, rows=1)
    paces: dict[Tiles, Pace] = {}
    for shape, options in _shapes(layer, known_depth).items():
        tiles = problem.tiles(*shape)
        for item, pace in options:
            leaves_room = item.splits == 1 or tiles * item.splits <= 2 * units
            if isinstance(item, MappedTiles):  # teams that alternate get a tile each, even if units then idle
                paces[item] = pace._replace(busy=2 * pace.busy) if item.alternate and tiles <= units else pace
            elif leaves_room and tiles > item.persistent * pace.resident * units:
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
    for item in (*streaming, *_halo_tiles(layer, widths, steps), *_mapped_tiles(layer, widths, steps)):
        if item.local_memory(layer) <= device.local_memory and item.threads <= device.max_work_group:
            pace = (
                mapped_pace(item, layer, item.alternate)
                if isinstance(item, MappedTiles)
                else pace_of(item, layer, ALONE)
            )
            found[item.rows, item.columns].append((item, pace))
    return found
