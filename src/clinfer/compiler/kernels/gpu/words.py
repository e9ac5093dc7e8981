"""The portable products move 32-bit words: a float, or two halves or four bytes along the depth.

So one set of templates serves every format. A *line* is what one multiply-add of a tile takes of the depth.
"""

from collections.abc import Sequence
from typing import ClassVar

from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.kernels.dots import add_dots, centre_of, centred
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.formats import BYTES, Format
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.precautions import HALF_SUMS, Precautions, Report

MOST_HALF_TERMS = 16


class Arithmetic:
    """Floats. A sum is a variable that holds four neighbouring columns."""

    per_word: ClassVar[int] = 1
    lines_a_word: ClassVar[int] = 1
    word: ClassVar[str] = "float"  # as stored
    line: ClassVar[str] = "float"  # as multiplied
    sum: ClassVar[str] = "float"
    nothing: ClassVar[str] = "0"  # what a sum starts from
    registers_a_sum: ClassVar[int] = 1
    effort: ClassVar[float] = 1.0  # of a line, beside one of floats
    most_lines: ClassVar[int] = 1 << 30  # in one stretch

    def __init__(self, writer: KernelWriter) -> None:
        self._writer = writer

    def lines(self, word: str) -> list[str]:
        return [word]

    def lines_of_four(self, words: str) -> list[str]:
        """Each for the four columns of a vector of words."""
        return [words]

    def begin(self, sums: Sequence[str]) -> str:
        """What stands before a stretch of lines."""
        return ""

    def add(self, total: str, left: str, rights: str) -> str:
        return self.fused(total, f"(float4)({left})", rights)

    def fused(self, total: str, left: str, right: str) -> str:
        """Intel's compiler often leaves a product and a sum apart. NVIDIA's has no function for halves."""
        if self._writer.capabilities.registers:
            return f"{total} = {self._writer.helper('multiply_add', 'any')}({left}, {right}, {total});"
        return f"{total} += {left} * {right};"

    def end(self, sums: Sequence[str], lines: int) -> str:
        return ""

    def check(self, sums: Sequence[str]) -> str:
        return ""


class Widened(Arithmetic):
    """Halves become floats before they are multiplied."""

    per_word, lines_a_word, word = 2, 2, "uint"

    def lines(self, word: str) -> list[str]:
        return [f"{self._writer.helper('unpack_halves')}({word}).{part}" for part in "xy"]

    def lines_of_four(self, words: str) -> list[str]:
        columns = [self.lines(f"{words}.s{column}") for column in range(4)]
        return [f"(float4)({', '.join(line)})" for line in zip(*columns, strict=True)]


class HalfDots(Arithmetic):
    per_word, word, line = 2, "uint", "uint"

    def add(self, total: str, left: str, rights: str) -> str:
        return f"{total} = {self._writer.helper('add_half_dots')}({total}, {left}, {rights});"


class ByteDots(Arithmetic):
    per_word, word, line, sum = 4, "uint", "uint", "int"

    def lines(self, word: str) -> list[str]:
        return [centred(word, centre_of(self._writer.capabilities))]

    def add(self, total: str, left: str, rights: str) -> str:
        dot = add_dots(self._writer)
        return " ".join(
            f"{total}.s{n} = {dot}({total}.s{n}, {left}, as_int({rights}.s{n}));" for n in range(4)
        )


class WidenedBytes(Arithmetic):
    """Without a dot product, a byte is best unpacked once for all the sums that it goes into."""

    per_word, lines_a_word, word, line, sum = 4, 4, "uint", "int", "int"

    def lines(self, word: str) -> list[str]:
        return [f"(int)({word} >> {shift} & 255u)" for shift in (0, 8, 16, 24)]

    def lines_of_four(self, words: str) -> list[str]:
        return [f"(as_int4({words} << {shift}) >> 24)" for shift in (24, 16, 8, 0)]

    def add(self, total: str, left: str, rights: str) -> str:
        return f"{total} = mad24((int4)({left}), {rights}, {total});"


class HalfSums(Arithmetic):
    """Even and odd terms are added apart, as a pair of halves, and join the float after a short stretch."""

    per_word, word, line = 2, "uint", "uint"
    nothing = "-0.0f"  # which a compiler need not add
    registers_a_sum, effort, most_lines = 2, 1.25, MOST_HALF_TERMS

    def begin(self, sums: Sequence[str]) -> str:
        self._writer.enable_halves()
        return "\n".join(
            f"half2 {', '.join(f'{total}_{column} = (half2)(0)' for column in range(4))};" for total in sums
        )

    def add(self, total: str, left: str, rights: str) -> str:
        pair = self._writer.helper("as_halves")
        return " ".join(
            self.fused(f"{total}_{column}", f"{pair}({left})", f"{pair}({rights}.s{column})")
            for column in range(4)
        )

    def end(self, sums: Sequence[str], lines: int) -> str:
        parts = ["({0}.x + {0}.y)"] if 2 * lines <= MOST_HALF_TERMS else ["{0}.x", "{0}.y"]
        fours = [
            ", ".join("(float)" + part.format(f"{{0}}_{column}") for column in range(4)) for part in parts
        ]
        return "\n".join(f"{total} += (float4)({four.format(total)});" for total in sums for four in fours)

    def check(self, sums: Sequence[str]) -> str:
        report = self._writer.report(Report("overflow", "", Precautions(avoided=(HALF_SUMS,))))
        return f"if (!isfinite(dot({' + '.join(sums)}, (float4)(1.0f)))) {report}"


def arithmetic_of(format: Format, device: Capabilities) -> type[Arithmetic]:
    if format == BYTES:
        return ByteDots if device.byte_dot else WidenedBytes
    if format.left != FLOAT16:
        return Arithmetic
    if format.bits:
        return Widened
    return HalfDots if device.half_dot else HalfSums if format.sums == FLOAT16 else Widened
