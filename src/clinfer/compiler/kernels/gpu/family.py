"""What the portable GPU kernels can do."""

from collections.abc import Iterator

from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Attention, Tensor
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import codes
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.kernels.dots import centre_of
from clinfer.compiler.kernels.gpu import attention, few_queries, loops, product
from clinfer.compiler.schedule.formats import BYTES, PIECE, Format
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.compiler.schedule.target import Matrix, OperandRules, Traits
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.precautions import HALF_SUMS


class GpuFamily:
    chain_threads = 256

    def serves(self, device: Capabilities) -> bool:
        return device.family == "gpu"

    def traits(self, device: Capabilities) -> Traits:
        half_sums = device.half_sums and not device.half_dot and HALF_SUMS not in device.avoided_variants
        return Traits(
            2 * device.compute_units,
            half_activations=True,
            half_sums=half_sums,
            sorts_updates=True,
            has_levels=device.chains,
        )

    def multiplies(self, device: Capabilities, format: Format) -> bool:
        return True

    def operand_rules(self, device: Capabilities, format: Format) -> OperandRules:
        alignment = PIECE if format.bits else 16 // format.left.itemsize
        return OperandRules(format.left, alignment, centre_of(device) * (format == BYTES))

    def pack(self, device: Capabilities, matrix: Matrix, format: Format) -> Tensor:
        return product.pack(matrix, format, device)

    def code_at(self, packed: Tensor, format: Format, depth: Size, column: Size) -> Value:
        return codes.code_in(packed.load((depth // format.codes_a_word, column)), depth, format)

    def stages_rows(self, device: Capabilities, format: Format, depth: int) -> bool:
        return product.can_stage(device, product.FewRows.variant, format, depth)

    def has_windows(self, device: Capabilities) -> bool:
        return device.fast_local_memory and product.LocalTiles.variant not in device.avoided_variants

    def fuses_attention(self, device: Capabilities, depth: int, features: int) -> bool:
        is_avoided = attention.KeyTiles.variant in device.avoided_variants
        return not is_avoided and bool(attention.fitting(depth, features, device))

    def choices(self, device: Capabilities, group: Group, work: int) -> Iterator[Costs]:
        core = group.core
        if isinstance(core, Attention):
            yield few_queries.choices(group, device)
        template = (
            product if isinstance(core, Product) else attention if isinstance(core, Attention) else loops
        )
        yield template.choices(group, device, work)
