"""Columns that are read together become neighbours, so that what reads them can ride in the epilogue.

A gate reads a column of each of two products, and a rotary position two columns of one. Any order of the
columns is right, so what is found here decides only the speed.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.rewriting import Rewriter, substitute, walk
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Attention, Contract, Map, Tensor, compute, in_order
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.groups import WIDEST_VECTOR, count
from clinfer.compiler.schedule.siblings import families_of, merge
from clinfer.compiler.schedule.views import through_views
from clinfer.compiler.schedule.weights import tabulated

_FARTHEST = 16  # tensors from a product to what is stored of it


def pair_columns(outputs: Sequence[Tensor], stored: Sequence[Tensor]) -> None:
    tensors = in_order(outputs)
    families = {
        tensor: family
        for family in families_of(tensors)
        for tensor in family
        if isinstance(tensor.definition, Contract) and not tensor.definition.in_bytes
    }
    distance = dict.fromkeys(families, 0)
    ends, unfit = [*outputs, *stored], set()
    for tensor in tensors:
        definition, near = tensor.definition, [source for source in tensor.sources if source in distance]
        if not near:
            continue
        if isinstance(definition, Contract | Attention):
            operands = [load for load in definition.expressions[:3] if load.op == "load"]
            ends += [[*through_views(load)][-1].source for load in operands]
        elif isinstance(definition, Map) and not any(part.op in REDUCTIONS for part in walk(definition.body)):
            if (steps := max(map(distance.__getitem__, near)) + 1) <= _FARTHEST:
                distance[tensor] = steps
            else:
                unfit.update(near)
        else:
            unfit.update(near)
    for tensor in reversed(tensors):  # their readers would have to gather
        if tensor in unfit and distance[tensor]:
            unfit.update(source for source in tensor.sources if source in distance)

    def expanded(load: Value) -> Value:
        is_between = load.op == "load" and distance.get(load.source)
        return expand(load.source.inlined(load.index, load.mask)) if is_between else load

    expand = Rewriter(replace=expanded)
    reads: dict[Tensor, list[list[Value]]] = defaultdict(list)
    for end in dict.fromkeys(ends):
        if distance.get(end) and end not in unfit and isinstance(end.definition, Map):
            loads = [load for load in loads_in(expand(end.definition.body)) if load.source in families]
            is_once = any(not load.mask and count(load.axes) == end.size for load in loads)
            for source in dict.fromkeys(load.source for load in loads):
                reads[source].append(loads)
                if not is_once:
                    unfit.add(source)
    for tensor, readers in reads.items():
        if tensor not in unfit and isinstance(tensor.definition, Contract):
            _pair(tensor, readers, [sibling for sibling in families[tensor] if sibling not in unfit])


def _pair(tensor: Tensor, readers: Sequence[Sequence[Value]], family: Sequence[Tensor]) -> None:
    columns = tensor.shape[-1]
    if not isinstance(columns, int) or columns % WIDEST_VECTOR:
        return
    for loads in readers:
        sources = [*dict.fromkeys(load.source for load in loads)]
        if len(sources) == 1 and (apart := _distance(loads)) and columns % (2 * apart) == 0:
            return _interleave(tensor, apart)
        are_siblings = len(loads) == len(sources) == 2 and all(
            source in family and source.shape == tensor.shape and isinstance(source.definition, Contract)
            for source in sources
        )
        if are_siblings and loads[0].index == loads[1].index and (merged := merge(sources)) is not None:
            return _interleave(merged, columns)
    return None


def _distance(loads: Sequence[Value]) -> int:
    """Between the two columns that the first element reads, or 0."""
    columns: set[Size] = set()
    for load in loads:
        first = substitute(load, dict.fromkeys(load.axes, 0))
        if first.op == "load":
            columns.add(first.index[-1])
    if len(columns) != 2 or not sizes.is_static([*columns]) or len({load.index[:-1] for load in loads}) > 1:
        return 0
    low, high = sorted(map(int, columns))
    return high - low if low % (2 * (high - low)) == 0 else 0


def _interleave(tensor: Tensor, apart: int) -> None:
    product = tensor.definition
    assert isinstance(product, Contract)
    old, new = product.axes[-1], sizes.new_axis(tensor.shape[-1])

    def original(place: Size) -> Size:
        return place // (2 * apart) * 2 * apart + place % 2 * apart + place // 2 % apart

    def reordered(table: Tensor) -> Tensor:
        """In two steps that numpy can each do without a gather."""
        rest = table.shape[1:]
        pairs = compute(
            (table.shape[0] // (2 * apart), apart, 2, *rest),
            lambda block, pair, odd, *index: table.at((2 * block + odd) * apart + pair, *index),
            table.dtype,
        )
        return build.reshape(pairs, table.shape)

    def moved(value: Value | int) -> Value | int:
        if isinstance(value, int) or old not in value.axes:
            return value
        if value.axes <= {old, *product.inner}:
            others = [axis for axis in product.inner if axis in value.axes]
            return reordered(tabulated(value, (old, *others))).load([axis.expr for axis in (new, *others)])
        return substitute(value, {old: original(new.expr)})

    blocks = product.blocks
    if blocks:
        zeros = blocks.zeros if isinstance(blocks.zeros, int) else reordered(blocks.zeros)
        blocks = replace(blocks, scales=reordered(blocks.scales), zeros=zeros)
    parts: dict[str, Any] = {name: moved(getattr(product, name)) for name in ("right", "bias", "scale")}
    paired = replace(product, axes=(*product.axes[:-1], new), blocks=blocks, paired=True, **parts)
    result = Tensor(tensor.shape, tensor.dtype, paired)
    result.nodes, tensor.nodes = tensor.nodes, ()
    place = old.expr // (2 * apart) * 2 * apart + old.expr % apart * 2 + old.expr // apart % 2
    tensor.define(Map(product.axes, result.load([*map(sizes.position, product.axes[:-1]), place])))
