"""From a loaded model to primitives."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from clinfer.compiler.graph import linked
from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.notes import Notes, noting
from clinfer.compiler.ir.tensor import Input, Program, Tensor, constant
from clinfer.compiler.ops.nodes import GraphScope
from clinfer.compiler.ops.scope import HOST, Fixable
from clinfer.errors import ClinferError


@dataclass(frozen=True, eq=False)
class InputSpec:
    name: str
    dtype: np.dtype  # `object`, with the shape (), for a value that stays on the host
    shape: tuple[int | str, ...]  # a text names an open size
    value: np.ndarray | None = None  # makes the input a constant


def lower_model(
    model: linked.Model,
    inputs: Sequence[InputSpec],
    *,
    fallback: bool,
    outputs: Sequence[str] | None = None,
    unassumed: tuple[str, ...] = (),
) -> Program:
    """The model's outputs, or the named values of its main graph, in terms of its inputs.

    Raises `NeedsInputs` or `NeedsSizes` if small inputs or open sizes must be fixed first.
    """
    names = dict.fromkeys(size for spec in inputs for size in spec.shape if isinstance(size, str))
    symbols = {name: sizes.symbol(name) for name in names}
    tensors = [
        Tensor(
            [symbols[size] if isinstance(size, str) else size for size in spec.shape],
            spec.dtype,
            Input(spec.name),
        )
        for spec in inputs
    ]
    given = {
        spec.name: tensor if spec.value is None else constant(spec.value)
        for spec, tensor in zip(inputs, tensors, strict=True)
    }
    scope = GraphScope(model.opsets, Fixable.among(tensors), fallback=fallback)
    return Program(tuple(tensors), *lower_from(model, given, scope, outputs, unassumed))


def lower_from(
    model: linked.Model,
    given: Mapping[str, Tensor],
    scope: GraphScope,
    outputs: Sequence[str] | None,
    unassumed: tuple[str, ...],
) -> tuple[tuple[Tensor, ...], Notes]:
    declared = {value.name: value for value in model.graph.inputs}
    stored = model.graph.initializers
    fed = [stored[name] for name in given if name in stored]
    declared |= {value.name: value for value in fed}
    for name, tensor in given.items():
        if name not in declared:
            continue  # an initializer that nothing reads
        scope.values[declared[name]] = tensor
        if tensor.dtype == HOST:
            scope.host_types[tensor] = declared[name].type
    wanted = list(model.graph.outputs) if outputs is None else _named_values(model.graph, outputs)
    with noting(Notes(unassumed, scope.fixable.symbols)) as notes, _as_variables(fed):
        try:
            return tuple(scope.packed(item) for item in scope.lower(model.graph, wanted)), notes
        except ClinferError:
            if scope.guessed:  # the guess may be at fault, and not the model
                raise sizes.NeedsSizes(frozenset(scope.guessed)) from None
            raise


@contextmanager
def _as_variables(initializers: Sequence[linked.Value]) -> Iterator[None]:
    """While these are fed, no subgraph or fallback may take their stored values."""
    stored = [value.constant for value in initializers]
    try:
        for value in initializers:
            value.constant = None
        yield
    finally:
        for value, tensor in zip(initializers, stored, strict=True):
            value.constant = tensor


def _named_values(graph: linked.Graph, names: Sequence[str]) -> list[linked.Value]:
    computed = (output for node in graph.nodes for output in node.outputs)
    known = {value.name: value for value in (*graph.inputs, *graph.initializers.values(), *computed)}
    missing = [name for name in names if not name or name not in known]
    if missing:
        raise ClinferError(f"The model's main graph has no value named {missing[0]!r}.")
    return [known[name] for name in names]
