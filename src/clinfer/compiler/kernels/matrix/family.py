"""What the matrix units' kernels can do. The portable ones take the rest."""

from collections.abc import Iterator
from dataclasses import replace

from clinfer.compiler.ir.signs import SIGN
from clinfer.compiler.ir.tensor import Attention, Tensor
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.kernels.gpu import few_queries
from clinfer.compiler.kernels.gpu.family import GpuFamily
from clinfer.compiler.kernels.matrix import attention, product
from clinfer.compiler.kernels.matrix.units import HALF_UNITS, unit_of
from clinfer.compiler.schedule.formats import BYTES, HALVES, Format
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.compiler.schedule.target import Matrix, OperandRules, Traits
from clinfer.device.capabilities import Capabilities


class MatrixFamily(GpuFamily):
    def serves(self, device: Capabilities) -> bool:
        unit = HALF_UNITS.get(device.matrix_unit)
        return (
            unit is not None and device.max_work_group >= 4 * unit.lanes and device.local_memory >= 32 << 10
        )

    def traits(self, device: Capabilities) -> Traits:
        return replace(super().traits(device), half_sums=False)

    def multiplies(self, device: Capabilities, format: Format) -> bool:
        return format in (HALVES, BYTES) and product.UnitTiles.variant not in device.avoided_variants

    def operand_rules(self, device: Capabilities, format: Format) -> OperandRules:
        is_signed = unit_of(device.matrix_unit, format == BYTES).signed_only
        return replace(super().operand_rules(device, format), centre=SIGN * is_signed)

    def pack(self, device: Capabilities, matrix: Matrix, format: Format) -> Tensor:
        return product.pack(matrix, unit_of(device.matrix_unit, format == BYTES), format)

    def stages_rows(self, device: Capabilities, format: Format, depth: int) -> bool:
        return False

    def has_windows(self, device: Capabilities) -> bool:
        return False

    def choices(self, device: Capabilities, group: Group, work: int) -> Iterator[Costs]:
        if isinstance(group.core, Attention):
            yield few_queries.choices(group, device)
        if group.core:
            yield (product if isinstance(group.core, Product) else attention).choices(group, device, work)
