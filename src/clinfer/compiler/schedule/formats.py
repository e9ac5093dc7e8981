"""The numbers that a product multiplies and adds."""

from dataclasses import dataclass, replace

import numpy as np

from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32


@dataclass(frozen=True)
class Format:
    left: np.dtype
    right: np.dtype
    sums: np.dtype = FLOAT32  # halves join a float every few terms
    bits: int = 0  # of each weight, if they are codes in blocks. `right` is then the word that holds several.

    def summed_in(self, sums: np.dtype) -> "Format":
        return replace(self, sums=sums)

    def in_blocks(self, bits: int) -> "Format":
        return replace(self, right=UINT32, bits=bits)

    @property
    def codes_a_word(self) -> int:
        return 32 // self.bits


SINGLES = Format(FLOAT32, FLOAT32)
HALVES = Format(FLOAT16, FLOAT16)
BYTES = Format(UINT8, INT8, INT32)
PIECE = 32  # a product of blocks has a multiple of this depth
