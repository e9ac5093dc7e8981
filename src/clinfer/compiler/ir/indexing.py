"""Moving between flat and many-axis indices."""

from collections.abc import Sequence

from clinfer.compiler.ir.sizes import (
    Atom,
    Expr,
    Size,
    by_variable,
    from_terms,
    maximum,
    minimum,
    position,
    product,
    terms_of,
    total,
)

Index = tuple[Size, ...]
Shape = tuple[Size, ...]


def row_major_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def offset_of(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return rejoin(total(place * stride for place, stride in zip(index, strides, strict=True)))


def ravel(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    return offset_of(index, row_major_strides(shape))


def flat_place(axes: Sequence[Atom]) -> Size:
    """Of a point among all of them, with the last axis innermost."""
    return ravel([*map(position, axes)], [axis.extent for axis in axes])


def unravel(flat: Size, shape: Sequence[Size]) -> Index:
    if 0 in shape or not shape:
        return (0,) * len(shape)
    index = []
    for extent in reversed(shape[1:]):
        index.append(flat % extent)
        flat = flat // extent
    index.append(0 if shape[0] == 1 else flat)
    return tuple(reversed(index))


def rejoin(size: Size) -> Size:
    """Undo splits whose parts are put together again: `c * (x // c) + x % c` is `x`."""
    while isinstance(size, Expr) and (joined := _rejoin_once(size)) is not None:
        size = joined
    return size


def _rejoin_once(size: Expr) -> Size | None:
    if not any(atom.kind == "mod" for atom in size.atoms):
        return None
    factors = by_variable(size)
    remainders = {key[0]: factor for key, factor in factors.items() if len(key) == 1 and key[0].kind == "mod"}
    for atom, factor in remainders.items():
        whole, divisor = atom.args
        quotient = whole // divisor
        for extent in (None, *dict.fromkeys(other.extent for other in remainders)):
            high = quotient if extent is None else quotient % extent
            parts = by_variable(high * divisor * factor)
            if any(parts) and all(factors.get(key) == part for key, part in parts.items() if key):
                joined = whole if extent is None else whole % (divisor * extent)
                return size + (joined - atom.expr - high * divisor) * factor
    return None


def stride_along(size: Size, axis: Atom) -> Size | None:
    """How much `size` grows for each step of `axis`, or None if the steps differ."""
    stride: Size = 0
    for variable, factor in by_variable(size).items():
        if variable == (axis,):
            stride = factor
        elif any(axis in atom.axes for atom in variable):
            return None
    return stride


def separate(size: Size, axes: frozenset[Atom]) -> tuple[Size, Size] | None:
    """`size` as a part in `axes` alone plus a part free of them, if no term mixes the two."""
    inside = {}
    for monomial, factor in terms_of(size).items():
        used: frozenset[Atom] = frozenset().union(*(atom.axes for atom in monomial))
        if used & axes:
            if used - axes:
                return None
            inside[monomial] = factor
    return from_terms(inside), size - from_terms(inside)


def is_multiple(size: Size, of: int) -> bool:
    return all(factor % of == 0 for factor in terms_of(size).values())


def reshaped_index(index: Sequence[Size], shape: Sequence[Size], source: Sequence[Size]) -> Index:
    """Where an element of a reshaped tensor lies in its source. Only axes that split or merge are mixed."""
    result: list[Size] = []
    start = 0
    for end in range(1, len(shape) + 1):
        count = product(shape[start:end])
        for stop in range(len(result), len(source) + 1):
            group = source[len(result) : stop]
            if product(group) == count and count != 0:
                result += unravel(ravel(index[start:end], shape[start:end]), group)
                start = end
                break
    return (*result, *unravel(ravel(index[start:], shape[start:]), source[len(result) :]))


def magnitude(size: Size) -> Size:
    """In terms of open sizes alone: what no sum of some of its terms exceeds, in either direction."""

    def of_atom(atom: Atom) -> Size:
        if atom.kind in ("axis", "lookup", "mod"):
            return magnitude(atom.extent)
        return magnitude(atom.args[0]) if atom.kind == "div" else total(map(magnitude, atom.args))

    return total(
        maximum(factor, -factor) * product(map(of_atom, variable))
        for variable, factor in by_variable(size).items()
    )


def is_one(size: Size) -> Size:
    """1 or 0."""
    return 1 - minimum(maximum(size - 1, 1 - size), 1)
