"""Products on a CPU that leave out the zeros among their activations, where a work-item finds enough."""

import itertools
from dataclasses import dataclass
from typing import Any

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.kernels.cpu import product as dense
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.writer import KernelWriter, function_text
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.device.capabilities import Capabilities

_VECTORS = range(4, 12 + 1)  # of a row's sums: fewer wait for each other, and more gain nothing
_FEW_VECTORS = 6  # up to so many, two rows go side by side
_FEWEST_ROWS = 32  # fewer wait for the weights, and between them need most. One alone reads only its own
_LEAST_DEPTH = 128  # a shallower product waits for its results to be stored
_PIECE_BYTES = 32 << 10  # of weights, which must fit the nearest cache
_DENSEST = 65  # percent of the activations that aren't zero, up to which it pays
_USUAL_SHARE = 0.7  # of the time for all terms


@dataclass(frozen=True)
class NonzeroTiles(dense.RegisterTiles):
    variant = "cpu-nonzeros"
    item_panels: int  # that a row takes together

    def share_out(
        self, writer: KernelWriter, holes: ProductHoles, tiles: Size, band_panels: int
    ) -> dict[str, Any]:
        device = writer.capabilities
        width, vectors = dense.panel_shape(holes.columns, device)
        steps = function_text(
            "cpu/nonzero_steps.cl",
            width=width,
            vectors=vectors,
            panels=self.item_panels,
            together=2 if self.tile_rows > 1 and self.item_panels * vectors <= _FEW_VECTORS else 1,
            piece=64 if 64 * self.item_panels * vectors * width * 4 <= _PIECE_BYTES else 32,
            densest=_DENSEST,
            has_prefetch=device.has_prefetch,
        )
        writer.define("add_nonzeros", steps)
        return {
            "skips_zeros": True,
            "item_panels": self.item_panels,
            "band_panels": max(size for size in range(1, band_panels + 1) if self.item_panels % size == 0),
            "bands": sizes.ceil_div(holes.columns, width * vectors * self.item_panels),
            "strips": sizes.ceil_div(tiles, self.strip_tiles),
        }


def choices(group: Group, device: Capabilities, work: int) -> Costs:
    """In the unit of the plain product's costs."""
    assert isinstance(group.core, Product)
    if not group.core.skips_zeros:
        return {}
    product = dense.with_longest_run(group.core)
    width, vectors = dense.panel_shape(count(product.columns), device)
    is_run = stride_along(product.left.index[0], product.inner[-1]) == 1
    if not is_run or dense.chunk_of(product) % width or int(count(product.inner)) < _LEAST_DEPTH:
        return {}
    panels, batches = -(-int(count(product.columns)) // (width * vectors)), int(count(product.batch))
    rows, tallest = max(work // batches, 1), dense.tallest_tile(vectors, device)
    if 1 < rows < _FEWEST_ROWS or width < 8:
        return {}
    is_known = isinstance(count(product.rows), int)
    costs: Costs = {}
    for item_panels, tile_rows, strip_tiles in itertools.product(
        (size for size in range(1, _VECTORS.stop) if panels % size == 0 and size * vectors in _VECTORS),
        [1] if rows == 1 else [tallest - 1, tallest] if is_known else [tallest],
        (18, 10, 5) if is_known else [12],
    ):
        tiles = -(-rows // tile_rows)
        strips = -(-tiles // strip_tiles)
        waves = -(-batches * strips * panels // item_panels // device.compute_units) + dense.straggling(
            device
        )
        fetching = 0.3 if rows == 1 else 8 / tile_rows  # the weights, in tiles
        item = item_panels * (-(-tiles // strips) + fetching) * (1 + 0.8 / (item_panels * vectors))
        cost = waves * item * dense.step_cost(tile_rows, vectors) * _USUAL_SHARE
        costs[NonzeroTiles(tile_rows, strip_tiles, item_panels)] = cost
    return costs
