"""Inverts the index of a reshape or a transposition, so that its reader can run in its producer's store."""

from collections.abc import Sequence

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import Index, rejoin, unravel
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom, Expr, Size


def invert(index: Index, axes: Sequence[Atom], shape: Sequence[Size], at: Index) -> dict[Atom, Size] | None:
    """The values of `axes` for which `index` is `at`, if it visits each element of `shape` exactly once."""
    places: Index = tuple(axis.expr for axis in axes)
    while (atom := _first_division(index)) is not None:
        whole, divisor = atom.args
        high = sizes.divide_exactly(whole.atom.extent, divisor)
        if high is None:
            return None
        digits = sizes.position(sizes.new_axis(high)) * divisor + sizes.position(sizes.new_axis(divisor))
        index, places = substitute((index, places), {whole.atom: digits})
    solved: dict[Atom, Size] = {}
    for place, extent, given in zip(index, shape, at, strict=True):
        chain = _digits(place)
        if chain is None or sizes.product(axis.extent for axis in chain) != extent or solved.keys() & chain:
            return None
        solved.update(zip(chain, unravel(given, [axis.extent for axis in chain]), strict=True))
    if any(not sizes.axes_of(place) <= solved.keys() for place in places):
        return None
    return {axis: rejoin(place) for axis, place in zip(axes, substitute(places, solved), strict=True)}


def _first_division(index: Sequence[Size]) -> Atom | None:
    """A division of a bare axis."""
    for place in index:
        for atom in place.atoms if isinstance(place, Expr) else ():
            if atom.kind in ("div", "mod") and atom.axes and not sizes.axes_of(atom.extent):
                whole = atom.args[0]
                found = atom if whole.atom and whole.atom.kind == "axis" else _first_division([whole])
                if found is not None:
                    return found
    return None


def _digits(place: Size) -> list[Atom] | None:
    """The axes of a mixed-radix number, most significant first."""
    factors = {key: factor for key, factor in sizes.by_variable(place).items() if factor != 0}
    chain: list[Atom] = []
    while factors:
        weight = sizes.product(axis.extent for axis in chain)
        key = next((key for key, factor in factors.items() if factor == weight), ())
        if len(key) != 1 or key[0].kind != "axis":
            return None
        chain.insert(0, key[0])
        del factors[key]
    return chain
