"""A long reduction to few results would keep one work-group busy. It is done in two steps."""

import math
from collections.abc import Mapping, Sequence

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.indexing import Index, unravel
from clinfer.compiler.ir.rewriting import Rewriter, masked, reductions_in, substitute
from clinfer.compiler.ir.sizes import Atom, Size, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, in_order, new_axes
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.precision import LONGEST_WINDOW, is_statistic, is_window
from clinfer.compiler.schedule.target import Target

_LONG = 1 << 16
_CHANNELS_A_GROUP = 32  # neighbours in memory, which one work-group reduces side by side


def split_long_reductions(outputs: Sequence[Tensor], target: Target) -> None:
    channels: dict[Tensor, int] = {}
    for tensor in in_order(outputs):
        definition = tensor.definition
        if tensor.is_constant or not isinstance(definition, Map | Contract):
            continue
        if (axis := _channel_axis(definition, channels)) is not None:
            channels[tensor] = definition.axes.index(axis)
        found = reductions_in(definition.body)
        if isinstance(definition, Contract) or len(found) != 1 or not is_statistic(found[0]):
            continue
        axes, results = found[0].args[1], sizes.estimate(tensor.size)
        if (
            axis is not None
            and build.are_many_pixels(count(axes))
            and results < target.traits.lanes * _CHANNELS_A_GROUP
        ):
            lines = len(axes) > 1 and all(_may_be_long(count(part)) for part in (axes[:-1], axes[-1:]))
            (_split_into_lines if lines else _split_evenly)(tensor, definition, found[0])
        elif sizes.estimate(count(axes)) >= _LONG and results < target.traits.lanes:
            _split_evenly(tensor, definition, found[0])


def _channel_axis(definition: Map | Contract, channels: Mapping[Tensor, int]) -> Atom | None:
    """The axis that will probably come last in memory: a product's columns, through the steps after it."""
    if isinstance(definition, Contract):
        return next(reversed(definition.columns), None)
    places = (
        load.index[channels[load.source]] for load in loads_in(definition.body) if load.source in channels
    )
    moving = next(map(sizes.axes_of, places), frozenset())
    if not moving <= {*definition.axes} and not any(map(is_window, reductions_in(definition.body))):
        return None  # runs of channels are reduced, as in a group norm
    return next((axis for axis in reversed(definition.axes) if axis in moving), None)


def _may_be_long(length: Size) -> bool:
    return sizes.bounds(length)[1] >= build.SHORTEST_LINE


def _split_into_lines(tensor: Tensor, definition: Map, whole: Value) -> None:
    body, (*lines, last) = whole.args
    axes = (*lines, *definition.axes)

    def term(index: Index, inner: Index) -> Value:
        return substitute(body, dict(zip((*axes, last), (*index, *inner), strict=True)))

    parts = build.reduce(whole.op, [axis.extent for axis in axes], [last.extent], term)
    _join(tensor, definition, whole, parts)


def _split_evenly(tensor: Tensor, definition: Map, whole: Value) -> None:
    body, axes = whole.args
    length = count(axes)
    share = max(1 << math.ceil(math.log2(max(sizes.estimate(length), 1)) / 2 + 3), LONGEST_WINDOW + 1)

    def term(index: Index, inner: Index) -> Value:
        flat = index[0] * share + inner[0]
        places = (*index[1:], *unravel(flat, [axis.extent for axis in axes]))
        element = substitute(body, dict(zip((*definition.axes, *axes), places, strict=True)))
        mask = values.inside([flat], [length])
        return values.holds(*mask).where(masked(element, mask), values.neutral_element(whole.op, whole.dtype))

    parts = build.reduce(whole.op, (sizes.ceil_div(length, share), *tensor.shape), [share], term)
    _join(tensor, definition, whole, parts)


def _join(tensor: Tensor, definition: Map, whole: Value, parts: Tensor) -> None:
    parts.nodes = tensor.nodes
    axes, index = new_axes(parts.shape[: parts.rank - tensor.rank])
    joined = values.reduced(whole.op, parts.at(*index, *map(position, definition.axes)), axes)
    tensor.define(Map(definition.axes, Rewriter(known={whole: joined})(definition.body)))
