"""Evaluates size expressions with plain integers, and none of the code under test."""

import math

from clinfer.compiler.ir.sizes import Expr

MEANINGS = {"div": lambda a, b: a // b, "mod": lambda a, b: a % b, "min": min, "max": max}


def value_of(size, values):
    if not isinstance(size, Expr):
        return size

    def atom_value(atom):
        if atom in values:
            return values[atom]
        return MEANINGS[atom.kind](*(value_of(arg, values) for arg in atom.args))

    return sum(factor * math.prod(map(atom_value, atoms)) for atoms, factor in size.terms.items())
