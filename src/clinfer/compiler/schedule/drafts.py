"""Decides which tensors reach memory. Every other one is computed inside the draft that reads it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import is_byte
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.ragged import ragged_length
from clinfer.compiler.ir.rewriting import Rewriter, masked, reductions_in, substitute, walk
from clinfer.compiler.ir.sizes import Atom, Size, position
from clinfer.compiler.ir.tensor import Attention, Call, Contract, Input, Map, Result, Tensor, is_costly
from clinfer.compiler.ir.values import Mask, Value, loads_in
from clinfer.compiler.schedule.groups import RESULT, Product, count
from clinfer.compiler.schedule.views import is_view

MOST_TENSORS = 48  # read or computed in one kernel: arguments are limited, and compilers slow down
_TOLERATED_REPEATS = 1.25
_PADDED_REPEATS = 4  # in a sum over lists of places, whose padding stays in the cache
_WIDENING = ("load", "const", "cast", "bitcast", "xor", "sub", "mul")
_MOST_WIDENING_STEPS = 8


@dataclass(eq=False)
class Draft:
    """Tensors that are computed over one index space, each as (index, value)."""

    axes: tuple[Atom, ...]
    stores: dict[Tensor, tuple[Index, Value]]
    core: Product | Attention | Call | None = None
    nodes: list[str] = field(default_factory=list)
    columns: tuple[Atom, ...] | None = None  # known once a reduction joins
    inner: dict[tuple[Size, ...], tuple[Atom, ...]] = field(default_factory=dict)  # reduced axes, by extents
    inlined: int = 0
    masks: dict[Tensor, Mask] = field(default_factory=dict)  # of those that only some columns go to
    parts: set[Tensor] = field(default_factory=set)  # of which other drafts write the rest

    @property
    def expressions(self) -> list[Value]:
        own = () if self.core is None or isinstance(self.core, Call) else self.core.expressions
        return [*own, *(value for _, value in self.stores.values())]

    @property
    def reads(self) -> list[Tensor]:
        if isinstance(self.core, Call):
            return list(self.core.inputs)
        return list(dict.fromkeys(load.source for load in loads_in(*self.expressions)))

    @property
    def writes(self) -> list[Tensor]:
        return self.core.results if isinstance(self.core, Call) else list(self.stores)

    def rewrite(self, change: Callable[[Value], Value]) -> None:
        self.stores = {tensor: (index, change(value)) for tensor, (index, value) in self.stores.items()}
        if isinstance(self.core, Attention):
            self.core = replace(self.core, score=change(self.core.score))


def form_drafts(
    tensors: Sequence[Tensor],
    cores: Mapping[Tensor, Product | Attention],
    stored: set[Tensor],
    pinned: set[Tensor],
    free: set[Tensor],
) -> list[Draft]:
    """`tensors` come sources first, without constants. Those in `stored` reach memory whatever reads them.

    Those in `free` are computed by each of their readers.
    """
    lengths, requantised = _reduced_lengths(tensors), _requantised(tensors, cores)
    readers: dict[Tensor, dict[Draft, None]] = defaultdict(dict)
    drafts: list[Draft] = []
    last_result = {
        item.definition.call: item for item in reversed(tensors) if isinstance(item.definition, Result)
    }
    for tensor in reversed(tensors):
        definition = tensor.definition
        touched = list(readers[tensor])
        if isinstance(definition, Input) or not (
            touched or tensor in stored or isinstance(definition, Result)
        ):
            continue
        if isinstance(definition, Result):
            if last_result[definition.call] is tensor:
                drafts.append(Draft((), {}, definition.call, list(tensor.nodes)))
            continue
        if (
            tensor in stored
            or tensor in cores
            or tensor in requantised
            or not _join(tensor, touched, lengths.get(tensor), tensor in free)
        ):
            touched = [_own_draft(tensor, cores.get(tensor), tensor in pinned)]
            drafts += touched
        for draft in touched:
            for source in draft.reads:
                readers[source][draft] = None
    for draft in drafts:
        if draft.columns and not any(
            map(reductions_in, draft.expressions)
        ):  # it stayed in a draft of its own
            draft.columns = None
    return drafts[::-1]


def _requantised(tensors: Sequence[Tensor], cores: Collection[Tensor]) -> set[Tensor]:
    """If one joined its reader, the product's floats might reach memory in its place."""
    later = set(cores)
    for tensor in tensors:
        if not later.isdisjoint(tensor.sources):
            later.add(tensor)
    return {
        tensor
        for tensor in later
        if isinstance(tensor.definition, Map) and tensor.definition.body.op == "quantise" and tensor.rank
    }


def _reduced_lengths(tensors: Sequence[Tensor]) -> dict[Tensor, Size]:
    """For a reduction, and for what follows from it element by element, how many terms each element has."""
    lengths: dict[Tensor, Size] = {}
    for tensor in tensors:
        if isinstance(tensor.definition, Map):
            own = [count(part.args[1]) for part in reductions_in(tensor.definition.body)]
            own += [lengths[item] for item in tensor.sources if item in lengths and item.size == tensor.size]
            if own:
                lengths[tensor] = own[0]
    return lengths


def _own_draft(tensor: Tensor, core: Product | Attention | None, pinned: bool) -> Draft:
    definition = tensor.definition
    assert isinstance(definition, Map | Contract | Attention)
    axes = tuple(
        axis
        for axis, varies in zip(definition.axes, tensor.varies, strict=True)
        if axis.extent != 1 and (varies or pinned)
    )
    index = tuple(axis.expr if axis in axes else 0 for axis in definition.axes)
    draft = Draft(axes, {}, core, list(tensor.nodes))
    if isinstance(definition, Map):
        draft.columns = () if reductions_in(definition.body) else None
        draft.stores[tensor] = index, with_shared_axes(definition.body, draft)
    else:
        draft.stores[tensor] = (
            index,
            definition.finished(core.result)
            if isinstance(definition, Contract) and isinstance(core, Product)
            else RESULT,
        )
    return draft


def with_shared_axes(body: Value, draft: Draft) -> Value:
    """Reductions of one shape run over the same axes, so that what they have in common is computed once."""
    found = reductions_in(body)
    if len(found) != 1:
        return body
    term, axes = found[0].args
    shared = draft.inner.setdefault(tuple(axis.extent for axis in axes), axes)
    if not term.axes.isdisjoint(set(shared) - set(axes)):
        return body
    term = substitute(term, dict(zip(axes, map(position, shared), strict=True)))
    return Rewriter(known={found[0]: values.reduced(found[0].op, term, shared)})(body)


def _join(tensor: Tensor, readers: list[Draft], length: Size | None, free: bool) -> bool:
    """Compute the tensor inside its readers, unless that would repeat work."""
    assert isinstance(tensor.definition, Map)
    uses = {
        draft: [load for load in loads_in(*draft.expressions) if load.source is tensor] for draft in readers
    }
    uses = {draft: loads for draft, loads in uses.items() if loads}
    body = tensor.definition.body
    negates = body.op == "neg" and body.args[0].op == "load"  # as in each rotary embedding
    free |= is_view(tensor) or negates or _only_widens(body)
    free |= not (tensor.sources or length or (tensor.rank and is_costly(body)))
    if not free and uses:
        (draft, loads), *others = uses.items()
        crowded = draft.inlined > 2 * MOST_TENSORS or len({*draft.reads, *tensor.sources}) > MOST_TENSORS
        if others or crowded or not _fits(tensor, draft, loads, length):
            return False
    for draft, loads in uses.items():
        bodies = {
            load: masked(with_shared_axes(tensor.inlined(load.index), draft), load.mask) for load in loads
        }
        draft.rewrite(Rewriter(known=bodies))
        # An index that is read from this same tensor brings in loads that were not among the uses.
        while again := [load for load in loads_in(*draft.expressions) if load.source is tensor]:
            draft.rewrite(Rewriter(known={load: tensor.inlined(load.index, load.mask) for load in again}))
        draft.nodes[:0] = tensor.nodes
        draft.inlined += not free
    return True


def _only_widens(body: Value) -> bool:
    """Dequantising costs less than reading floats would. So does scaling constants by one number."""
    parts = list(itertools.islice(walk(body), _MOST_WIDENING_STEPS + 1))
    if len(parts) > _MOST_WIDENING_STEPS or any(part.op not in _WIDENING for part in parts):
        return False
    loads = [part for part in parts if part.op == "load"]
    varying = [load for load in loads if not load.source.is_constant]
    large = [load for load in varying if load.axes]
    is_plain = not any(sizes.reads_data(place) for load in loads for place in load.index)
    return is_plain and bool(varying) and len(large) <= 1 and all(is_byte(load.dtype) for load in large)


def _fits(tensor: Tensor, draft: Draft, loads: list[Value], length: Size | None) -> bool:
    assert isinstance(tensor.definition, Map)
    own_axes = tensor.definition.axes
    distinct = count([axis for axis, varies in zip(own_axes, tensor.varies, strict=True) if varies])
    reduces = bool(reductions_in(tensor.definition.body))
    if length is not None and draft.core is None and len(loads) == 1 and not loads[0].mask:
        used = loads[0].axes
        columns = tuple(axis for axis in draft.axes if axis not in used)
        once = used <= set(draft.axes) and count(used) == distinct
        together = reductions_in(tensor.definition.body, *draft.expressions) if reduces else []
        # A ragged reduction has a work-item to itself, which would do any other alone too.
        once &= all(ragged_length(item) is None for item in together) or (len(together) == 1 and not columns)
        if once and draft.columns in (None, columns) and (count(columns) == length or not columns):
            if columns or reduces:
                draft.columns = columns
            if columns:
                draft.inner.setdefault(tuple(axis.extent for axis in columns), columns)
            return True
    if reduces:
        return False
    rows = frozenset(draft.axes) - frozenset(draft.columns or ())
    repeats = sum(sizes.estimate(count(rows | load.axes)) for load in loads)
    tiny = not tensor.rank or (tensor.is_small and tensor.is_known)
    is_listed = (
        len(loads) == 1 and not loads[0].axes <= {*draft.axes} and any(map(sizes.reads_data, loads[0].index))
    )
    tolerated = _PADDED_REPEATS if is_listed and not is_costly(tensor.definition.body) else _TOLERATED_REPEATS
    return (tiny and len(loads) == 1) or repeats <= tolerated * sizes.estimate(distinct)
