"""The numbers that a product multiplies and adds."""

from dataclasses import dataclass, replace

import numpy as np

from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32


@dataclass(frozen=True)
class Operand:
    """Stored as `dtype`, an element stands for `(element - zero point) * scale`."""

    dtype: np.dtype
    has_scales: bool = False
    has_zero_points: bool = False
    block: int = 0  # the elements along the depth that share them; 0 is all


@dataclass(frozen=True)
class Format:
    left: Operand
    right: Operand
    # Integers are exact, though a kernel may hold them as floats. Halves join a float every few terms.
    sums: np.dtype

    def summed_in(self, sums: np.dtype) -> "Format":
        return replace(self, sums=sums)

    def is_plain(self, *dtypes: np.dtype) -> bool:
        """Whether both operands are just numbers, of the same one of these types."""
        return self.left == self.right and self.left in map(Operand, dtypes)


SINGLES = Format(Operand(FLOAT32), Operand(FLOAT32), FLOAT32)
HALVES = Format(Operand(FLOAT16), Operand(FLOAT16), FLOAT32)
