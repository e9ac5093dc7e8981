"""Moves each elementwise draft into the draft that produces its operand."""

from collections import Counter
from collections.abc import Mapping, Sequence

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.rewriting import Rewriter, loads_in, walk
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Call, Tensor
from clinfer.compiler.schedule.drafts import MOST_TENSORS, Draft
from clinfer.compiler.schedule.groups import Product, count
from clinfer.compiler.schedule.inverse import invert

_SMALL_STAGE = 1 << 14


def fuse_epilogues(drafts: Sequence[Draft], kept: set[Tensor], origins: Mapping[Atom, Tensor]) -> list[Draft]:
    """Stores that nothing reads any more are dropped, except those of `kept`."""
    fused: list[Draft] = []
    made_by: dict[Tensor, int] = {}
    for draft in _small_ones_early(drafts, set(origins.values())):
        # Only the last producer is sure to run after everything else that the draft needs.
        last = max((made_by.get(tensor, -1) for tensor in draft.reads), default=-1)
        symbols = {symbol for value in draft.expressions for symbol in value.symbols}
        symbols |= {symbol for tensor in draft.writes for symbol in tensor.symbols}
        sized = max((made_by.get(origins[symbol], -1) for symbol in symbols if symbol in origins), default=-1)
        if last <= sized or not _absorb(fused[last], draft):
            last = len(fused)
            fused.append(draft)
        made_by.update(dict.fromkeys(draft.writes, last))
    readers = Counter(tensor for draft in fused for tensor in draft.reads)
    for draft in reversed(fused):
        readers.subtract(draft.reads)
        draft.stores = {
            tensor: store for tensor, store in draft.stores.items() if readers[tensor] or tensor in kept
        }
        readers.update(draft.reads if draft.writes else ())
    return [draft for draft in fused if draft.writes]


def _small_ones_early(drafts: Sequence[Draft], read_by_host: set[Tensor]) -> list[Draft]:
    """A scale that a graph computes between a product and its use would keep the two apart."""
    ordered: list[Draft] = []
    for draft in drafts:
        place, work = len(ordered), count(draft.axes)
        if draft.core is None and draft.columns is None and isinstance(work, int) and work <= _SMALL_STAGE:
            needed = {*draft.reads, *read_by_host}
            if place and isinstance(ordered[-1].core, Product) and needed.isdisjoint(ordered[-1].writes):
                place -= 1
        ordered.insert(place, draft)
    return ordered


def _absorb(producer: Draft, reader: Draft) -> bool:
    if reader.core is not None or isinstance(producer.core, Call):
        return False
    ((tensor, (index, value)),) = reader.stores.items()
    if (
        any(part.op in REDUCTIONS for part in walk(value))
        or producer.inlined + reader.inlined > 2 * MOST_TENSORS
    ):
        return False
    if any(part.op == "after" and part.args[1].source in producer.stores for part in walk(value)):
        return False
    loads = [load for load in loads_in(value) if load.source in producer.stores]
    if (
        any(load.mask for load in loads)
        or len({*producer.reads, *reader.reads, *producer.stores}) > MOST_TENSORS
    ):
        return False
    first = loads[0]
    written = producer.stores[first.source][0]
    shape = [1 if place == 0 else extent for place, extent in zip(written, first.source.shape, strict=True)]
    places = invert(first.index, reader.axes, shape, written)
    if places is None or any(map(sizes.reads_data, first.index)):
        return False
    move = Rewriter(places)
    if any(load is not first and move(load.index) != producer.stores[load.source][0] for load in loads):
        return False
    move = Rewriter(places, known={load: producer.stores[load.source][1] for load in loads})
    producer.stores[tensor] = move(index), move(value)
    producer.nodes += reader.nodes
    producer.inlined += reader.inlined + 1
    return True
