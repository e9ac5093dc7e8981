"""A few rows times weights in blocks, on a CPU: the codes go from memory straight into the sums."""

from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels import codes
from clinfer.compiler.kernels.choice import Choice, Costs, ranked
from clinfer.compiler.kernels.cpu.product import panel_names
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.formats import PIECE
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.device.capabilities import Capabilities

_FEW_ROWS = 4  # with more, it pays to widen the weights once for all of them


@dataclass(frozen=True)
class BlockRows(Choice):
    variant = "cpu-block-rows"
    tile_rows: int

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        assert holes.product.factors is not None
        names, tiles = panel_names(holes, writer.capabilities), sizes.ceil_div(holes.rows, self.tile_rows)
        piece = min(holes.product.factors.size, PIECE)
        body = writer.render(
            "cpu/block_rows.cl", **names, tile_rows=self.tile_rows, tiles=tiles, piece=piece, codes=codes
        )
        return writer.finish("product", body, tiles * names["panels"], 1)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    assert isinstance(group.core, Product)
    is_few = group.core.format.bits and work <= _FEW_ROWS
    return ranked([BlockRows(min(work, 2)), BlockRows(1)] if is_few else [])
