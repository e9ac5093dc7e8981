"""What the CPU's kernels can do."""

from collections.abc import Iterator

from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Attention, Tensor
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import codes
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.kernels.cpu import (
    attention,
    block_rows,
    few_queries,
    loops,
    nonzeros,
    product,
    windows,
    winograd,
)
from clinfer.compiler.kernels.dots import centre_of
from clinfer.compiler.schedule.formats import BYTES, PIECE, Format
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.compiler.schedule.target import Matrix, OperandRules, Traits
from clinfer.device.capabilities import Capabilities


class CpuFamily:
    chain_threads = 0

    def serves(self, device: Capabilities) -> bool:
        return device.family == "cpu"

    def traits(self, device: Capabilities) -> Traits:
        has_winograd = winograd.WinogradTiles.variant not in device.avoided_variants
        # Half activations would be converted again for every panel.
        return Traits(
            device.compute_units,
            panel=product.block_panel(device),
            vector=device.vector_width,
            has_winograd=has_winograd,
            skips_zeros=device.vector_width >= 8,
            zeroes_subnormals=True,
        )

    def multiplies(self, device: Capabilities, format: Format) -> bool:
        return True

    def operand_rules(self, device: Capabilities, format: Format) -> OperandRules:
        if format == BYTES:
            return OperandRules(format.left, 4, centre_of(device))
        return OperandRules(FLOAT32, PIECE if format.bits else 0)

    def pack(self, device: Capabilities, matrix: Matrix, format: Format) -> Tensor:
        return product.pack(matrix, format, device)

    def code_at(self, packed: Tensor, format: Format, depth: Size, column: Size) -> Value:
        across = packed.shape[2]
        word = packed.load((column // across, depth // format.codes_a_word, column % across))
        return codes.code_in(word, depth, format)

    def stages_rows(self, device: Capabilities, format: Format, depth: int) -> bool:
        return False

    def has_windows(self, device: Capabilities) -> bool:
        return False

    def fuses_attention(self, device: Capabilities, depth: int, features: int) -> bool:
        return attention.QueryLanes.variant not in device.avoided_variants

    def choices(self, device: Capabilities, group: Group, work: int) -> Iterator[Costs]:
        if isinstance(group.core, Product):
            yield block_rows.choices(group, device, work)
            plain = (winograd if group.core.winograd else product).choices(group, device, work)
            yield plain | nonzeros.choices(group, device, work)
        elif isinstance(group.core, Attention):
            yield few_queries.choices(group, device)
            yield attention.choices(group, device, work)
        else:
            yield windows.choices(group, device, work)
            yield loops.choices(group, device, work)
