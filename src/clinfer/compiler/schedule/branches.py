"""Where kernels that need nothing of each other run side by side, fewer should have to wait for another."""

from collections.abc import Sequence

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import Rewriter, masked, substitute, walk
from clinfer.compiler.ir.tensor import Attention, Contract, Input, Map, Tensor
from clinfer.compiler.ir.values import loads_in
from clinfer.compiler.schedule.drafts import Draft

_MOST_LAYERS = 4  # that a shortcut's result waits for
_MOST_ELEMENTS = 1 << 20  # more fill the device by themselves
_MOST_LOADS = 3


def put_shortcuts_first(tensors: Sequence[Tensor]) -> None:
    """A sum joins the later of its two branches. If that is the longer, the other can run beside it."""
    depths: dict[Tensor, int] = {}
    for tensor in tensors:
        own = [depths[source] for source in tensor.sources]
        depths[tensor] = max(own, default=0) + isinstance(tensor.definition, Contract | Attention)
        is_pair = isinstance(tensor.definition, Map) and len(own) == 2 and _is_small(tensor)
        if is_pair and 0 < own[1] < own[0] <= own[1] + _MOST_LAYERS:
            tensor.sources = tensor.sources[::-1]


def copy_from_sources(drafts: Sequence[Draft]) -> None:
    """A copy of a part of a concatenation reads what that is made from."""
    moves: dict[Tensor, Draft] = {}
    for draft in filter(_only_moves, drafts):
        ((tensor, (index, value)),) = draft.stores.items()
        if value.op == "load" and value.source in moves:
            own, element = moves[value.source].stores[value.source]
            at = dict(zip(own, value.index, strict=True))
            element = substitute(element, {axis: at[axis.expr] for axis in moves[value.source].axes})
            draft.rewrite(Rewriter(known={value: masked(element, value.mask)}))
        elif not draft.parts and {*index} - {0} == {axis.expr for axis in draft.axes}:
            moves[tensor] = draft


def _is_small(tensor: Tensor) -> bool:
    return sizes.bounds(tensor.size)[1] <= _MOST_ELEMENTS


def _only_moves(draft: Draft) -> bool:
    if draft.core is not None or len(draft.stores) != 1 or not _is_small(*draft.writes):
        return False
    loads = loads_in(*draft.expressions)
    return (
        all(part.op in ("where", "holds", "load") for part in walk(*draft.expressions))
        and len(loads) <= _MOST_LOADS
        and not any(sizes.reads_data(place) for load in loads for place in load.index)
        and not any(isinstance(made := load.source.definition, Input) and made.in_place for load in loads)
    )
