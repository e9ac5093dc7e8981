"""A long reduction to few results would keep one work-group busy. It is done in two steps."""

import math
from collections.abc import Sequence

from clinfer.ir import build, sizes, values
from clinfer.ir.arithmetic import REDUCTIONS
from clinfer.ir.indexing import Index, unravel
from clinfer.ir.rewriting import Rewriter, masked, substitute, walk
from clinfer.ir.sizes import position
from clinfer.ir.tensor import Map, Tensor, in_order
from clinfer.ir.values import Value
from clinfer.schedule.groups import count
from clinfer.schedule.target import Target

_LONG = 1 << 16


def split_long_reductions(outputs: Sequence[Tensor], target: Target) -> None:
    for tensor in in_order(outputs):
        definition = tensor.definition
        if (
            not isinstance(definition, Map)
            or tensor.is_constant
            or sizes.estimate(tensor.size) >= target.lanes
        ):
            continue
        found = [part for part in walk(definition.body) if part.op in REDUCTIONS]
        if len(found) == 1 and sizes.estimate(count(found[0].args[1])) >= _LONG:
            _split(tensor, definition, found[0])


def _split(tensor: Tensor, definition: Map, whole: Value) -> None:
    body, axes = whole.args
    length = count(axes)
    share = 1 << math.ceil(math.log2(sizes.estimate(length)) / 2 + 3)

    def term(index: Index, inner: Index) -> Value:
        flat = index[0] * share + inner[0]
        places = (*index[1:], *unravel(flat, [axis.extent for axis in axes]))
        element = substitute(body, dict(zip((*definition.axes, *axes), places, strict=True)))
        mask = values.inside([flat], [length])
        return values.holds(*mask).where(masked(element, mask), values.neutral_element(whole.op, whole.dtype))

    parts = build.reduce(whole.op, (sizes.ceil_div(length, share), *tensor.shape), [share], term)
    parts.nodes = tensor.nodes
    part = sizes.new_axis(parts.shape[0])
    joined = values.reduced(whole.op, parts.at(*map(position, (part, *definition.axes))), [part])
    tensor.define(Map(definition.axes, Rewriter(known={whole: joined})(definition.body)))
