"""The parts of an address that come from data, and differ from lane to lane."""

from collections.abc import Set

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.values import Value


def lookups_in(load: Value, lanes: Set[Atom]) -> list[Atom]:
    atoms = getattr(load.index[0], "atoms", ())
    return [atom for atom in atoms if atom.reads_data and not atom.axes.isdisjoint(lanes)]


def vector_lookups(load: Value, lanes: Set[Atom]) -> dict[Atom, Size]:
    """Each with its stride, if all of them can be worked out in vectors. A check goes lane by lane."""
    own, strides = lookups_in(load, lanes), {}
    for variable, stride in sizes.by_variable(load.index[0]).items():
        if any(atom in own for atom in variable):
            is_plain = len(variable) == 1 and variable[0].kind == "lookup" and sizes.never_negative(stride)
            if not is_plain or any(part.op in ("checked", "hole") for part in walk(variable[0].args[0])):
                return {}
            strides[variable[0]] = stride
    return strides
