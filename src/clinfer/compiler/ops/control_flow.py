"""If, Loop and Scan. The host steers, and the subgraphs run on the device as programs of their own."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from clinfer.compiler.graph import linked
from clinfer.compiler.ir import build, host, sizes, values
from clinfer.compiler.ir.dtypes import BOOL, INT64, computed_in
from clinfer.compiler.ir.notes import Notes, ShapeError, assume_equal, current_notes, noting
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom, Expr, NeedsSizes, Size
from clinfer.compiler.ir.tensor import Input, Map, Program, Tensor, compute, constant, in_order
from clinfer.compiler.ops.arguments import axis_of, known_size, number, require, scalar, type_of
from clinfer.compiler.ops.fallback import captured_by
from clinfer.compiler.ops.registry import Node, Unsupported, is_host_value, operator
from clinfer.compiler.ops.scans import flipped
from clinfer.compiler.ops.scope import HOST, Fixable, Lowered, Scope
from clinfer.errors import ClinferError, UnsupportedError

Results = list[tuple[Sequence[Size | None], Any]]

_UNROLLED, _FEW_TENSORS, _FEW_ELEMENTS = 8, 24, 1 << 14


class _Subgraph:
    """Stand-ins, inside a subgraph's program, for the tensors and sizes of the graph around it."""

    def __init__(self, node: Node, graphs: Sequence[linked.Graph]) -> None:
        self._node = node
        self._symbols: dict[Size, Expr] = {}
        self.captures: dict[Tensor, Tensor] = {}  # outer to inner
        self.host_types = node.scope.host_types
        self._values = {
            value: self.capture(node.scope.get(value))
            for graph in graphs
            for value in captured_by(graph)
            if value.constant is None
        }

    def stand_in(self, outer: Tensor, name: str, varying: Sequence[int] = ()) -> Tensor:
        shape = [
            sizes.symbol(f"size {axis} of {name}") if axis in varying else self._inner_size(size)
            for axis, size in enumerate(outer.shape)
        ]
        inner = Tensor(shape, outer.dtype, Input(name))
        if outer in self.host_types:
            self.host_types[inner] = self.host_types[outer]
        return inner

    def capture(self, outer: Any) -> Any:
        if isinstance(outer, list):
            return [self.capture(item) for item in outer]
        if outer.is_known and outer.is_small and not outer.is_constant:
            with suppress(NeedsSizes):  # the fixed part of a shape that is partly open
                return constant(host.as_array(outer))
        if not outer.is_constant and outer not in self.captures:
            self.captures[outer] = self.stand_in(outer, f"capture {len(self.captures)}")
        return self.captures.get(outer, outer)

    def _inner_size(self, size: Size) -> Size:
        return self._symbols.setdefault(size, sizes.symbol(str(size))) if isinstance(size, Expr) else size

    def outer_shape(self, inner: Tensor) -> list[Size | None]:
        """None for a size that only running the subgraph tells."""
        places = {symbol.atoms[0]: size for size, symbol in self._symbols.items()}
        return [
            substitute(size, places) if sizes.symbols_of(size) <= places.keys() else None
            for size in inner.shape
        ]

    def program(self, inputs: Sequence[Tensor], body: Callable[[Scope], Sequence[Lowered]]) -> Program:
        """Its inputs are the given ones, then the captures. The outer graph fixes what it needs."""
        inner = list(self.captures.values())
        symbols: dict[Atom, Size] = {symbol.atoms[0]: size for size, symbol in self._symbols.items()}
        fixable = Fixable(Fixable.among(inner).names, frozenset(symbols))
        scope = replace(
            self._node.scope, fixable=fixable, values=dict(self._values), shared={}, nested=True, caller=""
        )
        around = current_notes()
        try:
            with noting(Notes(around.unassumed, node=around.node)) as notes:
                outputs = tuple(scope.packed(item) for item in body(scope))
        except NeedsSizes as need:
            outer = (sizes.symbols_of(symbols[symbol]) for symbol in need.symbols if symbol in symbols)
            raise NeedsSizes(frozenset().union(*outer)) from None
        except host.NeedsInputs as need:
            for captured, stand_in in self.captures.items():
                if Fixable.among([stand_in]).names & need.names:
                    host.as_array(captured)  # raises the need in the outer graph's terms
            raise Unsupported("its subgraph's axes or settings are computed from data") from None
        return Program((*inputs, *inner), outputs, notes)


def _inlined(graph: linked.Graph, node: Node) -> tuple[Lowered, ...]:
    return tuple(node.scope.lower(graph))


@operator("If")
def if_(condition: Tensor, *, then_branch: linked.Graph, else_branch: linked.Graph, node: Node) -> tuple:
    condition, branches = scalar(condition), (else_branch, then_branch)
    require(all(len(graph.outputs) == len(node.wanted) for graph in branches), "a branch lacks outputs")
    flag = node.scope.get(node.source.inputs[0])  # type: ignore[arg-type]
    if isinstance(flag, Tensor) and isinstance(flag.definition, Input) and not node.scope.nested:
        return _inlined(branches[number(flag)], node)  # a switch of the model: one plan for each setting
    choice = known_size(condition)
    if isinstance(choice, int):
        return _inlined(branches[bool(choice)], node)
    try:
        return _branch_at_run_time(condition, branches, node, may_be_invalid=choice is None)
    except (Unsupported, ClinferError):
        if choice is None:
            raise
    # The branches differ in rank, or one is invalid at these sizes. The plan is for the likelier branch.
    likely = sizes.estimate(choice)
    assume_equal(choice, likely, "it takes its other branch")
    return _inlined(branches[bool(likely)], node)


def _branch_at_run_time(
    condition: Tensor, branches: Sequence[linked.Graph], node: Node, *, may_be_invalid: bool
) -> tuple[Tensor, ...]:
    """A branch that is invalid at these sizes becomes its complaint, for the run that takes it."""
    subgraph = _Subgraph(node, branches)
    ways: list[Program | str] = []
    for graph in branches:
        try:
            ways.append(subgraph.program([], methodcaller("lower", graph)))
        except ClinferError as error:
            if (
                isinstance(error, UnsupportedError)
                or not may_be_invalid
                or any(isinstance(way, str) for way in ways)
            ):
                raise
            ways.append(str(error))
    return _either(condition, ways, subgraph, node)


def _either(
    condition: Tensor, ways: Sequence[Program | str], subgraph: _Subgraph, node: Node
) -> tuple[Tensor, ...]:
    programs = [way for way in ways if isinstance(way, Program)]
    results: Results = []
    for first, second in zip(programs[0].outputs, programs[-1].outputs, strict=True):
        if (first.rank, first.dtype) != (second.rank, second.dtype):
            raise Unsupported("its branches' results differ in rank or type")
        pairs = zip(subgraph.outer_shape(first), subgraph.outer_shape(second), strict=True)
        results.append(([size if size == other else None for size, other in pairs], first.dtype))
    condition, equals = _as_comparison(condition)
    options = {"else": ways[0], "then": ways[1], "equals": equals}
    outputs = build.host_step("if", [condition, *subgraph.captures], results, options)
    _pass_types(node, programs[-1].outputs, outputs)
    return tuple(outputs)


def _as_comparison(condition: Tensor) -> tuple[Tensor, int]:
    """A tensor, and the number that it then holds. The host compares an input sooner than a kernel starts."""
    while isinstance(condition.definition, Map) and (test := condition.definition.body).op in ("load", "eq"):
        loaded, wanted = (
            (test, None) if test.op == "load" else sorted(test.args, key=lambda item: item.op != "load")
        )
        if loaded.op != "load" or loaded.mask or loaded.source.size != 1 or loaded.source.is_constant:
            break
        if wanted is None:
            condition = loaded.source
        elif (
            wanted.op == "const" and loaded.dtype.kind in "iu" and isinstance(loaded.source.definition, Input)
        ):
            return loaded.source, wanted.number
        else:
            break
    return condition, 1


def _pass_types(node: Node, inner: Sequence[Tensor], outer: Sequence[Tensor]) -> None:
    for source, target in zip(inner, outer, strict=False):
        if is_host_value(source):
            node.scope.host_types[target] = node.scope.type_of(source)


@dataclass(frozen=True)
class _Repeat:
    """A loop. `step(scope, iteration, condition, states)` gives the next condition and states, then rows."""

    node: Node
    subgraph: _Subgraph
    step: Callable[..., Sequence[Lowered]]

    def run(self, trips: Tensor | None, condition: Tensor | None, states: Sequence[Tensor]) -> list[Tensor]:
        program = self._settled_body(states)
        going, *outputs = program.outputs
        always = going is program.inputs[1] or (going.is_constant and bool(number(going)))
        checks = condition is not None and not always
        starts = constant(True) if condition is None else scalar(condition)
        count = None
        if not checks and trips is not None and starts.is_constant and number(starts):
            count = known_size(scalar(trips))
        rows = outputs[len(states) :]
        if any(map(is_host_value, rows)):
            raise Unsupported("it stacks values that stay on the host")
        fixed = [[size if isinstance(size, int) else None for size in row.shape] for row in rows]
        length = None if count is None else sizes.maximum(count, 0)
        results: Results = [
            (self.subgraph.outer_shape(state), state.dtype) for state in program.inputs[2:][: len(states)]
        ]
        results += [([length, *shape], row.dtype) for shape, row in zip(fixed, rows, strict=True)]
        iteration = program.inputs[0]
        tensors = in_order([*program.outputs, *program.notes.origins.values()])
        is_long = not isinstance(count, int) or count >= 2 * _UNROLLED
        several = (
            self._unrolled(program, len(states)) if is_long and not checks and _is_tiny(tensors) else None
        )
        if counts := iteration in tensors:
            several = several and replace(several, outputs=(*several.outputs, iteration + _UNROLLED))
            program = replace(program, outputs=(*program.outputs, iteration + 1))  # an upload would wait
        options = {
            "body": program,
            "several": [several, _UNROLLED],
            "counts": counts,
            "node": self.node.name,
            "states": len(states),
            "checks": checks,
            "rows": [[shape, row.dtype.name] for shape, row in zip(fixed, rows, strict=True)],
        }
        limit = constant(2**63 - 1, INT64) if trips is None else scalar(trips)
        found = build.host_step("loop", [limit, starts, *states, *self.subgraph.captures], results, options)
        _pass_types(self.node, outputs, found)
        return list(found)

    def _unrolled(self, body: Program, carried: int) -> Program | None:
        """Several iterations as one, with their rows stacked, if all the sizes are fixed."""
        iteration, condition, *first = body.inputs[: 2 + carried]

        def steps(scope: Scope) -> list[Lowered]:
            going, states, rows = condition, first, []
            for ahead in range(_UNROLLED):
                own = replace(scope, values=dict(scope.values), shared={})
                going, *results = map(own.packed, self.step(own, iteration + ahead, going, states))
                states = results[:carried]
                rows.append([build.reshape(row, (1, *row.shape)) for row in results[carried:]])
            return [going, *states, *(build.concat(parts, 0) for parts in zip(*rows, strict=True))]

        is_fixed = all(
            sizes.is_static(item.shape) and not is_host_value(item) for item in (*first, *body.outputs)
        )
        # A narrow state is rounded as it is stored, after each iteration.
        if is_fixed and all(computed_in(state.dtype) == state.dtype for state in first):
            with suppress(ClinferError, ShapeError, Unsupported):  # about an iteration that may never come
                return self.subgraph.program([iteration, condition, *first], steps)
        return None

    def _settled_body(self, states: Sequence[Tensor]) -> Program:
        """The body is lowered again with each size open that an iteration turns out to change."""
        varying: list[set[int]] = [set() for _ in states]
        while True:
            counters = [Tensor((), INT64, Input("iteration")), Tensor((), BOOL, Input("condition"))]
            inner = [
                self.subgraph.stand_in(state, f"state {at}", [*varying[at]])
                for at, state in enumerate(states)
            ]
            body = partial(self.step, iteration=counters[0], condition=counters[1], states=inner)
            program = self.subgraph.program([*counters, *inner], body)
            require(len(program.outputs) > len(states), "its body has too few outputs")
            settled = True
            for axes, before, after in zip(varying, inner, program.outputs[1:], strict=False):
                if (before.rank, before.dtype) != (after.rank, after.dtype):
                    raise Unsupported("a value changes its rank or type from one iteration to the next")
                changed = {axis for axis in range(before.rank) if before.shape[axis] != after.shape[axis]}
                settled &= changed <= axes
                axes |= changed
            if settled:
                return program


def _is_tiny(tensors: Sequence[Tensor]) -> bool:
    """Whether launching it would take longer than running it. A product's operand might become a half."""
    computed = [item for item in tensors if not (item.is_constant or isinstance(item.definition, Input))]
    return len(computed) <= _FEW_TENSORS and all(
        isinstance(item.definition, Map) and sizes.bounds(item.size)[1] <= _FEW_ELEMENTS for item in computed
    )


def _call(scope: Scope, body: linked.Graph, arguments: Sequence[Tensor]) -> list[Lowered]:
    require(
        len(body.inputs) == len(arguments), f"its body takes {len(body.inputs)} inputs, not {len(arguments)}"
    )
    scope.values.update(zip(body.inputs, arguments, strict=True))
    for value, argument in zip(body.inputs, arguments, strict=True):
        declared = value.type
        if argument.dtype == HOST and declared.WhichOneof("value"):
            scope.host_types[argument] = declared
    return scope.lower(body)


@operator("Loop", any_value=True)
def loop(
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *states: Lowered,
    body: linked.Graph,
    node: Node,
) -> tuple[Tensor, ...]:
    def step(scope: Scope, iteration: Tensor, condition: Tensor, states: list[Tensor]) -> list[Lowered]:
        counters = [
            build.reshape(counter, [1] * len(value.shape or ()))
            for counter, value in zip((iteration, condition), body.inputs, strict=False)
        ]
        going, *rest = _call(scope, body, [*counters, *states])
        assert isinstance(going, Tensor)
        return [condition if going is counters[1] else scalar(going), *rest]

    repeat = _Repeat(node, _Subgraph(node, [body]), step)
    packed = [node.scope.packed(state) for state in states]
    try:
        return tuple(repeat.run(trips, condition, packed))
    except ClinferError as error:
        rows = body.outputs[1 + len(states) :]
        if isinstance(error, UnsupportedError) or any(not row.type.tensor_type.elem_type for row in rows):
            raise
        begins = constant(True) if condition is None else scalar(condition)
        begins = begins if trips is None else begins & (scalar(trips) > 0)
        if begins.is_constant and number(begins):
            raise
        return _never_begun(begins, str(error), packed, rows, node)


def _never_begun(
    begins: Tensor, complaint: str, states: Sequence[Tensor], rows: Sequence[linked.Value], node: Node
) -> tuple[Tensor, ...]:
    """A loop whose body is invalid at these sizes still serves the runs that don't enter it."""
    subgraph = _Subgraph(node, [])
    results = subgraph.capture(list(states))
    for row in rows:
        shape = [size if isinstance(size, int) else 0 for size in row.shape or ()]
        results.append(constant(np.empty([0, *shape], type_of(row.type.tensor_type.elem_type))))
    return _either(begins, [subgraph.program([], lambda _: results), complaint], subgraph, node)


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: linked.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> tuple[Tensor, ...]:
    require(0 < num_scan_inputs <= len(inputs), "it has too few inputs to scan")
    states, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for place, x in enumerate(scanned):
        axis = axis_of(scan_input_axes[place] if scan_input_axes else 0, x.rank)
        x = flipped(x, axis) if scan_input_directions and scan_input_directions[place] else x
        scanned[place] = build.transpose(x, [axis, *range(axis), *range(axis + 1, x.rank)]) if axis else x
        assume_equal(scanned[place].shape[0], scanned[0].shape[0], "its inputs differ in length")
    subgraph = _Subgraph(node, [body])
    captured = subgraph.capture(scanned)

    def step(scope: Scope, iteration: Tensor, condition: Tensor, states: list[Tensor]) -> list[Lowered]:
        return [condition, *_call(scope, body, [*states, *(_row(x, iteration) for x in captured)])]

    results = _Repeat(node, subgraph, step).run(build.full((), scanned[0].shape[0], INT64), None, states)
    for place, x in enumerate(results[len(states) :]):
        axis = axis_of(scan_output_axes[place] if scan_output_axes else 0, x.rank)
        x = flipped(x, 0) if scan_output_directions and scan_output_directions[place] else x
        results[len(states) + place] = build.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
    return tuple(results)


def _row(x: Tensor, place: Tensor) -> Tensor:
    return compute(x.shape[1:], lambda *index: x.at(values.lookup(place.at(), x.shape[0]), *index), x.dtype)
