"""What the tensor cores' kernels can do. The portable ones take the rest."""

from collections.abc import Iterator
from dataclasses import replace

from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import codes
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.kernels.gpu import few_queries
from clinfer.compiler.kernels.gpu.family import GpuFamily
from clinfer.compiler.kernels.gpu.product import can_stage
from clinfer.compiler.kernels.nvidia import attention, few_rows, product
from clinfer.compiler.kernels.nvidia.tiles import WarpTiles
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.compiler.schedule.target import Matrix, OperandRules, Traits
from clinfer.device.capabilities import Capabilities


class NvidiaFamily(GpuFamily):
    chain_threads = 128

    def serves(self, device: Capabilities) -> bool:
        return device.tensor_cores

    def traits(self, device: Capabilities) -> Traits:
        return replace(super().traits(device), half_sums=False, cuts_depths=True)

    def multiplies(self, device: Capabilities, format: Format) -> bool:
        is_usable = WarpTiles.variant not in device.avoided_variants
        return format.left != FLOAT32 and is_usable and device.max_work_group >= self.chain_threads

    def operand_rules(self, device: Capabilities, format: Format) -> OperandRules:
        return replace(super().operand_rules(device, format), centre=0)

    def pack(self, device: Capabilities, matrix: Matrix, format: Format) -> Tensor:
        return product.pack(matrix, format)

    def code_at(self, packed: Tensor, format: Format, depth: Size, column: Size) -> Value:
        place = depth // 8 % 4 * 16 + depth // 32 % 2 * 8 + depth % 8
        return codes.code_in(packed.load((depth // 64, column, place // format.codes_a_word)), place, format)

    def stages_rows(self, device: Capabilities, format: Format, depth: int) -> bool:
        return can_stage(device, few_rows.FewRows.variant, format, 8 * depth)

    def has_windows(self, device: Capabilities) -> bool:
        return True

    def choices(self, device: Capabilities, group: Group, work: int) -> Iterator[Costs]:
        if isinstance(group.core, Product):
            yield {} if group.core.window else few_rows.choices(group, device, work)
        elif group.core:
            yield few_queries.choices(group, device)
        if group.core:
            yield (product if isinstance(group.core, Product) else attention).choices(group, device, work)
