"""Finds reads of an image at places that come from data, which all its channels share."""

from typing import NamedTuple

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Map, Tensor
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.drafts import Draft
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.views import dimension_along

_FEWEST_CHANNELS = 4  # with fewer, vectors lie along the places
_ELEMENTS_A_READ = 8  # as many are transposed in the time of one read that goes alone


class Sampling(NamedTuple):
    """With `channel` innermost, a kernel finds each place once, and reads whole vectors there."""

    image: Tensor
    dimension: int
    channel: Atom
    repays_copy: bool


def takes_samples(tensor: Tensor) -> bool:
    """It is best computed alone, since a reader's reshape could hide its channels."""
    return isinstance(tensor.definition, Map) and bool(_samples_in(tensor.definition.body))


def sampling_in(draft: Draft) -> Sampling | None:
    if draft.core is not None or draft.columns:
        return None
    if not (reads := _samples_in(*draft.expressions)):
        return None
    first = reads[0]
    reads = [load for load in reads if load.source is first.source]
    moving = frozenset().union(*(place.axes for load in reads for place in _places_of(load)))
    shared = {axis: dimension_along(first, axis) for axis in draft.axes if axis not in moving}
    channels = {axis: dimension for axis, dimension in shared.items() if dimension is not None}
    if not channels:
        return None
    channel = max(channels, key=channels.__getitem__)
    if sizes.estimate(channel.extent) < _FEWEST_CHANNELS:
        return None
    taken = sum(sizes.estimate(count(load.axes)) for load in reads)
    is_dense = _ELEMENTS_A_READ * taken >= sizes.estimate(first.source.size)
    return Sampling(first.source, channels[channel], channel, is_dense)


def _samples_in(*expressions: Value) -> list[Value]:
    return [load for load in loads_in(*expressions) if len(_places_of(load)) > 1]


def _places_of(load: Value) -> list[Atom]:
    """Those that follow from the sizes alone, as in a Resize, are left out: they lie in order."""
    atoms = (atom for place in load.index for atom in getattr(place, "atoms", ()) if atom.kind == "lookup")
    return [atom for atom in atoms if any(part.axes for part in loads_in(atom.args[0]))]
