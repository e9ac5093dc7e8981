"""Matrix products and convolutions on any GPU."""

import itertools
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.kernels import codes, registers
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.gpu.loops import stage_rows
from clinfer.compiler.kernels.gpu.occupancy import REGISTERS, Problem
from clinfer.compiler.kernels.gpu.words import (
    MOST_HALF_TERMS,
    Arithmetic,
    ByteDots,
    HalfSums,
    Widened,
    WidenedBytes,
    arithmetic_of,
)
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.patches import Patches
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.formats import PIECE, Format
from clinfer.compiler.schedule.groups import Group, count
from clinfer.compiler.schedule.target import Matrix
from clinfer.device.capabilities import Capabilities

_LANES = 16  # of a subgroup that reads blocks
_LOCAL_BYTES_AN_ITEM = 128  # with more, 64 KiB leave a unit of four SIMDs under two waves on each
_MOST_TAPS = 9  # of a window, whose weights AMD's and Intel's compilers load all at once
_FEW_ROWS, _LARGE = 8, 1 << 16


def _padded(columns: sizes.Size, capabilities: Capabilities) -> sizes.Size:
    padded = sizes.round_up(columns, 2 * _LANES if capabilities.subgroup_blocks else 8)
    return padded + 32 * bool(capabilities.slow_stride and is_multiple(padded, capabilities.slow_stride))


def pack(matrix: Matrix, format: Format, capabilities: Capabilities) -> Tensor:
    """[word of the depth][column]."""
    if format.bits:
        words = codes.as_words(matrix, format)
        return compute(
            (words.shape[1], _padded(matrix.columns, capabilities)),
            lambda word, column: words.padded(column, word),
        )
    per_word = arithmetic_of(format, capabilities).per_word
    return compute(
        (matrix.batch, matrix.depth // per_word, _padded(matrix.columns, capabilities), per_word),
        lambda batch, word, column, part: matrix.element(batch, word * per_word + part, column),
        format.right,
    )


def _shared_names(
    writer: KernelWriter, holes: ProductHoles, rows: int, columns: int, choice: "_Tiles"
) -> dict[str, Any]:
    """`right` counts in fours of words, from `first_right`. It is a pointer, or the index of a texel."""
    math = choice.arithmetic(arithmetic_of(holes.product.format, writer.capabilities), writer.capabilities)(
        writer
    )
    format = holes.product.format
    word = "uint" if format.bits else math.word
    four = f"__global const {word}4*"
    in_image = not isinstance(choice, SubgroupTiles) and writer.reads_as_image(holes.product.packed.source)
    return asdict(choice) | {
        "holes": holes,
        "math": math,
        "chunk": 4 * math.per_word,
        "format": format,
        "codes": codes,
        "right_word_type": word,
        "words": holes.depth // (format.codes_a_word if format.bits else math.per_word),
        "load_left": f"*(__global const {math.word}4*)({holes.left} + ({{}}))".format,
        "load_right": (f"as_{word}4(read_imageui({holes.packed}, {{}}))" if in_image else "*({})").format,
        "right_type": "int" if in_image else four,
        "first_right": "0" if in_image else f"({four}){holes.packed}",
        "row_tiles": sizes.ceil_div(holes.rows, rows),
        "column_tiles": sizes.ceil_div(holes.columns, columns),
        "right_pitch": _padded(holes.columns, writer.capabilities) // 4,
        "taps": count(holes.product.inner[:-1]),
    }


def _sums(rows: int, columns: int) -> list[list[str]]:
    return [[f"sum{row}_{four}" for four in range(columns // 4)] for row in range(rows)]


class _Tiles(Choice):
    def arithmetic(self, allowed: type[Arithmetic], device: Capabilities) -> type[Arithmetic]:
        return allowed

    def registers(self, problem: Problem) -> int:
        """Of a work-item. The terms were fitted to what AMD's and Intel's compilers report."""
        raise NotImplementedError

    def cost(self, problem: Problem) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class LocalTiles(_Tiles):
    variant = "gpu-local-tiles"
    rows: int
    columns: int
    depth: int  # in lines
    item_rows: int
    item_columns: int
    slices: int

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def chunk_pitch(self) -> int:
        """Words from four lines of the transposed left tile to the next, skewed across the banks."""
        return 4 * self.rows + max(128 // self.depth, 4)

    def local_memory(self, problem: Problem) -> int:
        operands = self.depth // 2 * self.chunk_pitch + 2 * self.depth * self.columns
        partial_sums = self.slices * self.rows * self.columns * (self.slices > 1)
        return max(4 * operands, 4 * partial_sums + problem.patch_bytes(self.rows, self.columns))

    def lines_a_step(self, problem: Problem) -> int:
        """A lone step stops at the end of the depth."""
        return min(self.depth, math.ceil(problem.lines / 4) * 4) if self.slices == 1 else self.depth

    def holds_a_patch(self, problem: Problem) -> bool:
        assert problem.window
        is_light = self.local_memory(problem) <= _LOCAL_BYTES_AN_ITEM * self.threads
        is_light &= problem.window.taps <= _MOST_TAPS
        return problem.window.fits(self.rows) and (is_light or not problem.capabilities.registers)

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        patches = Patches.of(writer, group, self.rows, self.columns)
        holes, device = ProductHoles(writer, patches.product if patches else group), writer.capabilities
        names = _shared_names(writer, holes, self.rows, self.columns, self)
        right_lines = names["format"].codes_a_word if names["format"].bits else names["math"].lines_a_word
        words, problem = self.depth // right_lines, Problem.of(group, device, 1)
        is_known = not sizes.symbols_of(holes.depth)
        body = writer.render(
            "gpu/product.cl",
            **names,
            sums=_sums(self.item_rows, self.item_columns),
            patches=patches,
            step_words=words,
            right_lines=right_lines,
            threads=self.threads,
            chunk_pitch=self.chunk_pitch,
            local_memory=self.local_memory(problem),
            lines=self.lines_a_step(problem) if is_known else self.depth,
            steps=sizes.ceil_div(names["words"], words),
            whole_steps=is_multiple(names["words"], words) and is_known,
            whole_tiles=is_multiple(holes.rows, self.rows),
            unrolled=registers.lines_at_once(device, 4),
        )
        groups = holes.batches * names["row_tiles"] * names["column_tiles"]
        return writer.finish("product", body, groups, self.threads, preamble=registers.at_full_width(device))

    def as_member(self, threads: int) -> Choice | None:
        return self if self.threads == threads else None

    def arithmetic(self, allowed: type[Arithmetic], device: Capabilities) -> type[Arithmetic]:
        return Widened if allowed is HalfSums and registers.are_few(device) else allowed

    def registers(self, problem: Problem) -> int:
        """Its sums, two lines' operands, the next tiles on their way, and their addresses."""
        words = self.depth // problem.arithmetic.lines_a_word
        left, right = (math.ceil(side * words / 4 / self.threads) for side in (self.rows, self.columns))
        sums = self.item_rows * self.item_columns * problem.arithmetic.registers_a_sum
        lines = (self.item_rows + self.item_columns) * (2 - registers.are_few(problem.capabilities))
        extras = 12 * bool(problem.bits) + 10 * (self.slices > 4 and right > 1)
        extras += 16 * (self.slices >= 16 and problem.arithmetic.lines_a_word > 1)
        extras += 24 * (problem.reads_residual and self.item_rows * self.item_columns >= 64)
        return sums + lines + extras + (6 + 2 * problem.has_taps) * left + 5 * right + 16

    def cost(self, problem: Problem) -> float:
        area, sums = self.rows * self.columns / 1e4, self.item_rows * self.item_columns
        arithmetic = area * (
            0.0278 * problem.arithmetic.effort + 0.063 * (self.item_rows + self.item_columns) / sums
        )
        copying = (self.rows * (1 + problem.has_taps) + self.columns) * 3.4e-5
        if problem.arithmetic is HalfSums and sums > 32:  # twice that many registers leave too few warps
            arithmetic *= 1.15
        steps = math.ceil(problem.lines / self.depth)
        step_busy = self.lines_a_step(problem) * (arithmetic + copying)
        step_alone = math.hypot(step_busy * max(1, 128 / self.threads) * 0.52 + 0.044, 0.53)
        joining = 0.19 * self.slices * (self.slices > 1)
        finish = area * (0.19 + 1.52 * problem.reads_residual + 0.5 * problem.has_costly_epilogue + joining)
        # With one step, no next tile is on its way, and no earlier sums are waiting.
        held = self.threads * ((0.3 + (problem.arithmetic.registers_a_sum if steps > 1 else 1)) * sums + 40)
        held += (self.rows + self.columns) * self.depth * (steps > 1)
        resident = min(REGISTERS / held, 200_000 / self.local_memory(problem))
        busy, alone = (
            steps * step_busy + finish + 0.046,
            steps * step_alone + finish * 458 / self.threads + 0.74,
        )
        sliding = problem.sliding_times(self.rows, self.columns, self.threads)
        return problem.time(
            problem.tiles(self.rows, self.columns), resident, busy + sliding[0], alone + sliding[1]
        )


@dataclass(frozen=True)
class RegisterTiles(_Tiles):
    variant = "gpu-register-tiles"
    item_rows: int
    item_columns: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes, device = ProductHoles(writer, group), writer.capabilities
        names = _shared_names(writer, holes, self.item_rows, self.item_columns, self)
        body = writer.render(
            "gpu/direct_product.cl",
            **names,
            sums=_sums(self.item_rows, self.item_columns),
            stretch=2 * MOST_HALF_TERMS * isinstance(names["math"], HalfSums),
            most_lines=sizes.bounds(holes.channels)[1] // 2,
        )
        threads = min(64, device.max_work_group)
        groups = sizes.ceil_div(holes.batches * names["row_tiles"] * names["column_tiles"], threads)
        return writer.finish("product", body, groups, threads, preamble=registers.at_full_width(device))

    def registers(self, problem: Problem) -> int:
        sums = self.item_rows * self.item_columns * problem.arithmetic.registers_a_sum
        return (
            sums
            + (5 + problem.has_taps) * self.item_rows
            + self.item_columns * problem.arithmetic.lines_a_word
            + 16
        )

    def cost(self, problem: Problem) -> float:
        sums = self.item_rows * self.item_columns * problem.arithmetic.effort
        step = sums + 3 * (self.item_rows + self.item_columns)
        groups = math.ceil(problem.tiles(self.item_rows, self.item_columns) / 64)
        return problem.time(
            groups, 12, problem.lines * step * 5e-4 + 0.1, problem.lines * (0.1 + step * 1e-3) + 1
        )


def _piece(problem: Problem) -> int:
    """What a slice takes of the depth at once. Where that stays a loop, it needs more turns to pay."""
    chunk, lengths = (
        4 * problem.arithmetic.per_word,
        (4, 3, 2, 1) if problem.capabilities.registers else (2, 1),
    )
    return chunk * next(length for length in lengths if problem.depth % (length * chunk) == 0)


@dataclass(frozen=True)
class FewRows(_Tiles):
    variant = "gpu-few-rows"
    item_rows: int
    across: int  # work-items, each with four columns
    slices: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        names = _shared_names(writer, holes, self.item_rows, 4 * self.across, self)
        prologue, pitch = holes.product.prologue, int(holes.depth) // names["chunk"]
        staging = prologue and stage_rows(writer, prologue, self.across * self.slices, self.item_rows, pitch)
        factors, weights = holes.product.factors, holes.product.packed.source
        piece = min(factors.size, PIECE) if factors else _piece(Problem.of(group, writer.capabilities, 1))
        names["byte_count"] = "uint" if weights.size * weights.dtype.itemsize < 1 << 32 else "size_t"
        body = writer.render(
            "gpu/few_rows.cl", **names, sums=_sums(self.item_rows, 4), piece=piece, staging=staging
        )
        groups, preamble = (
            names["row_tiles"] * names["column_tiles"],
            registers.at_full_width(writer.capabilities),
        )
        return writer.finish("product", body, groups, self.across * self.slices, preamble=preamble)

    def arithmetic(self, allowed: type[Arithmetic], device: Capabilities) -> type[Arithmetic]:
        return Widened if allowed is HalfSums and registers.are_few(device) else allowed

    def registers(self, problem: Problem) -> int:
        return (6 + 4 * problem.arithmetic.registers_a_sum) * self.item_rows + 36

    def cost(self, problem: Problem) -> float:
        piece = PIECE if problem.bits else _piece(problem)
        threads, turns = self.across * self.slices, math.ceil(problem.depth / piece / self.slices)
        line = (3 if problem.bits else 2 * problem.item_size) + 1.3 * self.item_rows
        busy = threads * (turns * piece * 4 * line + 60 * self.item_rows) * 5e-6 * (1 + 1 / self.across)
        tiles = problem.tiles(self.item_rows, 4 * self.across)
        staging = (
            problem.is_staged * min(self.item_rows, problem.rows) * (0.3 + problem.depth / threads / 100)
        )
        busy *= 1.2 if threads > 128 else 1  # small work-groups fill a unit's registers more evenly
        return problem.time(
            tiles, 1024 / threads, busy + staging / 4, turns * (0.3 + 0.9 * self.item_rows) + 1 + staging
        )


@dataclass(frozen=True)
class SubgroupTiles(_Tiles):
    variant = "gpu-subgroup-tiles"
    columns: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes, device = ProductHoles(writer, group), writer.capabilities
        names = _shared_names(writer, holes, _LANES, self.columns, self)
        in_half = isinstance(names["math"], HalfSums)
        body = writer.render(
            "gpu/subgroup_product.cl",
            **names,
            sums=_sums(1, self.columns)[0],
            in_half=in_half,
            chunks=2 if in_half and is_multiple(holes.channels, MOST_HALF_TERMS) else 1,
        )
        threads = min(128, device.max_work_group)
        groups = sizes.ceil_div(holes.batches * names["row_tiles"] * names["column_tiles"], threads // _LANES)
        return writer.finish("product", body, groups, threads, preamble=registers.at_full_width(device))

    def registers(self, problem: Problem) -> int:
        return (
            self.columns + 32 + 8 * (problem.arithmetic in (Arithmetic, ByteDots))
        )  # whose loads are hoisted

    def cost(self, problem: Problem) -> float:
        """As a local tile's arithmetic, with no copies and no barriers."""
        line = 128 * self.columns / 1e4 * (0.0278 * problem.arithmetic.effort + 0.4 / self.columns)
        groups = math.ceil(problem.tiles(_LANES, self.columns) / 8)
        return problem.time(groups, 6, problem.lines * line + 0.15, problem.lines * (0.03 + line) + 1)


_LOCAL_TILES = [
    LocalTiles(*shape)
    for shape in [
        (128, 128, 16, 8, 8, 1), (128, 64, 16, 8, 8, 1), (64, 128, 16, 8, 8, 1),
        (128, 64, 16, 8, 4, 1), (128, 32, 16, 8, 4, 1), (128, 32, 8, 4, 4, 1), (128, 16, 16, 4, 4, 1),
        (64, 64, 16, 8, 4, 1), (64, 64, 16, 4, 4, 1), (64, 64, 32, 8, 4, 2), (64, 32, 16, 4, 4, 1),
        (64, 32, 32, 4, 4, 2), (64, 32, 32, 8, 4, 4), (32, 64, 32, 8, 4, 4), (32, 32, 16, 4, 4, 1),
        (32, 32, 32, 4, 4, 4), (32, 32, 64, 4, 4, 4), (32, 32, 64, 8, 4, 8), (16, 32, 64, 4, 4, 8),
        (16, 16, 128, 4, 4, 16), (16, 16, 32, 4, 4, 4), (4, 32, 128, 4, 4, 32), (4, 8, 256, 4, 4, 64),
        (64, 64, 32, 8, 8, 2), (64, 64, 32, 8, 8, 4), (64, 32, 64, 8, 4, 4), (32, 64, 64, 8, 4, 4),
        (32, 32, 128, 8, 4, 8), (32, 16, 64, 4, 4, 8), (32, 16, 128, 8, 4, 16), (64, 32, 32, 8, 4, 2),
    ]
]  # fmt: skip
# A tall patch has the least overlap, and its product may be very shallow.
_PATCH_TILES = [
    *_LOCAL_TILES,
    LocalTiles(128, 32, 8, 8, 4, 1),
    LocalTiles(256, 32, 8, 8, 4, 1),
    LocalTiles(256, 32, 16, 8, 4, 1),
]


def _has_few_rows(device: Capabilities, item_size: int) -> bool:
    """GPUs with matrix units multiply floats two at a time, and a row's addresses would cost as much."""
    return item_size > 1 and not (device.matrix_unit and item_size == 4)


def can_stage(device: Capabilities, variant: str, format: Format, elements: int) -> bool:
    is_avoided = any(name.startswith(variant) for name in device.avoided_variants)
    fits = elements * format.left.itemsize <= device.local_memory // 3 - 1024 and device.max_work_group >= 128
    serves = _has_few_rows(device, format.left.itemsize) and not registers.are_few(device)
    return fits and serves and device.fast_local_memory and not is_avoided


def _local_tiles(problem: Problem, shapes: list[LocalTiles]) -> list[LocalTiles]:
    return [
        tiles
        for tiles in shapes
        if tiles.threads <= problem.capabilities.max_work_group
        and tiles.local_memory(problem) <= problem.capabilities.local_memory
        and tiles.depth >= 4 * problem.arithmetic.lines_a_word
    ]


def _options(problem: Problem, capabilities: Capabilities) -> list[_Tiles]:
    if problem.window:
        return [tiles for tiles in _local_tiles(problem, _PATCH_TILES) if tiles.holds_a_patch(problem)]
    options: list[_Tiles] = [*_local_tiles(problem, _LOCAL_TILES)]
    # In the small ones, addresses take more instructions than the sums do. They are for want of registers.
    smallest = 0 if registers.are_few(capabilities) or not capabilities.registers else 32
    shapes = itertools.product((1, 2, 4), (4, 8))
    options += [RegisterTiles(rows, columns) for rows, columns in shapes if rows * columns >= smallest]
    if (
        capabilities.subgroup_blocks
        and capabilities.max_work_group >= _LANES
        and problem.arithmetic is not WidenedBytes
    ):
        options += [SubgroupTiles(_LANES), SubgroupTiles(2 * _LANES)]
    if problem.bits:
        options = [
            tiles for tiles in options if isinstance(tiles, LocalTiles) and tiles.depth * problem.bits >= 32
        ]
    # Its widening takes more instructions than its sums do, which is no loss only where memory sets the pace.
    is_few = problem.rows <= _FEW_ROWS and problem.columns * problem.depth >= _LARGE
    is_few &= _has_few_rows(capabilities, problem.item_size)
    if problem.is_staged:
        options = []
    if problem.bits or problem.is_staged or (problem.is_one_matrix and is_few):
        staged = problem.is_staged * problem.depth * problem.item_size
        options += [
            FewRows(rows, across, slices)
            for rows, across, slices in itertools.product((1, 2, 4), (2, 4, 8, 32), (1, 2, 8, 32, 64, 128))
            if 32 <= across * slices <= min(capabilities.max_work_group, 256)
            and rows * (16 * across * slices + staged) + 4096 * bool(staged) <= capabilities.local_memory
        ]
    return options


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    problem = Problem.of(group, capabilities, work)
    costs: Costs = {}
    for tiles in _options(problem, capabilities):
        arithmetic = tiles.arithmetic(problem.arithmetic, capabilities)
        own = problem if arithmetic is problem.arithmetic else replace(problem, arithmetic=arithmetic)
        if tiles.registers(own) <= registers.for_products(capabilities):
            is_slow = isinstance(tiles, LocalTiles) and not capabilities.fast_local_memory
            costs[tiles] = tiles.cost(own) * (4 if is_slow else 1)
    return costs
