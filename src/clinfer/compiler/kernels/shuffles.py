"""Stores whose lanes lie apart, but which are neighbours of each other, rearranged into whole vectors."""

from collections.abc import Callable, Sequence

from clinfer.compiler.ir.dtypes import BOOL
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.schedule.groups import Store

Declare = Callable[[str], str]  # gives the name of a new vector with these comma-separated parts


def lane_step(stores: Sequence[Store], lane: Atom) -> Size | None:
    """How far apart each store's lanes lie, if the stores together fill whole vectors."""
    if len(stores) < 2 or stores[0].value.dtype == BOOL:
        return None
    first, step = stores[0], stride_along(stores[0].address, lane)
    are_neighbours = all(
        item.buffer is first.buffer and item.address == first.address + number
        for number, item in enumerate(stores)
    )
    return (
        step if are_neighbours and step and (step == len(stores) or len(stores) % lane.extent == 0) else None
    )


def rearranged(names: Sequence[str], width: int, step: Size, declare: Declare) -> list[tuple[Size, str]]:
    """Each vector to store, with its place counted from the first store's first lane."""
    if len(names) % width:
        lanes = [f"{name}.s{lane:x}" for lane in range(width) for name in names]
        return [(at, declare(", ".join(lanes[at : at + width]))) for at in range(0, len(lanes), width)]
    return [
        (lane * step + at, name)
        for at in range(0, len(names), width)
        for lane, name in enumerate(_transposed(names[at : at + width], declare))
    ]


def _transposed(square: Sequence[str], declare: Declare) -> Sequence[str]:
    for _ in range(len(square).bit_length() - 1):
        pairs = list(zip(square[::2], square[1::2], strict=True))
        square = [
            declare(f"{left}.{half}, {right}.{half}") for half in ("even", "odd") for left, right in pairs
        ]
    return square
