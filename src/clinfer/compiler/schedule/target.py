"""What the schedule needs to know about the kernels that will run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.groups import Group


@dataclass(frozen=True)
class OperandRules:
    """How a product reads its left operand."""

    dtype: np.dtype
    alignment: int  # it reads this many neighbours along the last inner axis at once; 0 takes any stride
    centre: int = 0  # it takes this from each byte


@dataclass(frozen=True)
class Matrix:
    """A product's right operand. `element(batch, depth, column)` is 0 outside it."""

    batch: Size
    depth: Size
    columns: Size
    element: Callable[[Size, Size, Size], Value]


@dataclass(frozen=True)
class Traits:
    lanes: int  # roughly how many independent reductions keep the device busy
    half_activations: bool = False
    half_sums: bool = False  # a product of halves is faster if it may add a few terms as halves
    panel: int = 16  # columns whose blocks' scales lie side by side
    vector: int = 1  # columns that a product multiplies at once, so that fewer waste lanes
    has_winograd: bool = False
    skips_zeros: bool = False  # a product of floats is faster where its activations are 0
    zeroes_subnormals: bool = False
    cuts_depths: bool = False  # a small product of halves fills the device only if its depth is shared
    sorts_updates: bool = False  # a scatter that combines them has too few lines to fill the device
    has_levels: bool = False  # short kernels that need nothing of each other run side by side


class Target(Protocol):
    @property
    def traits(self) -> Traits: ...

    def operand_rules(self, format: Format) -> OperandRules: ...

    def pack(self, matrix: Matrix, format: Format) -> Tensor: ...

    def fuses_attention(self, depth: int, features: int) -> bool: ...

    def code_at(self, packed: Tensor, format: Format, depth: Size, column: Size) -> Value: ...

    def stages_rows(self, format: Format, depth: int) -> bool:
        """Whether a product can have a prologue."""

    def slides_window(self, alone: Group, with_window: Group) -> bool:
        """Whether a product is better off with its window, than followed by it."""
