"""Looking through tensors that only rearrange another."""

from collections.abc import Iterator

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.sizes import Atom, axes_of
from clinfer.compiler.ir.tensor import Map, Tensor
from clinfer.compiler.ir.values import Value


def is_view(tensor: Tensor) -> bool:
    definition = tensor.definition
    if not isinstance(definition, Map) or definition.body.op != "load":
        return False
    return not any(map(sizes.reads_data, definition.body.index))


def through_views(load: Value) -> Iterator[Value]:
    """The same element as a load of its tensor, of what that views, and so on."""
    yield load
    while is_view(load.source):
        load = load.source.inlined(load.index, load.mask)
        if load.op != "load":
            return
        yield load


def dimension_along(load: Value, axis: Atom) -> int | None:
    """The one dimension that `axis` steps through, an element at a time and unmasked."""
    moving = [number for number, place in enumerate(load.index) if axis in axes_of(place)]
    if len(moving) != 1 or any(axis in axes_of(margin) for margin in load.mask):
        return None
    return moving[0] if stride_along(load.index[moving[0]], axis) == 1 else None
