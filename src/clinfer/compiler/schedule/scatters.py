"""A GPU sorts many updates by their places before it combines them, once for all layers with those places."""

from collections.abc import Sequence
from dataclasses import replace

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.indexing import Index, Shape
from clinfer.compiler.ir.rewriting import Rewriter, at_open_sizes_of_one
from clinfer.compiler.ir.tensor import Map, Result, Tensor, new_axes
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.target import Traits
from clinfer.compiler.schedule.views import is_view

_FEW_UPDATES = 64
_LINES_A_LANE = 64  # with so many, a work-item has a line to itself, and wastes no look at an update


def sort_updates(tensors: Sequence[Tensor], traits: Traits) -> None:
    indices: dict[Shape, Index] = {}
    sorts: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if not isinstance(tensor.definition, Result) or (call := tensor.definition.call).kind != "scatter":
            continue
        data, places, updates = call.inputs
        outer, length, inner = data.shape
        has_lines = sizes.estimate(at_open_sizes_of_one(outer * inner)) >= _LINES_A_LANE * traits.lanes
        if has_lines or sizes.bounds(updates.shape[1])[1] <= _FEW_UPDATES:
            continue
        key = (
            places.shape,
            length,
            _spelled(places, indices.setdefault(places.shape, new_axes(places.shape)[1])),
        )
        if key not in sorts:
            lines = outer, places.shape[2]
            results = ((*lines, places.shape[1]), INT32), ((*lines, length + 1), INT32)
            sorts[key] = build.routine("arrange", [places], results)
            for result in sorts[key]:
                result.nodes = tensor.nodes
        tensor.define(Result(replace(call, kind="sorted scatter", inputs=(data, *sorts[key], updates))))


def _spelled(places: Tensor, index: Index) -> Value:
    """In terms of the indices that the node was given, and without the node's name."""

    def plainer(value: Value) -> Value:
        if value.op == "checked":
            return Value(value.op, (*value.args[:2], "", *value.args[3:]), value.dtype)
        if value.op != "load" or not isinstance(value.source.definition, Map):
            return value
        is_own = value.source.nodes == places.nodes
        return (
            spell(value.source.inlined(value.index, value.mask)) if is_own or is_view(value.source) else value
        )

    spell = Rewriter(replace=plainer)
    return spell(places.at(*index))
