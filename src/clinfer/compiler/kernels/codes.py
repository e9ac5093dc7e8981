"""Weights of a few bits, as every family packs them: a word holds neighbours along the depth.

Even ones lie in its low half and odd ones in its high half, so that one shift and one mask give a pair.
"""

import functools
import operator

from clinfer.compiler.ir.dtypes import UINT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.target import Matrix


def shifts(format: Format) -> list[int]:
    return [number // 2 * format.bits + number % 2 * 16 for number in range(format.codes_a_word)]


def as_words(matrix: Matrix, format: Format) -> Tensor:
    """[column, word]."""

    def word(column: Size, number: Size) -> Value:
        first = number * format.codes_a_word
        codes = (
            matrix.element(0, first + part, column).cast(UINT32) << shift
            for part, shift in enumerate(shifts(format))
        )
        return functools.reduce(operator.or_, codes)

    return compute((matrix.columns, matrix.depth // format.codes_a_word), word)


def code_in(word: Value, place: Size, format: Format) -> Value:
    """The code at this place along the depth, from the word that holds it."""
    number = place % format.codes_a_word
    return word >> as_value(number // 2 * format.bits + number % 2 * 16, UINT32) & 2**format.bits - 1


def raised(words: str, shift: int, format: Format, width: int) -> str:
    """2^bits plus the code at that shift, as floats: it is moved to the top of their fraction."""
    top = 23 - format.bits
    moved = f"{words} << {top - shift}" if shift <= top else f"{words} >> {shift - top}"
    return f"as_float{width}(({moved}) & {2**format.bits - 1 << top:#x}u | {127 + format.bits << 23:#x}u)"
