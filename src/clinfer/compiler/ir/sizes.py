"""Integer expressions for sizes and indices: polynomials over a few kinds of atom.

A size that is known is a plain `int`. `==` asks whether two sizes are known to be the same.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias, overload

import numpy as np

from clinfer.compiler.ir.interning import Interned
from clinfer.compiler.ir.once import Once

LARGEST = 2**31 - 1
TYPICAL_OPEN_SIZE = 64
_LONGEST_TEXT = 200
_BEYOND_ANY = 2**128  # keeps the bounds of nested products from growing to millions of digits

NO_ATOMS: frozenset[Atom] = frozenset()

_serials = itertools.count()
_interned: Interned[Atom] = Interned()


class NeedsSizes(Exception):
    """Lowering can't go on without the values of these open sizes."""

    def __init__(self, symbols: frozenset[Atom]) -> None:
        super().__init__(", ".join(sorted(map(repr, symbols))))
        self.symbols = symbols


def both(first: frozenset[Atom], second: frozenset[Atom]) -> frozenset[Atom]:
    """Most expressions have the very set of an operand, and sets take more memory than all else of them."""
    return first if second <= first else second if first <= second else first | second


class Atom:
    """A factor that is not a polynomial. Equal atoms are one object.

    kind      args
    symbol    (name,)          a size that is known only at run time
    axis      (extent,)        a loop variable from 0 up to its extent
    lookup    (value, extent)  an index that comes from data, and lies inside its extent
    div, mod, min, max  (left, right); division rounds down
    float32, float64    (left, right); the nearest such float to their quotient. Only the host computes one.
    """

    def __init__(self, kind: str, args: tuple[Any, ...], low: float, high: float) -> None:
        self.kind, self.args = kind, args
        self.low, self.high = max(low, -_BEYOND_ANY), min(high, _BEYOND_ANY)
        self.serial = next(_serials)
        self.typical = TYPICAL_OPEN_SIZE  # what `estimate` takes a symbol for
        self.estimates: dict[tuple[int, ...], int] = {}  # by its symbols' typical values
        self.axes: frozenset[Atom] = frozenset([self]) if kind == "axis" else NO_ATOMS
        self.symbols: frozenset[Atom] = frozenset([self]) if kind == "symbol" else NO_ATOMS
        self.reads_data = kind == "lookup"
        for arg in () if kind == "axis" else args:
            if not isinstance(arg, (int, str)):
                self.axes, self.symbols = both(self.axes, arg.axes), both(self.symbols, arg.symbols)
                self.reads_data |= arg.reads_data
        self.varies = bool(self.axes) or self.reads_data

    @Once
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    @Once
    def length(self) -> int:
        return 0 if self.kind == "symbol" else sum(map(length_of, self.args))

    @property
    def extent(self) -> Size:
        return self.args[-1]

    def __repr__(self) -> str:
        return self._text

    @Once
    def _text(self) -> str:
        """Shortened, since each layer's size may name the one before it several times."""
        if self.kind == "symbol":
            return str(self.args[0])
        if self.kind in ("axis", "lookup"):
            return f"{self.kind}{self.serial}"
        spelling = {"div": "({}) // ({})", "mod": "({}) % ({})"}.get(self.kind, self.kind + "({}, {})")
        text = spelling.format(*self.args)
        return text if len(text) <= _LONGEST_TEXT else f"{text[:40]}...#{zlib.crc32(text.encode()):x}"


def interned_atom(kind: str, args: tuple[Any, ...], low: float, high: float) -> Expr:
    found = _interned.get((kind, args)) or _interned.add((kind, args), Atom(kind, args, low, high))
    return found.expr


class Expr:
    """A sum of integer multiples of products of atoms. Never a bare constant."""

    __array_ufunc__ = None  # numpy scalars defer to our reflected operators

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @Once
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    @Once
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(itertools.chain(*self.terms)))

    @Once
    def atom(self) -> Atom | None:
        """The atom that this is, if it is no more than that."""
        return self.atoms[0] if self.terms == {self.atoms[:1]: 1} else None

    @Once
    def axes(self) -> frozenset[Atom]:
        return reduce(both, [atom.axes for atom in self.atoms])

    @Once
    def symbols(self) -> frozenset[Atom]:
        return reduce(both, [atom.symbols for atom in self.atoms])

    @Once
    def reads_data(self) -> bool:
        return any(atom.reads_data for atom in self.atoms)

    @Once
    def bounds(self) -> tuple[float, float]:
        total_low: float = 0
        total_high: float = 0
        for monomial, factor in self.terms.items():
            low: float = factor
            high: float = factor
            for atom in monomial:
                corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
                low, high = min(corners), max(corners)
            total_low, total_high = total_low + low, total_high + high
        return total_low, total_high

    @Once
    def by_variable(self) -> dict[Monomial, Size]:
        if not self.symbols:  # every atom varies
            return {**self.terms}
        grouped: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, factor in self.terms.items():
            variable = tuple(atom for atom in monomial if atom.varies)
            grouped.setdefault(variable, {})[tuple(atom for atom in monomial if not atom.varies)] = factor
        return {variable: from_terms(terms) for variable, terms in grouped.items()}

    def __add__(self, other: Size) -> Size:
        if type(other) is int and not other:
            return self
        return self._plus(other, 1)

    def _plus(self, other: Size, weight: int) -> Size:
        if not _is_size(other):
            return NotImplemented
        _add_to(terms := dict(self.terms), other, weight)
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if type(other) is int:
            return self if other == 1 else other and Expr({key: n * other for key, n in self.terms.items()})
        if not _is_size(other):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=_serial)) if right else left
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self._plus(other, -1)

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divmod(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divmod(other, self)[1]

    def __ge__(self, other: Size) -> bool:
        """True or False where the ranges settle it. Otherwise the plan must be built for known sizes."""
        difference = self - other
        if never_negative(difference) or never_negative(-1 - difference):
            return never_negative(difference)
        raise NeedsSizes(symbols_of(difference))

    def __gt__(self, other: Size) -> bool:
        return self >= other + 1

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __index__(self) -> int:
        raise NeedsSizes(self.symbols)

    def __repr__(self) -> str:
        parts = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + [repr(atom) for atom in monomial])
            for monomial, factor in self.terms.items()
        ]
        return " + ".join(parts).replace("+ -", "- ")


Size: TypeAlias = int | Expr
Monomial: TypeAlias = tuple[Atom, ...]


def _serial(atom: Atom) -> int:
    return atom.serial


def _is_size(candidate: object) -> bool:
    return isinstance(candidate, (int, Expr)) or (
        getattr(candidate, "shape", None) == () and hasattr(candidate, "__index__")
    )


def terms_of(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): int(size)}


def from_terms(terms: dict[Monomial, int]) -> Size:
    """It may keep the dictionary."""
    if 0 in terms.values():
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def total(sizes: Iterable[Size]) -> Size:
    parts = [size for size in sizes if type(size) is Expr or size]
    if len(parts) == 1 and type(parts[0]) is Expr:
        return parts[0]
    terms: dict[Monomial, int] = {}
    for size in parts:
        _add_to(terms, size, 1)
    return from_terms(terms)


def weighted_total(parts: Iterable[tuple[Size, int]]) -> Size:
    terms: dict[Monomial, int] = {}
    for size, weight in parts:
        _add_to(terms, size, weight)
    return from_terms(terms)


def _add_to(terms: dict[Monomial, int], size: Size, weight: int) -> None:
    if type(size) is Expr:
        for monomial, factor in size.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor * weight
    elif size:
        terms[()] = terms.get((), 0) + int(size) * weight


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def symbol(name: str, low: int = 0, high: int = LARGEST) -> Expr:
    return Atom("symbol", (name,), low, high).expr


def new_axis(extent: Size) -> Atom:
    return Atom("axis", (extent,), 0, max(bounds(extent)[1] - 1, 0))


def position(axis: Atom) -> Size:
    """An axis as an index. One of extent 1 is always at 0."""
    return 0 if axis.extent == 1 else axis.expr


def bounds(size: Size) -> tuple[float, float]:
    return size.bounds if isinstance(size, Expr) else (size, size)


def length_of(size: Size) -> int:
    """How many terms it has when it is written out."""
    return sum(1 + sum(atom.length for atom in monomial) for monomial in terms_of(size))


def axes_of(size: Size) -> frozenset[Atom]:
    return size.axes if isinstance(size, Expr) else NO_ATOMS


def symbols_of(size: Size) -> frozenset[Atom]:
    return size.symbols if isinstance(size, Expr) else NO_ATOMS


def reads_data(size: Size) -> bool:
    return isinstance(size, Expr) and size.reads_data


def by_variable(size: Size) -> dict[Monomial, Size]:
    """The coefficient of each product of atoms that vary inside a kernel."""
    return size.by_variable if isinstance(size, Expr) else {(): size}


def _extreme(size: Size, *, upper: bool) -> Size | None:
    """A bound in terms of open sizes alone, if the signs of the coefficients are known."""
    parts = []
    for variable, factor in by_variable(size).items():
        if not variable:
            parts.append(factor)
            continue
        positive = bounds(factor)[0] >= 0
        if len(variable) > 1 or not (positive or bounds(factor)[1] <= 0):
            return None
        parts.append(factor * (_largest(variable[0]) if positive == upper else int(variable[0].low)))
    return total(parts)


def _largest(atom: Atom) -> Size:
    if atom.kind in ("axis", "lookup", "mod") and not axes_of(atom.extent):
        return atom.extent - 1
    if atom.kind == "div" and (top := _extreme(atom.args[0], upper=True)) is not None:
        quotient = divide_exactly(top + 1, atom.args[1])
        if quotient is not None:
            return quotient - 1
    return int(atom.high)


def never_negative(size: Size) -> bool:
    if bounds(size)[0] >= 0:
        return True
    least = _extreme(size, upper=False) if isinstance(size, Expr) and size.symbols else None
    return least is not None and bounds(least)[0] >= 0


def within(index: Size, extent: Size) -> bool:
    if type(index) is Expr and type(extent) is int and not index.symbols:
        return index.bounds[0] >= 0 and index.bounds[1] < extent
    return never_negative(index) and never_negative(extent - 1 - index)


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """Polynomial long division, or None if it leaves a remainder."""

    def leading(size: Size) -> tuple[Monomial, int]:
        return max(terms_of(size).items(), key=lambda term: (len(term[0]), [*map(_serial, term[0])][::-1]))

    if divisor == 0:
        return None
    lead, lead_factor = leading(divisor)
    quotient: Size = 0
    while dividend != 0:
        monomial, factor = leading(dividend)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % lead_factor:
            return None
        step = from_terms({tuple(rest): factor // lead_factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`size` as `divisor * whole + rest`, with the terms that divide evenly in `whole`."""
    if isinstance(divisor, int):
        terms = terms_of(size)
        whole = from_terms({key: n // divisor for key, n in terms.items() if not key or n % divisor == 0})
    else:
        quotients = {key: divide_exactly(factor, divisor) for key, factor in by_variable(size).items()}
        whole = total(from_terms({key: 1}) * part for key, part in quotients.items() if part is not None)
    return whole, size - whole * divisor


def _common_factors(size: Size, divisor: Size) -> list[Size]:
    content = math.gcd(*terms_of(divisor).values())
    open_factors = [
        factor
        for factor in by_variable(size).values()
        if isinstance(factor, Expr) and bounds(factor)[0] >= 0 and divide_exactly(divisor, factor) is not None
    ]
    numbers = {math.gcd(factor, content) for factor in terms_of(size).values()} - {1}
    factors: list[Size] = [*open_factors, *sorted(numbers, reverse=True)]
    return [factor for factor in factors if factor != divisor]


def _divmod(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Floor division by a size that is not negative. Dividing by 0 gives 0: nothing is then indexed."""
    if not isinstance(divisor, Expr):
        divisor = int(divisor)
        if divisor < 0:
            quotient, remainder = _divmod(-size, -divisor)
            return quotient, -remainder
    if divisor == 0:
        return 0, 0
    if not isinstance(size, Expr):
        size = int(size)
        if isinstance(divisor, int):
            return divmod(size, divisor)
    # What reads data refers to tensors, and must not keep their weights alive.
    return (_divided if reads_data(size) or reads_data(divisor) else _remembered)(size, divisor)


def _divided(size: Size, divisor: Size) -> tuple[Size, Size]:
    whole, rest = _split(size, divisor)
    if rest == 0 or within(rest, divisor):
        return whole, rest
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split(rest, factor)
        smaller = divide_exactly(divisor, factor)
        if smaller is not None and (fine == 0 or within(fine, factor)):
            quotient, remainder = _divmod(coarse, smaller)
            return whole + quotient, remainder * factor + fine
    offset = terms_of(rest).get((), 0)
    inner = (rest - offset).atom if isinstance(rest, Expr) else None  # type: ignore[union-attr]
    if inner and inner.kind == "mod" and not offset and (ratio := divide_exactly(inner.extent, divisor)):
        quotient, remainder = _divmod(inner.args[0], divisor)
        return whole + _divmod(quotient, ratio)[1], remainder
    remainder = interned_atom("mod", (rest, divisor), 0, max(bounds(divisor)[1] - 1, 0))
    if inner and inner.kind == "div":
        return whole + _divmod(inner.args[0] + offset * inner.extent, inner.extent * divisor)[0], remainder
    corners = [top // max(bottom, 1) for top in bounds(rest) for bottom in bounds(divisor)]
    if min(corners) == max(corners):
        return whole + int(corners[0]), rest - int(corners[0]) * divisor
    return whole + interned_atom("div", (rest, divisor), min(corners), max(corners)), remainder


_remembered = lru_cache(1 << 12)(_divided)


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: Size) -> Size: ...
def ceil_div(size: Size, divisor: Size) -> Size:
    return _divmod(size + divisor - 1, divisor)[0]


@overload
def round_up(size: int, multiple: int) -> int: ...
@overload
def round_up(size: Size, multiple: int) -> Size: ...
def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def _choose(kind: str, left: Size, right: Size) -> Size:
    for lesser, greater in ((left, right), (right, left)):
        if never_negative(greater - lesser):
            return lesser if kind == "min" else greater
    pick = min if kind == "min" else max
    low, high = map(pick, bounds(left), bounds(right))
    return interned_atom(kind, tuple(sorted((left, right), key=repr)), low, high)


def minimum(left: Size, right: Size) -> Size:
    return _choose("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _choose("max", left, right)


def clamp(size: Size, low: Size, high: Size) -> Size:
    """`low` wins where the range is empty."""
    return maximum(minimum(size, high), low)


def apply(kind: str, left: Size, right: Size) -> Size:
    if kind in ("div", "mod"):
        return _divmod(left, right)[kind == "mod"]
    if kind in ("min", "max"):
        return _choose(kind, left, right)
    assert isinstance(right, int)
    most = int(np.finfo(np.float32).max) * right
    low, high = (int(np.dtype(kind).type(min(max(end, -most), most) / right)) for end in bounds(left))
    return low if low == high else interned_atom(kind, (left, right), low, high)


def estimate(size: Size) -> int:
    """A stand-in for cost rules, which must choose before open sizes are known. They divide by it."""
    return abs(typical_value(size)) or 1 if isinstance(size, Expr) else size


def typical_value(size: Size) -> int:
    def typical(atom: Atom) -> int:
        if atom.kind in ("symbol", "axis", "lookup"):
            return int(min(max(atom.typical, atom.low), atom.high))
        key = tuple(symbol.typical for symbol in atom.symbols)
        if key not in atom.estimates:
            atom.estimates[key] = int(apply(atom.kind, *map(typical_value, atom.args)))
        return atom.estimates[key]

    return sum(factor * math.prod(map(typical, monomial)) for monomial, factor in terms_of(size).items())


def is_static(sizes: Sequence[Size]) -> bool:
    return not any(isinstance(size, Expr) for size in sizes)
