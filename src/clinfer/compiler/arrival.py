"""Which kernels start on a large input while the rest of it is still on the bus."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from clinfer.compiler.kernels.choice import Choice
from clinfer.compiler.kernels.families import costs_of, work_of
from clinfer.compiler.kernels.workload import bytes_of, flops_of
from clinfer.compiler.schedule.groups import Buffer, Group, Product, buffers_of
from clinfer.compiler.schedule.pieces import piece_of, separable
from clinfer.device.capabilities import Capabilities

_PIECES = 4, 3, 2
_LEAST_PIECE = 2 << 20  # bytes; a smaller one arrives in the time that its launches take
_LEAST_HIDDEN = 1 / 8  # of the copy
# What a card does while one byte crosses its bus: the bytes that it moves, or its arithmetic.
_BYTES, _FLOPS, _MATRIX_FLOPS = 50, 800, 8000


@dataclass(frozen=True)
class Pieces:
    source: Buffer
    landings: tuple[Buffer, ...]  # one for each piece of the source
    choices: dict[Group, Choice]  # the first piece's groups, then the second's


def in_pieces(
    groups: Sequence[Group], lone: Mapping[Group, Choice], source: Buffer, device: Capabilities
) -> Pieces | None:
    """All sizes are fixed. `lone` has the groups that are launches of their own."""
    for pieces in (number for number in _PIECES if number * _LEAST_PIECE <= bytes_in(source)):
        cut = dict(_while_it_arrives(separable(groups, source, pieces), lone, source, pieces, device))
        early, later = (
            {buffer for group in part for buffer in buffers_of(group)} for part in (cut, groups[len(cut) :])
        )
        hidden = sum(_length(group, device) for group in cut)
        if source not in early - later or hidden < _LEAST_HIDDEN * bytes_in(source):
            continue
        passing = [buffer for buffer in early - later if buffer.role == "scratch"]
        landings, choices = [], dict[Group, Choice]()
        for number in range(pieces):
            own = {buffer: replace(buffer, size=buffer.size // pieces) for buffer in (source, *passing)}
            landings.append(own[source])
            choices |= {piece_of(group, number, pieces, own): choice for group, choice in cut.items()}
        return Pieces(source, tuple(landings), choices)
    return None


def bytes_in(buffer: Buffer) -> int:
    return int(buffer.size) * buffer.dtype.itemsize


def _while_it_arrives(
    groups: Iterator[Group], lone: Mapping[Group, Choice], source: Buffer, pieces: int, device: Capabilities
) -> Iterator[tuple[Group, Choice]]:
    """With a choice for their pieces that gives the bits which the whole does."""
    to_come = bytes_in(source)
    for group in groups:
        if to_come <= 0 or group not in lone:
            return
        piece = piece_of(group, 0, pieces, {})
        costs = costs_of(piece, device, int(work_of(piece)))
        if not (alike := [*filter(lone[group].sums_like, costs)]):
            return
        yield group, min(alike, key=costs.__getitem__)
        to_come -= _length(group, device)


def _length(group: Group, device: Capabilities) -> int:
    """In the bytes that arrive meanwhile."""
    is_narrow = isinstance(group.core, Product) and group.core.format.left.itemsize < 4
    rate = _MATRIX_FLOPS if is_narrow and (device.tensor_cores or device.matrix_unit) else _FLOPS
    return max(int(bytes_of(group)) // _BYTES, int(flops_of(group)) // rate)
