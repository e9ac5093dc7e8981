"""Matrix products and convolutions on any GPU."""

import itertools
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.gpu.occupancy import REGISTERS, Problem
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.formats import HALVES, Format
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.compiler.schedule.target import Matrix
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.precautions import HALF_SUMS, Precautions, Report

_COLUMN_MULTIPLE = 8


def _padded(columns: sizes.Size, capabilities: Capabilities) -> sizes.Size:
    padded, slow = sizes.round_up(columns, _COLUMN_MULTIPLE), capabilities.slow_stride
    return padded + 4 * _COLUMN_MULTIPLE * bool(slow and is_multiple(padded, slow))


def pack(matrix: Matrix, format: Format, capabilities: Capabilities) -> Tensor:
    shape = (matrix.batch, matrix.depth, _padded(matrix.columns, capabilities))
    return compute(shape, matrix.element, format.right.dtype)


def _shared_names(
    writer: KernelWriter, holes: ProductHoles, rows: int, columns: int, choice: Any
) -> dict[str, Any]:
    half = holes.product.format.is_plain(FLOAT16)
    load: Callable[[str], str] = ("vloada_half4(0, {})" if half else "*(__global const float4*)({})").format
    return asdict(choice) | {
        "holes": holes,
        "stored": "half" if half else "float",
        "load": load,
        "row_tiles": sizes.ceil_div(holes.rows, rows),
        "column_tiles": sizes.ceil_div(holes.columns, columns),
        "padded_columns": _padded(holes.columns, writer.capabilities),
        "sums": [
            [f"sum{row}_{four}" for four in range(choice.item_columns // 4)]
            for row in range(choice.item_rows)
        ],
    }


@dataclass(frozen=True)
class LocalTiles(Choice):
    variant = "gpu-local-tiles"
    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def chunk_pitch(self) -> int:
        """Floats from four lines of the transposed left tile to the next, skewed across the banks."""
        return 4 * self.rows + max(128 // self.depth, 4)

    @property
    def local_memory(self) -> int:
        partial_sums = self.slices * self.rows * self.columns * (self.slices > 1)
        return 4 * max(self.depth // 2 * self.chunk_pitch + 2 * self.depth * self.columns, partial_sums)

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        names = _shared_names(writer, holes, self.rows, self.columns, self)
        body = writer.render(
            "gpu/product.cl",
            **names,
            threads=self.threads,
            chunk_pitch=self.chunk_pitch,
            local_memory=self.local_memory,
            steps=sizes.ceil_div(holes.depth, self.depth),
            whole_steps=is_multiple(holes.depth, self.depth) and not sizes.symbols_of(holes.depth),
            whole_tiles=is_multiple(holes.rows, self.rows),
        )
        groups = holes.batches * names["row_tiles"] * names["column_tiles"]
        return writer.finish("product", body, groups, self.threads)

    def as_member(self, threads: int) -> Choice | None:
        return self if self.threads == threads else None

    def cost(self, problem: Problem) -> float:
        area, sums = self.rows * self.columns / 1e4, self.item_rows * self.item_columns
        arithmetic = area * (0.0278 + 0.063 * (self.item_rows + self.item_columns) / sums)
        copying = (self.rows * (1 + problem.has_taps) + self.columns) * 3.4e-5
        steps, step_busy = math.ceil(problem.depth / self.depth), self.depth * (arithmetic + copying)
        step_alone = math.hypot(step_busy * max(1, 128 / self.threads) * 0.52 + 0.044, 0.53)
        joining = 0.19 * self.slices * (self.slices > 1)
        finish = area * (0.19 + 1.52 * problem.reads_residual + 0.5 * problem.has_costly_epilogue + joining)
        registers = self.threads * (1.3 * sums + 40) + (self.rows + self.columns) * self.depth
        resident = min(REGISTERS / registers, 200_000 / self.local_memory)
        busy, alone = (
            steps * step_busy + finish + 0.046,
            steps * step_alone + finish * 458 / self.threads + 0.74,
        )
        return problem.time(problem.tiles(self.rows, self.columns), resident, busy, alone)


@dataclass(frozen=True)
class RegisterTiles(Choice):
    variant = "gpu-register-tiles"
    item_rows: int
    item_columns: int
    half_arithmetic: bool = False  # four products are summed in half before they join the fp32 sum

    @property
    def names(self) -> tuple[str, ...]:
        return (*super().names, *[HALF_SUMS] * self.half_arithmetic)

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        names = _shared_names(writer, holes, self.item_rows, self.item_columns, self)
        if self.half_arithmetic:
            names["load"] = "*(__global const half4*)({})".format
        names["overflowed"] = self.half_arithmetic and writer.report(
            Report("overflow", "", Precautions(avoided=(HALF_SUMS,)))
        )
        vector = "half4" if self.half_arithmetic else "float4"
        body = writer.render("gpu/direct_product.cl", **names, V=vector, taps=count(holes.product.inner[:-1]))
        threads = min(64, writer.capabilities.max_work_group)
        groups = sizes.ceil_div(holes.batches * names["row_tiles"] * names["column_tiles"], threads)
        preamble = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable" * self.half_arithmetic
        return writer.finish("product", body, groups, threads, preamble=preamble)

    def cost(self, problem: Problem) -> float:
        step = self.item_rows * self.item_columns + 3 * (self.item_rows + self.item_columns)
        groups = math.ceil(problem.tiles(self.item_rows, self.item_columns) / 64)
        return problem.time(
            groups, 12, problem.depth * step * 5e-4 + 0.1, problem.depth * (0.1 + step * 1e-3) + 1
        )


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


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    problem = Problem.of(group, capabilities, work)
    costs: Costs = {
        tiles: tiles.cost(problem) * (1 if capabilities.fast_local_memory else 4)
        for tiles in _LOCAL_TILES
        if tiles.threads <= capabilities.max_work_group and tiles.local_memory <= capabilities.local_memory
    }
    assert isinstance(group.core, Product)
    in_half = {False, group.core.format == HALVES and capabilities.has_half}
    for rows, columns, half in itertools.product((1, 2, 4), (4, 8), in_half):
        direct = RegisterTiles(rows, columns, half)
        # Half sums lose digits, so only tuning takes them.
        costs[direct] = direct.cost(problem) * (1 + 0.01 * half)
    return costs
