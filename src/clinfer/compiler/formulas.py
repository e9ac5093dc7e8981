"""Sizes as a straight-line program over numbered slots."""

from clinfer.compiler.ir.sizes import Atom, Expr, Size, terms_of
from clinfer.runtime.plan import Formula


class Formulas:
    def __init__(self) -> None:
        self.formulas: list[Formula] = []
        self._slots: dict[Size | Atom, int] = {}

    def slot(self, size: Size) -> int:
        if isinstance(size, Expr) and size.atom:
            return self._atom(size.atom)
        if size not in self._slots:
            terms = [[factor, *map(self._atom, monomial)] for monomial, factor in terms_of(size).items()]
            self._add(size, ["sum", *terms])
        return self._slots[size]

    def _atom(self, atom: Atom) -> int:
        if atom not in self._slots:
            assert not atom.varies, "only kernels know their loop variables"
            self._add(atom, ["given"] if atom.kind == "symbol" else [atom.kind, *map(self.slot, atom.args)])
        return self._slots[atom]

    def _add(self, key: Size | Atom, formula: Formula) -> None:
        self._slots[key] = len(self.formulas)
        self.formulas.append(formula)
