"""Products and convolutions by Winograd's inner product, for a CPU whose adders would else stand idle."""

import itertools
import math
from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.cpu.product import define_steps, panel_names, panel_shape, step_cost, zeros
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, function_text
from clinfer.compiler.schedule.crossing import FEWEST_ROWS, RUN, USUAL_SIZE
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.device.capabilities import Capabilities

_WIDTH, _TILE_SUMS = 16, 20
_DEEPEST_BLOCK, _WIDEST_BAND = 512, 768
_NEAR_BYTES = 16 << 10  # of weights, which then stay in the nearest cache even if two threads share it
_GAIN = 1.42
# In multiplications: to scale a row, for each term and once; to check a row of a panel; to put a sum aside.
_TERM_COST, _ROW_COST, _CHECK_COST, _PAUSE_COST = 0.6, 100, 60, 2


def _depths(product: Product, vectors: int) -> tuple[int, int]:
    """Of a block, for which a row is scaled and checked, and of the parts in which all tiles take it."""
    runs = range(RUN, _DEEPEST_BLOCK + 1, RUN)
    block = max(size for size in runs if product.inner[-1].extent % size == 0)
    near = _NEAR_BYTES // (4 * _WIDTH * vectors)
    return block, max(size for size in runs if block % size == 0 and size <= 3 * near // 2)


def _strips(rows: Size, places: int, bands: int, device: Capabilities) -> Size:
    """One place of each is for the zeros. Work-items are long, so every core gets equally many."""
    even = device.compute_units // math.gcd(bands, device.compute_units)
    return sizes.minimum(sizes.round_up(sizes.ceil_div(rows, places - 1), even), rows)


@dataclass(frozen=True)
class CrossedTiles(Choice):
    variant = "cpu-crossed"
    strip_tiles: int  # that one work-item takes, at most
    band_panels: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes, device = ProductHoles(writer, group), writer.capabilities
        names = panel_names(holes, device)
        block, part = _depths(holes.product, vectors := names["vectors"])
        shape = {"tile_rows": _TILE_SUMS // vectors, "vectors": vectors, "fetches": device.has_prefetch}
        bands = names["panels"] // self.band_panels
        strips = _strips(holes.rows, self.strip_tiles * shape["tile_rows"], bands, device)
        space = "__global const float"
        define_steps(writer, holes, 1, block, 4, is_dense=True, left=space, weights=space, fetched_lines=0)
        writer.define(
            "levelling", function_text("cpu/levelling.cl", size=USUAL_SIZE, fetches=device.has_prefetch)
        )
        writer.define("crossing", function_text("cpu/crossed_steps.cl", **shape))
        body = writer.render(
            "cpu/crossed.cl",
            **names | shape,
            strip_tiles=self.strip_tiles,
            band_panels=self.band_panels,
            strips=strips,
            block=block,
            part=part,
            usual_sum=math.sqrt(block) * USUAL_SIZE**2,
            zeros=writer.buffer(zeros(block)) if holes.bounds else "",
        )
        return writer.finish("crossed", body, strips * bands, 1)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    """In the unit of the plain product's costs."""
    product = group.core
    assert isinstance(product, Product)
    if not product.is_level or product.winograd or work < FEWEST_ROWS or product.inner[-1].extent % RUN:
        return {}
    width, vectors = panel_shape(columns := int(count(product.columns)), capabilities)
    panels, rest = divmod(columns, _WIDTH * vectors)
    if rest or width != _WIDTH or vectors == 1 or stride_along(product.left.index[0], product.inner[-1]) != 1:
        return {}
    (block, part), tile_rows, costs = _depths(product, vectors), _TILE_SUMS // vectors, Costs()
    step = step_cost(tile_rows, vectors) / _GAIN + tile_rows * (
        _CHECK_COST / block + vectors * _PAUSE_COST / part
    )
    bands = [size for size in range(1, _WIDEST_BAND // (_WIDTH * vectors) + 1) if panels % size == 0]
    for strip_rows, band_panels in itertools.product((50, 70, 100, 130, 200, 260), bands):
        if 4 * strip_rows * (block + band_panels * _WIDTH * vectors) > capabilities.cache_bytes * 5 // 8:
            continue
        strip_tiles = math.ceil(strip_rows / tile_rows)
        strips = int(_strips(work, strip_tiles * tile_rows, panels // band_panels, capabilities))
        tiles = math.ceil((math.ceil(work / strips) + 1) / tile_rows)
        item = band_panels * (tiles + 0.3) * step + tiles * tile_rows * (_TERM_COST + _ROW_COST / block)
        waves = math.ceil(strips * panels / band_panels / capabilities.compute_units) + 0.05
        costs[CrossedTiles(strip_tiles, band_panels)] = waves * item
    return costs
