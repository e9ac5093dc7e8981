"""Moves each elementwise draft, and a variance, into the draft that produces its operand."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.indexing import Index, is_multiple
from clinfer.compiler.ir.ragged import ragged_length
from clinfer.compiler.ir.rewriting import Rewriter, masked, reductions_in, substitute, walk
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Call, Tensor
from clinfer.compiler.ir.values import Mask, Value, loads_in
from clinfer.compiler.schedule.drafts import MOST_TENSORS, Draft, with_shared_axes
from clinfer.compiler.schedule.groups import PAIR, RESULT, WIDEST_VECTOR, Product, count
from clinfer.compiler.schedule.inverse import invert
from clinfer.compiler.schedule.parts import Part, find_parts

_SMALL_STAGE = 1 << 14
_MOST_PLACES = 4  # concatenations that one kernel writes its result into
_Moved = tuple[tuple[Index, Value], Mask]
_Home = tuple[int, _Moved] | None  # the number of the draft that can take a store, and the store in its terms


def fuse_epilogues(drafts: Sequence[Draft], kept: set[Tensor], origins: Mapping[Atom, Tensor]) -> list[Draft]:
    """Stores that nothing reads any more are dropped, except those of `kept`."""
    fused: list[Draft] = []
    made_by: dict[Tensor, int] = {}

    def find_home(draft: Draft) -> _Home:
        # Only the last producer is sure to run after everything else that the draft needs.
        last = max((made_by.get(tensor, -1) for tensor in draft.reads), default=-1)
        symbols = {symbol for value in draft.expressions for symbol in value.symbols}
        symbols |= {symbol for tensor in draft.writes for symbol in tensor.symbols}
        sized = max((made_by.get(origins[symbol], -1) for symbol in symbols if symbol in origins), default=-1)
        moved = _moved_into(fused[last], draft) if last > sized else None
        return moved and (last, moved)

    for whole in _small_ones_early(drafts, set(origins.values())):
        homes = (kept.isdisjoint(whole.writes) and _in_parts(whole, find_home)) or [(whole, find_home(whole))]
        for draft, home in homes:
            if home:
                _absorb(fused[home[0]], draft, home[1])
            else:
                fused.append(draft)
        made_by |= dict.fromkeys(whole.writes, max(home[0] if home else len(fused) - 1 for _, home in homes))
    return without_unread(fused, kept)


def without_unread(drafts: Sequence[Draft], kept: set[Tensor]) -> list[Draft]:
    readers = Counter(tensor for draft in drafts for tensor in draft.reads)
    for draft in reversed(drafts):
        readers.subtract(draft.reads)
        draft.stores = {
            tensor: store for tensor, store in draft.stores.items() if readers[tensor] or tensor in kept
        }
        readers.update(draft.reads if draft.writes else ())
    return [draft for draft in drafts if draft.writes]


def _in_parts(whole: Draft, find_home: Callable[[Draft], _Home]) -> list[tuple[Draft, _Home]]:
    """Nothing, unless a third of a concatenation can join its parts' makers, and one launch do the rest."""
    homes: dict[int, tuple[Draft, _Home]] = {}
    rest: Part | None = None
    for part in find_parts(whole):
        home = find_home(draft := part.of(whole))
        if home and home[0] not in homes:
            homes[home[0]] = draft, home
        elif rest and rest.end != part.start:
            return []
        else:
            rest = Part(part.axis, rest.start, part.end) if rest else part
    if rest and 3 * (rest.end - rest.start) > 2 * rest.axis.extent:
        return []
    return [*homes.values(), *([(rest.of(whole), None)] if rest else [])]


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


def _moved_into(producer: Draft, reader: Draft) -> _Moved | None:
    if reader.core is not None or isinstance(producer.core, Call):
        return None
    if not producer.parts.isdisjoint(reader.reads) or (reader.parts and len(producer.parts) >= _MOST_PLACES):
        return None
    ((_, value),) = reader.stores.values()
    reduces = any(part.op in REDUCTIONS for part in walk(value))
    if (
        reduces and not _sweep_alike(producer, reader)
    ) or producer.inlined + reader.inlined > 2 * MOST_TENSORS:
        return None
    if any(part.op == "after" and part.args[1].source in producer.stores for part in walk(value)):
        return None
    loads = [load for load in loads_in(value) if load.source in producer.stores]
    first = next((load for load in loads if not load.mask), None)
    if first is None or len({*producer.reads, *reader.reads, *producer.stores}) > MOST_TENSORS:
        return None
    if any(map(sizes.reads_data, first.index)):
        return None
    if reduces:
        ((tensor, (index, _)),) = reader.stores.items()
        reader = replace(reader, stores={tensor: (index, with_shared_axes(value, producer))})
    return _move(producer, reader, first, loads) or _move_to_columns(producer, reader, first, loads)


def _sweep_alike(first: Draft, second: Draft) -> bool:
    """Whether each reduces the same shape of one tensor to a result, as a mean and a variance do."""
    if first.core or first.columns != () or second.columns != () or first.parts or second.parts:
        return False
    ours, theirs = (reductions_in(*draft.expressions) for draft in (first, second))
    if any(ragged_length(part) is not None for part in (*ours, *theirs)):
        return False
    swept = [
        {
            load.source
            for part in parts
            for load in loads_in(part.args[0])
            if load.axes.issuperset(part.args[1])
        }
        for parts in (ours, theirs)
    ]
    shapes = {tuple(axis.extent for axis in part.args[1]) for part in (*ours, *theirs)}
    return len(theirs) == len(shapes) == 1 and not swept[0].isdisjoint(swept[1])


def _absorb(producer: Draft, reader: Draft, moved: _Moved) -> None:
    (tensor,) = reader.stores
    producer.parts |= reader.parts
    producer.stores[tensor], producer.masks[tensor] = moved
    producer.nodes += reader.nodes
    producer.inlined += reader.inlined + 1


def _shape_of(tensor: Tensor, written: Index) -> list[Size]:
    return [1 if place == 0 else extent for place, extent in zip(written, tensor.shape, strict=True)]


def _move(producer: Draft, reader: Draft, first: Value, loads: Sequence[Value]) -> _Moved | None:
    """For a reader that takes each element once, and nothing of its neighbours."""
    written, mask = producer.stores[first.source][0], producer.masks.get(first.source, ())
    if any(load.mask or producer.masks.get(load.source, ()) != mask for load in loads):
        return None
    places = invert(first.index, reader.axes, _shape_of(first.source, written), written)
    if places is None:
        return None
    move = Rewriter(places)
    if any(load is not first and move(load.index) != producer.stores[load.source][0] for load in loads):
        return None
    (store,) = reader.stores.values()
    return Rewriter(places, known={load: producer.stores[load.source][1] for load in loads})(store), mask


def _move_to_columns(producer: Draft, reader: Draft, first: Value, loads: Sequence[Value]) -> _Moved | None:
    """For a reader of a slice of a product's columns, or of its pairs."""
    product, (written, result) = producer.core, producer.stores[first.source]
    if not isinstance(product, Product) or len(product.columns) != 1 or product.winograd:
        return None
    (column,) = product.columns
    if written[-1:] != (column.expr,) or any(load.source is not first.source for load in loads):
        return None
    low, high = sizes.bounds(first.index[-1])
    start, length = int(low) // 2 * 2, int(high - low) // 2 * 2 + 2
    is_whole = start % WIDEST_VECTOR == length % WIDEST_VECTOR == 0 and is_multiple(
        column.extent, WIDEST_VECTOR
    )
    if not is_whole or producer.masks.get(first.source):
        return None
    place, rows = first.index[-1] - start, _shape_of(first.source, written)[:-1]
    mask = values.inside([column.expr - start], [length])
    (store,) = reader.stores.values()
    if not product.paired:
        places = invert(
            (*first.index[:-1], place), reader.axes, [*rows, length], (*written[:-1], column.expr - start)
        )
        if places is None or len(loads) > 1:
            return None
        return Rewriter(places, known={first: result})(store), mask

    pair = sizes.new_axis(length // 2)
    is_gate = isinstance(place % 2, int)  # it makes one result of each pair

    def moved_to(at: Size) -> tuple[Index, Value] | None:
        index, shape = (*first.index[:-1], place // (1 + is_gate)), [*rows, length // (1 + is_gate)]
        places = invert(index, reader.axes, shape, (*written[:-1], at))
        if places is None:
            return None
        index, value = substitute(store, places)
        known = {}
        for load in loads_in(value):
            if load.source is first.source:
                odd = load.index[-1] - start - 2 * pair.expr
                if load.index[:-1] != written[:-1] or odd not in (0, 1):
                    return None
                own = Rewriter({column: load.index[-1]}, known={RESULT: PAIR[int(odd)]})(result)
                known[load] = masked(own, load.mask)
        return substitute((index, Rewriter(known=known)(value)), {pair: (column.expr - start) // 2})

    if is_gate:
        gate = moved_to(pair.expr)
        return gate and (gate, (*mask, -(column.expr % 2)))
    even, odd = moved_to(2 * pair.expr), moved_to(2 * pair.expr + 1)
    if even is None or odd is None:
        return None
    index = tuple(low + column.expr % 2 * (high - low) for low, high in zip(even[0], odd[0], strict=True))
    return (index, values.holds(column.expr % 2 - 1).where(odd[1], even[1])), mask
