"""A GPU sorts many updates by their places, once for all layers with those places.

Each place then takes its own in a ragged reduction, which fuses with its neighbours and needs no atomics.
"""

from collections import Counter
from collections.abc import Sequence

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.indexing import Index, Shape, ravel
from clinfer.compiler.ir.ragged import ragged
from clinfer.compiler.ir.rewriting import Rewriter, at_open_sizes_of_one, reductions_in
from clinfer.compiler.ir.tensor import Call, Map, Result, Tensor, in_order, new_axes
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.target import Traits
from clinfer.compiler.schedule.views import is_view

_FEW_UPDATES = 64
_LINES_A_LANE = 64  # with so many, a work-item has a line to itself, and wastes no look at an update
_MOST_JOINED = 8  # steps that make the updates
_REDUCTION_OF = {op: name for name, op in REDUCTIONS.items()}


def sort_updates(roots: Sequence[Tensor], traits: Traits) -> None:
    tensors, indices, sorts = in_order(roots), dict[Shape, Index](), dict[object, list[Tensor]]()
    readers = Counter([*roots, *(source for tensor in tensors for source in tensor.sources)])
    for tensor in tensors:
        if not isinstance(tensor.definition, Result) or (call := tensor.definition.call).kind != "scatter":
            continue
        data, places, updates = call.inputs
        outer, length, inner = data.shape
        has_lines = sizes.estimate(at_open_sizes_of_one(outer * inner)) >= _LINES_A_LANE * traits.lanes
        if has_lines or sizes.bounds(updates.shape[1])[1] <= _FEW_UPDATES:
            continue
        if (
            sizes.is_static([data.size, places.size])
            and max(int(data.size), int(places.size)) >= sizes.LARGEST // 2
        ):
            continue  # the sort counts in 32 bits
        spelled = _spelled(places, indices.setdefault(places.shape, new_axes(places.shape)[1]))
        if (key := (places.shape, length, spelled)) not in sorts:
            bins = outer, length, places.shape[2]
            results = ([places.size], INT32), (bins, INT32), ([sizes.product(bins) + 2], INT32)
            sorts[key] = build.routine("arrange", [places], results)
            for result in sorts[key]:
                result.nodes = tensor.nodes
        _gather_updates(tensor, call, sorts[key], readers)


def _gather_updates(tensor: Tensor, call: Call, arranged: Sequence[Tensor], readers: Counter[Tensor]) -> None:
    (data, _, updates), (order, firsts, counts), joined = call.inputs, arranged, dict[Tensor, None]()
    count = updates.shape[1]

    def join(value: Value) -> Value:
        """Each update is read once, so what only serves to make them need not be stored."""
        if value.op != "load" or not isinstance(definition := value.source.definition, Map):
            return value
        is_own = readers[value.source] == 1 and value.source.size == updates.size
        if (
            not is_own
            or len(joined) >= _MOST_JOINED
            or value.source.is_known
            or reductions_in(definition.body)
        ):
            return value
        joined[value.source] = None
        return expand(value.source.inlined(value.index, value.mask))

    expand, turn = Rewriter(replace=join), sizes.new_axis(count + 1)
    axes, (outer, row, inner) = new_axes(data.shape)
    place = outer, row, 0 if firsts.shape[2] == 1 else inner
    # The element itself is the first term, so that sums are made in the order of the specification.
    rank = values.lookup(firsts.at(*place) + values.as_value(turn.expr - 1, INT32), order.size)
    update = expand(updates.at(outer, values.trusted_lookup(order.at(rank), count), inner))
    term = values.holds(turn.expr - 1).where(update, data.at(outer, row, inner))
    last = values.trusted_lookup(counts.at(ravel(place, firsts.shape)), count + 1)
    tensor.define(Map(axes, ragged(_REDUCTION_OF[call.options["op"]], term, turn, last)))
    earlier = (node for step in reversed(joined) for node in step.nodes if node not in tensor.nodes)
    tensor.nodes = (*earlier, *tensor.nodes)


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
