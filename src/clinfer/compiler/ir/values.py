"""Scalar expressions: what one element is, as a function of its index. Equal values are one object."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import COMPARISONS, MEANINGS, REDUCTIONS, Arithmetic
from clinfer.compiler.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, computed_in, highest, lowest
from clinfer.compiler.ir.indexing import Index, magnitude
from clinfer.compiler.ir.interning import Interned
from clinfer.compiler.ir.notes import presume
from clinfer.compiler.ir.once import Once
from clinfer.compiler.ir.sizes import NO_ATOMS, Atom, Expr, Size, both
from clinfer.runtime.precautions import SHORT_SIZES

Mask = tuple[Size, ...]  # holds where none of these is negative
_interned: Interned[Value] = Interned()


class Value(Arithmetic):
    """
    op        args
    const     (text,)                      see `number`
    index     (size,)                      a size or an index, as int64
    holds     (size,)                      whether it is at least 0
    load      (source, index, mask)        0 where the mask fails, and then memory is not touched
    checked   (value, extent, node, mask)  clamps the value into its extent; reports the node if outside
    after     (value, load)                the value, once all of the load's tensor has been written
    log_total (value,)                     of an attention's result: the logarithm of its softmax's divisor
    hole      (name,)                      filled in by a kernel template
    cast, bitcast (value,);  round_to (value, type name)
    sum, product, greatest, least  (value, axes)
    and the elementwise operations of `arithmetic.MEANINGS`
    """

    op: str
    args: tuple[Any, ...]
    dtype: np.dtype
    axes: frozenset[Atom]  # the loop variables that it depends on
    symbols: frozenset[Atom]
    reads_data: bool
    parts: list[Value | Expr]

    def __new__(cls, op: str, args: tuple[Any, ...], dtype: np.dtype) -> Value:
        key = (op, args, dtype)
        value = _interned.get(key)
        if value is None:
            value = super().__new__(cls)
            value.op, value.args, value.dtype = op, args, dtype
            value.parts, axes, symbols, reads_data = [], NO_ATOMS, NO_ATOMS, op in ("load", "hole", "checked")
            for arg in args:
                for part in arg if type(arg) is tuple else (arg,):
                    if type(part) is Value or type(part) is Expr:
                        value.parts.append(part)
                        axes, symbols = both(axes, part.axes), both(symbols, part.symbols)
                        reads_data = reads_data or part.reads_data
            value.axes, value.symbols, value.reads_data = axes, symbols, reads_data
            if op in REDUCTIONS:
                value.axes -= frozenset(args[1])
                value.symbols = value.symbols.union(*(sizes.symbols_of(axis.extent) for axis in args[1]))
            value = _interned.add(key, value)
        return value

    @Once
    def inner_loads(self) -> tuple[Value, ...]:
        return tuple(loads_in(*self.parts))

    @property
    def number(self) -> Any:
        """A constant's value. It is kept as text, under which NaN equals itself and -0.0 differs from 0.0."""
        return float(self.args[0]) if self.dtype.kind == "f" else int(self.args[0])

    def is_number(self, number: float) -> bool:
        return self.op == "const" and self.number == number

    @property
    def source(self) -> Any:
        return self.args[0]

    @property
    def index(self) -> Index:
        return self.args[1]

    @property
    def mask(self) -> Mask:
        return self.args[-1]

    @classmethod
    def combine(cls, op: str, *operands: Any) -> Value:
        typed = operands[1:] if op == "where" else operands
        first, last = typed[0], typed[-1]
        if len(operands) <= 2 and type(first) is type(last) is Value and first.dtype == last.dtype:
            return _simplified(op, operands, first.dtype)
        if any(isinstance(item, Arithmetic) and not isinstance(item, Value) for item in operands):
            return NotImplemented
        dtypes = {item.dtype for item in typed if isinstance(item, Value)}
        if len(dtypes) > 1:
            raise TypeError(
                f"'{op}' needs operands of one type, not {' and '.join(sorted(map(str, dtypes)))}"
            )
        dtype = dtypes.pop() if dtypes else FLOAT32 if any(isinstance(n, float) for n in typed) else INT64
        args = (*operands[: len(operands) - len(typed)], *(as_value(item, dtype) for item in typed))
        return _simplified(op, args, dtype)

    def cast(self, dtype: Any) -> Value:
        """Convert, rounding to half precision if that is asked for. Floats become integers by truncation."""
        stored = np.dtype(dtype)
        computed = computed_in(stored)
        if self.op == "const":
            with np.errstate(all="ignore"):
                rounding = stored if computed == FLOAT32 else computed
                return const(np.asarray(self.number, self.dtype).astype(rounding), computed)
        if computed == FLOAT32 and stored != FLOAT32:
            return Value("round_to", (self.cast(FLOAT32), stored.name), FLOAT32)
        if computed == self.dtype:
            return self
        if self.op == "quantise" and computed == FLOAT32:
            return Value.combine("steps", *self.args) + self.args[1]
        if self.op == "cast" and self.args[0].op == "index" and self.dtype == INT32:
            return self.args[0].cast(computed)
        return ~self.equals(0) if computed == BOOL else Value("cast", (self,), computed)

    def bitcast(self, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if self.op == "const" and dtype.kind != "f":
            return const(np.asarray(self.number, self.dtype).view(dtype), dtype)
        return self if dtype == self.dtype else Value("bitcast", (self,), dtype)

    def __repr__(self) -> str:
        return str(self.args[0]) if self.op in ("const", "index") else f"{self.op}{self.args}"


def _simplified(op: str, args: tuple[Value, ...], dtype: np.dtype) -> Value:
    result = result_type(op, dtype)
    if args[0].op == "const" and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(MEANINGS[op](*(np.asarray(arg.number, arg.dtype) for arg in args)), result)
    simpler = _on_indices(op, args) if args[0].op in ("index", "const") else None
    if simpler is None:
        simpler = _without_identity(op, args)
    return Value(op, args, result) if simpler is None else simpler


def result_type(op: str, operands: Any) -> Any:
    return BOOL if op in COMPARISONS else UINT8 if op == "quantise" else operands


def const(number: Any, dtype: np.dtype) -> Value:
    if isinstance(number, int) and 0 <= number <= 1:  # most are, and these fit every type
        return Value("const", (repr(float(number) if dtype.kind == "f" else int(number)),), dtype)
    with np.errstate(all="ignore"):
        typed = np.asarray(number).astype(dtype)
    return Value("const", (repr(float(typed) if dtype.kind == "f" else int(typed)),), dtype)


def as_value(item: Any, dtype: Any = INT64) -> Value:
    """A number, size or index as a value of the given type."""
    if isinstance(item, Value):
        return item
    dtype = computed_in(np.dtype(dtype))
    return Value("index", (item,), INT64).cast(dtype) if isinstance(item, Expr) else const(item, dtype)


def as_index(value: Value) -> Size | None:
    if value.op == "index":
        return value.args[0]
    return value.number if value.op == "const" and value.dtype == INT64 else None


def _on_indices(op: str, args: tuple[Value, ...]) -> Value | None:
    """Arithmetic on sizes stays a size, so that shapes computed by a model need no device."""
    indices: list[Any] = [as_index(arg) for arg in args]
    if any(index is None for index in indices):
        return None
    left, right = indices[0], indices[-1]
    if op in ("lt", "le", "eq", "min", "max"):
        # The host settles what has no loop variable in it, however large.
        if sizes.axes_of(right - left) and not fits_an_index(right - left):
            return None
        if op == "eq":
            return holds(right - left) & holds(left - right)
        if op in ("lt", "le"):
            return holds(right - left - (op == "lt"))
    if op in ("min", "max"):
        result = sizes.apply(op, left, right)
    elif any(isinstance(index, int) and abs(index) > sizes.LARGEST for index in indices):
        return None
    elif op in ("div", "rem") and sizes.never_negative(left) and sizes.never_negative(right):
        return as_value(left // right if op == "div" else left % right)
    elif op in ("add", "sub", "mul", "neg"):
        result = (
            left * right if op == "mul" else left + right if op == "add" else (op == "sub") * left - right
        )
    else:
        return None
    return as_value(result) if isinstance(result, int) or fits_an_index(result) else None


def fits_an_index(size: Size) -> bool:
    """Kernels index in 32 bits: a hash, a counter or a time built from sizes must keep its 64."""
    if sizes.bounds(reach := magnitude(size))[1] <= sizes.LARGEST:
        return True
    return sizes.estimate(reach) <= sizes.LARGEST and presume(SHORT_SIZES, sizes.LARGEST - reach)


def _without_identity(op: str, args: tuple[Value, ...]) -> Value | None:
    first, last = args[0], args[-1]
    if op == "where":
        if first.op == "const" or args[1] is last:
            return args[1] if first.is_number(1) else last
        return first.args[0].where(last, args[1]) if first.op == "not" else None
    if op == "not" and first.op == "not":
        return first.args[0]
    if op in ("and", "or") and first.dtype == BOOL:
        for known, other in ((first, last), (last, first)):
            if known.op == "const":
                return other if known.number == (op == "and") else known
    if op == "pow" and last.op == "const" and last.number in (2, 3, 0.5, -0.5):
        if last.number >= 2:
            return first * first if last.number == 2 else first * first * first
        root = abs(first.equals(-np.inf).where(np.inf, first).sqrt())  # as pow has it for -inf and -0
        return root if last.number > 0 else 1 / root
    if op == "sub" and first.op == "add" and first.args[0].op == "steps" and first.args[1] is last:
        return first.args[0]
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}.get(op)
    if neutral is not None and last.is_number(neutral):
        return first
    return last if neutral is not None and op in ("add", "mul") and first.is_number(neutral) else None


def holds(*conditions: Size) -> Value:
    """Whether all of these are at least 0."""
    result = const(True, BOOL)
    for condition in tidy_mask(conditions):
        result &= Value("holds", (condition,), BOOL) if isinstance(condition, Expr) else const(False, BOOL)
    return result


def loads_in(*roots: Any) -> list[Value]:
    """Every load under these values and indices once, operands first."""
    found: list[Value] = []
    for root in roots:
        if type(root) is Value and root.reads_data:
            found += root.inner_loads
            if root.op == "load":
                found.append(root)
        elif type(root) is Expr and root.reads_data:
            found += loads_in(*reversed([arg for atom in root.atoms if atom.reads_data for arg in atom.args]))
    return [*dict.fromkeys(found)]


def tidy_mask(conditions: Iterable[Size]) -> Mask:
    """Drop what always holds. A mask that never holds is `(-1,)`."""
    if not conditions:
        return ()
    kept = tuple(dict.fromkeys(item for item in conditions if not sizes.never_negative(item)))
    return (-1,) if any(sizes.never_negative(-1 - item) for item in kept) else kept


def inside(index: Sequence[Size], shape: Sequence[Size]) -> Mask:
    pairs = zip(index, shape, strict=True)
    return tidy_mask(margin for place, extent in pairs for margin in (place, extent - 1 - place))


def load(source: Any, index: Sequence[Size], mask: Iterable[Size], dtype: np.dtype) -> Value:
    mask = tidy_mask(mask)
    if mask == (-1,) and not any(map(sizes.reads_data, index)):
        return const(0, dtype)
    return Value("load", (source, tuple(index), mask), dtype)


def lookup(value: Value, extent: Size) -> Size:
    """An integer value as an index, clamped into `extent` without complaint."""
    known = as_index(value.cast(INT64))
    if known is not None:
        return sizes.clamp(known, 0, extent - 1)
    return trusted_lookup(value.cast(INT64).minimum(extent - 1).maximum(0).cast(INT32), extent)


def checked_lookup(value: Value, extent: Size, node: str, mask: Mask = ()) -> Size:
    """An integer value as an index. One outside `extent` is clamped, and the run fails naming `node`."""
    known = as_index(value.cast(INT64))
    if known is not None and sizes.within(known, extent):
        return known
    return trusted_lookup(Value("checked", (value.cast(INT64), extent, node, tidy_mask(mask)), INT32), extent)


def trusted_lookup(value: Value, extent: Size) -> Size:
    if value.op == "const":
        return value.number
    return sizes.interned_atom("lookup", (value, extent), 0, max(sizes.bounds(extent)[1] - 1, 0))


def neutral_element(reduction: str, dtype: np.dtype) -> Value:
    return const(
        {"sum": 0, "product": 1, "greatest": lowest(dtype), "least": highest(dtype)}[reduction], dtype
    )


def reduced(reduction: str, body: Value, axes: Sequence[Atom]) -> Value:
    axes = tuple(axis for axis in axes if axis.extent != 1)
    if any(axis.extent == 0 for axis in axes):
        return neutral_element(reduction, body.dtype)
    if reduction == "sum" and body.op == "const" and body.dtype in (INT32, INT64):
        return as_value(sizes.product(axis.extent for axis in axes), body.dtype) * body
    return Value(reduction, (body, axes), body.dtype) if axes else body
