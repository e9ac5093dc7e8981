"""Proves that a row of a batch gets the answer that it would get alone.

Each tensor is either the same for every batch, or has its rows laid along one axis: place
`(outer * rows + row) * inner + rest` belongs to `row`. An element of such a tensor is written out for a
symbolic row. It may read only that row of other tensors, and may not otherwise depend on the row's number
or on how many rows there are. By induction the outputs then follow from their own rows of the inputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clinfer.ir import sizes
from clinfer.ir.arithmetic import REDUCTIONS
from clinfer.ir.indexing import stride_along
from clinfer.ir.rewriting import substitute
from clinfer.ir.sizes import Atom, Expr, Size
from clinfer.ir.tensor import Call, Contract, Input, Map, Program, Result, Tensor, in_order
from clinfer.ir.values import Value


@dataclass(frozen=True)
class _Rows:
    axis: int
    inner: Size


def why_rows_mix(program: Program) -> str | None:
    """None if there is a proof."""
    if not program.inputs:
        return "it has no inputs"
    firsts: list[Atom] = []
    for tensor in program.inputs:
        if not (tensor.shape and isinstance(tensor.shape[0], Expr)):
            return f"the first size of input {_name(tensor)!r} is fixed"
        firsts.append(tensor.shape[0].atoms[0])
    return _Proof(program, firsts).gap()


def _name(tensor: Tensor) -> str:
    return tensor.definition.name if isinstance(tensor.definition, Input) else " ".join(tensor.nodes)


class _Proof:
    def __init__(self, program: Program, firsts: Sequence[Atom]) -> None:
        self._program, self._batch = program, firsts[0]
        self._as_one: dict[Atom, Size] = {
            symbol: self._batch.expr for symbol in firsts if symbol is not self._batch
        }
        self._row = sizes.new_axis(self._batch.expr)
        self._shared = {self._batch, *program.trace.origins}  # the sizes that the rows decide together
        self._rows: dict[Tensor, _Rows | None] = {}  # None if it is the same for every batch
        self._own: dict[Value, bool] = {}

    def gap(self) -> str | None:
        for tensor in in_order([*self._program.trace.origins.values(), *self._program.outputs]):
            for rows in self._candidates(tensor):
                if self._holds(tensor, rows):
                    self._rows[tensor] = rows
                    break
            else:
                kind = "input" if isinstance(tensor.definition, Input) else "node"
                return f"{kind} {_name(tensor)!r} isn't proved to keep the rows of a batch apart"
        for tensor in self._program.outputs:
            shape = self._shape(tensor)
            if shape[:1] != (self._batch.expr,) or not self._are_own(shape[1:]):
                return f"the output of node {_name(tensor)!r} doesn't have the inputs' rows"
        for guard in self._program.trace.guards.values():
            margin = substitute(guard.margin, self._as_one)
            if not (guard.assumption or self._is_own(margin) or self._holds_alone_too(margin, guard.exact)):
                return f"node {guard.node!r} depends on how many rows there are"
        return None

    def _holds_alone_too(self, margin: Size, exact: bool) -> bool:
        """Whether a guard that a batch passes says the same of one row."""
        alone = substitute(margin, {self._batch: 1})
        if substitute(margin, {self._batch: self._batch.expr + 1}) == alone:
            return True
        return margin == alone * self._batch.expr if exact else sizes.never_negative(alone)

    def _shape(self, tensor: Tensor) -> tuple[Size, ...]:
        return substitute(tensor.shape, self._as_one)

    def _candidates(self, tensor: Tensor) -> Iterator[_Rows | None]:
        yield None
        shape = self._shape(tensor)
        axes = [axis for axis, size in enumerate(shape) if not self._is_own(size)]
        if len(axes) != 1:
            return
        (axis,), inners = axes, [sizes.divide_exactly(shape[axes[0]], self._batch.expr), 1]
        for source in tensor.sources:  # a reshape keeps the number of elements after each row's start
            if rows := self._rows[source]:
                following = rows.inner * sizes.product(self._shape(source)[rows.axis + 1 :])
                inners.append(sizes.divide_exactly(following, sizes.product(shape[axis + 1 :])))
        yield from (_Rows(axis, inner) for inner in dict.fromkeys(inners) if inner and self._is_own(inner))

    def _holds(self, tensor: Tensor, rows: _Rows | None) -> bool:
        definition, shape = tensor.definition, self._shape(tensor)
        if tensor.is_constant:
            return True
        if isinstance(definition, Input):
            return rows == _Rows(0, 1)
        if isinstance(definition, Result):
            return self._call_holds(definition.call, tensor, rows)
        assert isinstance(definition, Map | Contract)
        places: dict[Atom, Size] = dict(self._as_one)
        if rows is None and any(map(self._rows.get, tensor.sources)):
            return False
        if rows is not None:
            outers = sizes.divide_exactly(shape[rows.axis], self._batch.expr * rows.inner)
            if outers is None or not self._is_own(outers):
                return False
            outer, rest = (sizes.position(sizes.new_axis(extent)) for extent in (outers, rows.inner))
            places[definition.axes[rows.axis]] = (
                outer * self._batch.expr + self._row.expr
            ) * rows.inner + rest
        return self._is_own_value(substitute(definition.body, places))

    def _call_holds(self, call: Call, result: Tensor, rows: _Rows | None) -> bool:
        if call.on_host:
            return False
        if rows is None:
            return all(self._rows[item] is None and self._are_own(self._shape(item)) for item in call.inputs)
        if not call.apart or call.apart[len(call.inputs) + call.results.index(result)] != rows.axis:
            return False
        return all(
            self._rows[item] == _Rows(axis, rows.inner)
            if axis is not None and self._rows[item]
            else self._rows[item] is None and self._are_own(_without(self._shape(item), axis))
            for item, axis in zip(call.inputs, call.apart, strict=False)
        )

    def _is_own_value(self, value: Value) -> bool:
        """Whether it follows from the row's own data, wherever the row stands."""
        if value not in self._own:
            parts: list[Value | Size] = [*value.parts]
            if value.op == "load" and (rows := self._rows[value.source]):
                parts = [*_without(value.index, rows.axis), *value.mask]
                parts += self._within_row(value.index[rows.axis], rows.inner)
            elif value.op in REDUCTIONS:
                parts += [axis.extent for axis in value.args[1]]
            self._own[value] = all(
                self._is_own_value(part) if isinstance(part, Value) else self._is_own(part) for part in parts
            )
        return self._own[value]

    def _within_row(self, place: Size, inner: Size) -> list[Size]:
        """The outer and inner parts of a place in this row, or else the place as it is."""
        if stride_along(place, self._row) == inner:
            offset = place - self._row.expr * inner
            rest = sizes.from_terms(
                {key: n for key, n in sizes.terms_of(offset).items() if self._batch not in key}
            )
            outer = sizes.divide_exactly(offset - rest, self._batch.expr * inner)
            if outer is not None and sizes.within(rest, inner):
                return [outer, rest]
        return [self._row.expr]

    def _are_own(self, shape: Sequence[Size]) -> bool:
        return all(map(self._is_own, shape))

    def _is_own(self, size: Size) -> bool:
        return all(self._is_own_atom(atom) for monomial in sizes.terms_of(size) for atom in monomial)

    def _is_own_atom(self, atom: Atom) -> bool:
        if atom.kind == "symbol":
            return atom not in self._shared and atom not in self._as_one
        if atom.kind == "lookup":
            return self._is_own_value(atom.args[0]) and self._is_own(atom.extent)
        return self._are_own(atom.args)


def _without(items: Sequence[Size], axis: int | None) -> list[Size]:
    return [item for number, item in enumerate(items) if number != axis]
