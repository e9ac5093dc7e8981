"""The matrix instructions: D[m][n] = C[m][n] + the sum over k of A[m][k] B[k][n], shared among a subgroup.

In each, a lane has one n, and its share of B runs along k. So B takes the activations as they lie in memory,
A takes weights that were packed to suit, and a lane ends with neighbouring results of one row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from clinfer.compiler.ir.sizes import Size

# From a lane and the number of one of its elements. Each is a lane's part plus an element's.
Map = Callable[[Size, Size], tuple[Size, Size]]


@dataclass(frozen=True)
class Unit:
    lanes: int
    m: int
    n: int
    k: int
    a: Map  # to m and k
    b: Map  # to k and n
    d: Map  # to m and n
    call: str  # `a` and `b` are vectors of words
    per_word: int = 2  # halves, or four bytes
    signed_only: bool = False  # B's bytes are signed, like A's
    copies: int = 1  # of A and B, in one run of lanes after another
    has_lane_choice: bool = False  # the compiler must be told the number of lanes

    @property
    def owners(self) -> int:
        """The lanes that hold one copy."""
        return self.lanes // self.copies

    @property
    def a_length(self) -> int:
        return self.m * self.k // self.owners

    @property
    def b_length(self) -> int:
        return self.n * self.k // self.owners

    @property
    def d_length(self) -> int:
        return self.m * self.n // self.lanes

    def weight(self, lane: Size, element: Size) -> tuple[Size, Size]:
        """The column and depth for A, such that lane `l` gets the columns from `l // n * d_length` on."""
        m, k = self.a(lane, element)
        step = self.d(0, 1)[0]
        return m % step * self.d_length + m // step, k


def _wmma(name: str, length: int) -> str:
    return f"__builtin_amdgcn_{name}(as_half{length}(a), as_half{length}(b), sums)"


# RDNA4 numbers k otherwise than here. Any order gives the same sums, if A and B share it.
HALF_UNITS = {
    "amd-rdna3": Unit(
        32, 16, 16, 16,
        a=lambda lane, e: (lane % 16, e),
        b=lambda lane, e: (e, lane % 16),
        d=lambda lane, e: (2 * e + lane // 16, lane % 16),
        call=_wmma("wmma_f32_16x16x16_f16_w32", 16),
        copies=2,
    ),
    "amd-rdna4": Unit(
        32, 16, 16, 16,
        a=lambda lane, e: (lane % 16, lane // 16 * 8 + e),
        b=lambda lane, e: (lane // 16 * 8 + e, lane % 16),
        d=lambda lane, e: (lane // 16 * 8 + e, lane % 16),
        call=_wmma("wmma_f32_16x16x16_f16_w32_gfx12", 8),
    ),
    **dict.fromkeys(("amd-cdna", "amd-cdna3"), Unit(
        64, 16, 16, 16,
        a=lambda lane, e: (lane % 16, lane // 16 * 4 + e),
        b=lambda lane, e: (lane // 16 * 4 + e, lane % 16),
        d=lambda lane, e: (lane // 16 * 4 + e, lane % 16),
        call="__builtin_amdgcn_mfma_f32_16x16x16f16(as_half4(a), as_half4(b), sums, 0, 0, 0)",
    )),
    "intel-8": Unit(
        8, 8, 8, 16,
        a=lambda lane, e: (e // 2, 2 * lane + e % 2),
        b=lambda lane, e: (e, lane),
        d=lambda lane, e: (e, lane),
        call="intel_sub_group_f16_f16_matrix_mad_k16(as_int8(a), as_int8(b), sums)",
        has_lane_choice=True,
    ),
    "intel-16": Unit(
        16, 8, 16, 16,
        a=lambda lane, e: (e, lane),
        b=lambda lane, e: (e, lane),
        d=lambda lane, e: (e, lane),
        call="intel_sub_group_f16_f16_matrix_mad_k16(as_short8(a), as_int8(b), sums)",
        has_lane_choice=True,
    ),
}  # fmt: skip


def _wmma_of_bytes(name: str, words: int) -> str:
    return f"__builtin_amdgcn_{name}(true, as_int{words}(a), false, as_int{words}(b), sums, false)"


def _for_bytes(name: str, call: str, **changes: Any) -> Unit:
    return replace(HALF_UNITS[name], call=call, per_word=4, **changes)


BYTE_UNITS = {
    "amd-rdna3": _for_bytes("amd-rdna3", _wmma_of_bytes("wmma_i32_16x16x16_iu8_w32", 4)),
    "amd-rdna4": _for_bytes("amd-rdna4", _wmma_of_bytes("wmma_i32_16x16x16_iu8_w32_gfx12", 2)),
    "amd-cdna": _for_bytes(
        "amd-cdna",
        "__builtin_amdgcn_mfma_i32_16x16x16i8(as_int(a), as_int(b), sums, 0, 0, 0)",
        signed_only=True,
    ),
    "amd-cdna3": _for_bytes(
        "amd-cdna3",
        "__builtin_amdgcn_mfma_i32_16x16x32_i8(as_long(a), as_long(b), sums, 0, 0, 0)",
        k=32,
        a=lambda lane, e: (lane % 16, lane // 16 * 8 + e),
        b=lambda lane, e: (lane // 16 * 8 + e, lane % 16),
        signed_only=True,
    ),
    "intel-8": _for_bytes(
        "intel-8",
        "intel_sub_group_i8_u8_matrix_mad_k32(as_int8(a), b, sums)",
        k=32,
        a=lambda lane, e: (e // 4, 4 * lane + e % 4),
    ),
    "intel-16": _for_bytes(
        "intel-16",
        "intel_sub_group_i8_u8_matrix_mad_k32(as_short8(a), b, sums)",
        k=32,
        a=lambda lane, e: (e // 2, 2 * lane + e % 2),
    ),
}


def unit_of(name: str, in_bytes: bool) -> Unit:
    return (BYTE_UNITS if in_bytes else HALF_UNITS)[name]
