"""Matrix products and convolutions on any GPU."""

import itertools
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from clinfer.device.capabilities import Capabilities
from clinfer.ir import sizes
from clinfer.ir.dtypes import FLOAT16, FLOAT32
from clinfer.ir.indexing import is_multiple
from clinfer.ir.tensor import Tensor, compute
from clinfer.kernels.choice import Choice, Costs
from clinfer.kernels.holes import ProductHoles
from clinfer.kernels.writer import Kernel, KernelWriter
from clinfer.schedule.groups import Group, Product, count
from clinfer.schedule.target import Matrix

_COLUMN_MULTIPLE = 8


def _padded(columns: sizes.Size, capabilities: Capabilities) -> sizes.Size:
    padded, slow = sizes.round_up(columns, _COLUMN_MULTIPLE), capabilities.slow_stride
    return padded + 4 * _COLUMN_MULTIPLE * bool(slow and is_multiple(padded, slow))


def pack(matrix: Matrix, half: bool, capabilities: Capabilities) -> Tensor:
    shape = (matrix.batch, matrix.depth, _padded(matrix.columns, capabilities))
    return compute(shape, matrix.element, FLOAT16 if half else FLOAT32)


def _shared_names(
    writer: KernelWriter, holes: ProductHoles, rows: int, columns: int, choice: Any
) -> dict[str, Any]:
    half = holes.product.half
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
        """Floats from four lines of the transposed left tile to the next: skewed, so that stores miss each other's banks."""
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
        return writer.finish("product", body, groups, self.threads, local_memory=self.local_memory)

    def cost(self, batches: int, rows: int, columns: int, depth: int, units: int) -> float:
        """In clock cycles, of a compute unit with 128 lanes."""
        waves = math.ceil(batches * math.ceil(rows / self.rows) * math.ceil(columns / self.columns) / units)
        sums = self.item_rows * self.item_columns
        resident = max(1, min(waves, 65536 // (self.threads * (sums + 64)), 200_000 // self.local_memory))
        steps = math.ceil(depth / self.depth)
        arithmetic = (
            self.rows
            * self.columns
            * self.depth
            / 128
            * (1 + 1.2 * (self.item_rows + self.item_columns) / sums)
        )
        busy = arithmetic + (self.rows + self.columns) * self.depth / 16
        alone = max(busy * max(1, 192 / self.threads), 500) + 100
        finish = self.rows * self.columns * (3 + self.slices) / 24
        return (
            max(
                waves * (steps * busy + finish), math.ceil(waves / resident) * (steps * alone + finish + 1500)
            )
            + 2000
        )


@dataclass(frozen=True)
class RegisterTiles(Choice):
    variant = "gpu-register-tiles"
    item_rows: int
    item_columns: int
    half_arithmetic: bool = False  # four products are summed in half before they join the fp32 sum

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        names = _shared_names(writer, holes, self.item_rows, self.item_columns, self)
        if self.half_arithmetic:
            names["load"] = "*(__global const half4*)({})".format
        vector = "half4" if self.half_arithmetic else "float4"
        body = writer.render("gpu/direct_product.cl", **names, V=vector, taps=count(holes.product.inner[:-1]))
        threads = min(64, writer.capabilities.max_work_group)
        groups = sizes.ceil_div(holes.batches * names["row_tiles"] * names["column_tiles"], threads)
        preamble = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable" * self.half_arithmetic
        return writer.finish("product", body, groups, threads, preamble=preamble)

    def cost(self, batches: int, rows: int, columns: int, depth: int, units: int) -> float:
        items = batches * math.ceil(rows / self.item_rows) * math.ceil(columns / self.item_columns)
        per_item = depth * (self.item_rows * self.item_columns + 3 * (self.item_rows + self.item_columns))
        return per_item * max(items / (128 * units), 4) + 2000


_LOCAL_TILES = [
    LocalTiles(*shape)
    for shape in [
        (128, 128, 8, 8, 8, 1), (128, 128, 16, 8, 8, 1), (128, 64, 16, 8, 8, 1), (64, 128, 16, 8, 8, 1),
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
    product = group.core
    assert isinstance(product, Product)
    batches, columns, depth = (
        sizes.estimate(count(axes)) for axes in (product.batch, product.columns, product.inner)
    )
    problem = (batches, max(work // batches, 1), columns, depth, capabilities.compute_units)
    costs: Costs = {
        tiles: tiles.cost(*problem) * (1 if capabilities.fast_local_memory else 4)
        for tiles in _LOCAL_TILES
        if tiles.threads <= capabilities.max_work_group and tiles.local_memory <= capabilities.local_memory
    }
    for rows, fours, half in itertools.product(
        (1, 2, 4), (1, 2), {False, product.half and capabilities.has_half}
    ):
        direct = RegisterTiles(rows, 4 * fours, half)
        # Half sums can overflow where fp32 sums don't, so only the tuner, which checks, may pick them.
        costs[direct] = (
            direct.cost(*problem) * (1.5 if capabilities.fast_local_memory else 1) * (1 + 0.01 * half)
        )
    return costs
