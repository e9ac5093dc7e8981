"""Einsum, as a chain of products of two operands."""

from collections import Counter
from collections.abc import Mapping, Sequence

from clinfer.compiler.ir import build
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, broadcast_index, broadcast_shape
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import require
from clinfer.compiler.ops.registry import operator

Labels = list[str]
Operand = tuple[Tensor, Labels]


def _labels(term: str, dots: int) -> Labels:
    """The axes under an ellipsis are numbered from the right, so that they broadcast."""
    before, ellipsis, after = term.partition("...")
    require(all(letter.isalpha() for letter in before + after), f"'{term}' is no term of an equation")
    return [*before, *(f".{number}" for number in reversed(range(dots * bool(ellipsis)))), *after]


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    given, arrow, asked = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    require(len(terms) == len(inputs), f"'{equation}' has {len(terms)} terms for {len(inputs)} inputs")
    dots = [x.rank - len(term.replace("...", "")) for x, term in zip(inputs, terms, strict=True)]
    operands = [(x, _labels(term, count)) for x, term, count in zip(inputs, terms, dots, strict=True)]
    extents: dict[str, Size] = {}
    for x, labels in operands:
        require(len(labels) == x.rank, f"'{equation}' doesn't fit an input of {x.rank} axes")
        for label, size in zip(labels, x.shape, strict=True):
            (extents[label],) = broadcast_shape([extents.get(label, 1)], [size])
    if not arrow:
        counts = Counter(letter for letter in given if letter.isalpha())
        asked = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    output = _labels(asked, max(dots))
    require(len(set(output)) == len(output) and set(output) <= extents.keys(), f"'{asked}' is no result")

    while len(operands) > 2:
        pair, rest = operands[:2], operands[2:]
        needed = {*output, *(label for _, labels in rest for label in labels)}
        kept = [label for label in dict.fromkeys(pair[0][1] + pair[1][1]) if label in needed]
        operands = [(_summed(pair, kept, extents), kept), *rest]
    return _summed(operands, output, extents)


def _summed(operands: Sequence[Operand], kept: Labels, extents: Mapping[str, Size]) -> Tensor:
    """The product of one or two operands, summed over the labels that are not kept."""
    every = dict.fromkeys(label for _, labels in operands for label in labels)
    summed = [label for label in every if label not in kept]

    def elements(index: Index, inner: Index) -> list[Value]:
        places = dict(zip(kept + summed, index + inner, strict=True))
        return [
            x.at(*broadcast_index([places[label] for label in labels], x.shape)) for x, labels in operands
        ]

    def pair(index: Index, inner: Index) -> tuple[Value, Value]:
        left, right = elements(index, inner)
        return left, right

    shape, inner = [extents[label] for label in kept], [extents[label] for label in summed]
    dtype = operands[0][0].dtype
    if len(operands) == 1:
        return build.reduce("sum", shape, inner, lambda *at: elements(*at)[0], dtype)
    return build.contract(shape, inner, pair, dtype)
