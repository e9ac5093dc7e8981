"""A family of kernels: one kind of loop nest, with the packing of weights that it reads."""

from collections.abc import Iterator
from typing import Protocol

from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels.choice import Costs
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.groups import Group
from clinfer.compiler.schedule.target import Matrix, OperandRules, Traits
from clinfer.device.capabilities import Capabilities


class Family(Protocol):
    chain_threads: int  # the work-group size of a chain that holds its products; 0 if it has no chains

    def serves(self, device: Capabilities) -> bool: ...

    def traits(self, device: Capabilities) -> Traits: ...

    def multiplies(self, device: Capabilities, format: Format) -> bool: ...

    def operand_rules(self, device: Capabilities, format: Format) -> OperandRules: ...

    def pack(self, device: Capabilities, matrix: Matrix, format: Format) -> Tensor: ...

    def code_at(self, packed: Tensor, format: Format, depth: Size, column: Size) -> Value:
        """One of the codes that `pack` was given."""

    def stages_rows(self, device: Capabilities, format: Format, depth: int) -> bool: ...

    def has_windows(self, device: Capabilities) -> bool: ...

    def fuses_attention(self, device: Capabilities, depth: int, features: int) -> bool:
        """Whether it does so in any format."""

    def choices(self, device: Capabilities, group: Group, work: int) -> Iterator[Costs]:
        """Those of each template that may serve, the better first. The costs are in a template's own unit."""
