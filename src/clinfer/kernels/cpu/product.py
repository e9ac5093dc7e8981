"""Matrix products and convolutions on a CPU."""

from dataclasses import dataclass

from clinfer.device.capabilities import Capabilities
from clinfer.ir import build, sizes
from clinfer.ir.dtypes import FLOAT16, FLOAT32
from clinfer.ir.indexing import is_multiple, stride_along
from clinfer.ir.sizes import Size
from clinfer.ir.tensor import Tensor, compute
from clinfer.kernels.choice import Choice, Costs
from clinfer.kernels.holes import ProductHoles
from clinfer.kernels.writer import Kernel, KernelWriter
from clinfer.schedule.groups import Buffer, Group, Product, count
from clinfer.schedule.target import Matrix

_LONGEST_CHUNK = 512
_MOST_STRIP_TILES = 36


def panel_shape(columns: Size, capabilities: Capabilities) -> tuple[int, int]:
    """The width and the number of the vectors across one panel of weights."""
    width, needed = capabilities.vector_width, sizes.estimate(columns)
    while width > 4 and needed <= width // 2:
        width //= 2
    options = (4, 3, 2, 1) if capabilities.vector_registers >= 32 else (2, 1)
    # Fewer vectors mean more loads for each multiplication.
    return width, min(
        options, key=lambda vectors: sizes.round_up(needed, vectors * width) * (1 + 0.4 / vectors**2)
    )


def pack(matrix: Matrix, half: bool, capabilities: Capabilities) -> Tensor:
    width, vectors = panel_shape(matrix.columns, capabilities)
    across = width * vectors
    return compute(
        (matrix.batch, sizes.ceil_div(matrix.columns, across), matrix.depth, across),
        lambda batch, panel, depth, column: matrix.element(batch, depth, panel * across + column),
        FLOAT16 if half else FLOAT32,
    )


def _chunk_of(channels: Size) -> Size:
    """How many channels the innermost loop takes. It divides them."""
    if not isinstance(channels, int):
        return channels
    chunk = max(size for size in range(1, _LONGEST_CHUNK + 1) if channels % size == 0)
    return chunk if chunk >= 32 else channels


@dataclass(frozen=True)
class RegisterTiles(Choice):
    variant = "cpu-product"
    tile_rows: int
    strip_tiles: int  # tiles that one work-item takes, at most
    block_depth: int = 512

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        product = holes.product
        width, vectors = panel_shape(holes.columns, writer.capabilities)
        chunk = _chunk_of(holes.channels)
        chunks = count(product.inner[:-1]) * (holes.channels // chunk)
        block_chunks = max(1, self.block_depth // sizes.estimate(chunk))
        stride = stride_along(product.left.index[0], product.inner[-1])
        tiles = sizes.ceil_div(holes.rows, self.tile_rows)
        strips, panels = (
            sizes.ceil_div(tiles, self.strip_tiles),
            sizes.ceil_div(holes.columns, width * vectors),
        )
        stored = product.packed.source.dtype
        weight_bytes = sizes.estimate(holes.depth * holes.columns) * stored.itemsize
        body = writer.render(
            "cpu/product.cl",
            holes=holes,
            tile_rows=self.tile_rows,
            strip_tiles=self.strip_tiles,
            width=width,
            vectors=vectors,
            tail_width=holes.widest(width),
            results=[f"sums[kept][i][{vector}]" for vector in range(vectors)],
            whole_tiles=is_multiple(holes.rows, self.tile_rows),
            whole_panels=is_multiple(holes.columns, width * vectors),
            tiles=tiles,
            strips=strips,
            panels=panels,
            panels_first=weight_bytes <= writer.capabilities.cache_bytes // 2,
            chunk=chunk,
            chunks=chunks,
            block_chunks=block_chunks,
            blocks=sizes.maximum(sizes.ceil_div(chunks, block_chunks), 1),
            stride=stride,
            stored=writer.stored_type(stored),
            lines=max(1, width * vectors * stored.itemsize // 64),
            zeros=writer.buffer(_zeros(int(chunk * stride))) if holes.bounds else "",  # type: ignore[operator]
        )
        return writer.finish("product", body, holes.batches * strips * panels, 1)


def _zeros(length: int) -> Buffer:
    """What a row reads where its tap lies in the padding."""
    return Buffer("constant", FLOAT32, length, build.full([length], 0, FLOAT32))


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    product = group.core
    assert isinstance(product, Product)
    width, vectors = panel_shape(count(product.columns), capabilities)
    batches = sizes.estimate(count(product.batch))
    rows = max(work // batches, 1)
    panels = batches * sizes.ceil_div(sizes.estimate(count(product.columns)), width * vectors)
    # Each row also takes a general register for its pointer.
    tallest = min((capabilities.vector_registers - vectors - 1) // vectors, 8)
    costs: Costs = {}
    known = isinstance(count(product.rows), int)
    for tile_rows in range(1, tallest + 1) if known else (1, tallest):
        tiles = sizes.ceil_div(rows, tile_rows)
        step = max(tile_rows * vectors, 8, 2 * vectors + 2) + 0.6 * vectors + 1
        for strip_tiles in (_MOST_STRIP_TILES, 12, 4) if known else (24,):
            items = panels * sizes.ceil_div(tiles, strip_tiles)
            waves = sizes.ceil_div(items, capabilities.compute_units) + 0.3
            costs[RegisterTiles(tile_rows, strip_tiles)] = waves * (panels * tiles / items + 0.3) * step
    return costs
