"""What the schedule needs to know about the kernels that will run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ir.values import Value


@dataclass(frozen=True)
class OperandRules:
    """How a product reads its left operand."""

    dtype: np.dtype
    alignment: int  # it reads this many neighbours along the last inner axis at once; 0 takes any stride


@dataclass(frozen=True)
class Matrix:
    """A product's right operand. `element(batch, depth, column)` is 0 outside it."""

    batch: Size
    depth: Size
    columns: Size
    element: Callable[[Size, Size, Size], Value]


class Target(Protocol):
    @property
    def half_activations(self) -> bool: ...

    @property
    def lanes(self) -> int:
        """Roughly how many independent reductions keep the device busy."""

    @property
    def has_winograd(self) -> bool: ...

    @property
    def zeroes_subnormals(self) -> bool: ...

    def operand_rules(self, half: bool) -> OperandRules: ...

    def pack(self, matrix: Matrix, half: bool) -> Tensor: ...

    def fuses_attention(self, depth: int, features: int) -> bool: ...
