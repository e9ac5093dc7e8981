"""A dynamic range is found by the kernel that writes its tensor, and takes no pass of its own.

Each work-item keeps the extremes of what it stores, and merges them into two words. Their bits order them,
since they are the distances from 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, UINT32
from clinfer.compiler.ir.rewriting import replace_loads
from clinfer.compiler.ir.tensor import Attention, Contract, Input, Map, Tensor, compute, in_order
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.groups import Buffer, Group, Store
from clinfer.compiler.schedule.views import is_view


@dataclass
class Ranges:
    words: Tensor
    watched: dict[Tensor, int] = field(default_factory=dict)  # each with the first of its two words
    free: set[Tensor] = field(default_factory=set)  # what follows from the words alone, and costs nothing

    def clearing(self, buffer_of: Callable[[Tensor], Buffer]) -> list[Group]:
        """What a run does first."""
        word = sizes.new_axis(self.words.size)
        store = [Store(buffer_of(self.words), word.expr, values.const(0, UINT32))] if self.watched else []
        return [Group((word,), (), None, (item,), ()) for item in store]


def watch_ranges(outputs: Sequence[Tensor]) -> Ranges:
    tensors = in_order(outputs)
    found = [
        (tensor, tensor.definition.range_of)
        for tensor in tensors
        if isinstance(tensor.definition, Map) and tensor.definition.range_of is not None
    ]
    found = [(ends, x) for ends, x in found if x.dtype == FLOAT32 and not x.is_known and x.size != 0]
    ranges = Ranges(Tensor([2 * len(found)], UINT32, Input("ranges")))
    written: dict[Tensor, Tensor] = {}
    for ends, x in found:
        if x not in written:
            written[x] = (
                x if isinstance(x.definition, Map | Contract | Attention) and not is_view(x) else _copy(x)
            )
        first = ranges.watched.setdefault(written[x], 2 * len(ranges.watched))
        ends.define(_ends(ranges.words, first, written[x]).definition)
        ranges.free.add(ends)
    for tensor in tensors:
        step = tensor.definition
        if not isinstance(step, Map) or tensor in ranges.free:
            continue
        if any(written.get(source, source) is not source for source in tensor.sources):
            tensor.define(
                replace(step, body=replace_loads(step.body, lambda load: _from_copy(load, written)))
            )
        varying = {source for source in tensor.sources if not source.is_constant}
        if not tensor.rank and varying and varying <= ranges.free:
            ranges.free.add(tensor)
    return ranges


def _copy(x: Tensor) -> Tensor:
    """It joins the kernel that makes what `x` views, if there is one."""
    return compute(x.shape, lambda *index: x.load(index))


def _from_copy(load: Value, copies: dict[Tensor, Tensor]) -> Value:
    return copies[load.source].load(load.index, load.mask) if load.source in copies else load


def _ends(words: Tensor, first: int, watched: Tensor) -> Tensor:
    def end(which: sizes.Size) -> Value:
        distance = words.load([first + which]).bitcast(FLOAT32)
        distance = Value("after", (distance, watched.load([0] * watched.rank)), FLOAT32)
        return values.holds(which - 1).where(distance, -distance)

    return compute([2], end)
