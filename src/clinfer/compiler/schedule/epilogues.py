"""Moves each elementwise stage into the stage that produces its operand."""

from collections import Counter
from collections.abc import Mapping, Sequence

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.rewriting import Rewriter, loads_in, walk
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Call, Tensor
from clinfer.compiler.schedule.groups import Product, count
from clinfer.compiler.schedule.inverse import invert
from clinfer.compiler.schedule.stages import MOST_TENSORS, Stage

_SMALL_STAGE = 1 << 14


def fuse_epilogues(stages: Sequence[Stage], kept: set[Tensor], origins: Mapping[Atom, Tensor]) -> list[Stage]:
    """Stores that nothing reads any more are dropped, except those of `kept`."""
    fused: list[Stage] = []
    made_by: dict[Tensor, int] = {}
    for stage in _small_ones_early(stages, set(origins.values())):
        # Only the last producer is sure to run after everything else that the stage needs.
        last = max((made_by.get(tensor, -1) for tensor in stage.reads), default=-1)
        symbols = {symbol for value in stage.expressions for symbol in value.symbols}
        symbols |= {symbol for tensor in stage.writes for symbol in tensor.symbols}
        sized = max((made_by.get(origins[symbol], -1) for symbol in symbols if symbol in origins), default=-1)
        if last <= sized or not _absorb(fused[last], stage):
            last = len(fused)
            fused.append(stage)
        made_by.update(dict.fromkeys(stage.writes, last))
    readers = Counter(tensor for stage in fused for tensor in stage.reads)
    for stage in reversed(fused):
        readers.subtract(stage.reads)
        stage.stores = {
            tensor: store for tensor, store in stage.stores.items() if readers[tensor] or tensor in kept
        }
        readers.update(stage.reads if stage.writes else ())
    return [stage for stage in fused if stage.writes]


def _small_ones_early(stages: Sequence[Stage], read_by_host: set[Tensor]) -> list[Stage]:
    """A scale that a graph computes between a product and its use would keep the two apart."""
    ordered: list[Stage] = []
    for stage in stages:
        place, work = len(ordered), count(stage.axes)
        if stage.core is None and stage.columns is None and isinstance(work, int) and work <= _SMALL_STAGE:
            needed = {*stage.reads, *read_by_host}
            if place and isinstance(ordered[-1].core, Product) and needed.isdisjoint(ordered[-1].writes):
                place -= 1
        ordered.insert(place, stage)
    return ordered


def _absorb(producer: Stage, reader: Stage) -> bool:
    if reader.core is not None or isinstance(producer.core, Call):
        return False
    ((tensor, (index, value)),) = reader.stores.items()
    if (
        any(part.op in REDUCTIONS for part in walk(value))
        or producer.inlined + reader.inlined > 2 * MOST_TENSORS
    ):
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
