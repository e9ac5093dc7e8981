"""Which of a plan's first groups start on a large input while the rest of it is still on the bus."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.kernels.choice import Choice
from clinfer.compiler.kernels.families import costs_of, work_of
from clinfer.compiler.kernels.workload import bytes_of, flops_of
from clinfer.compiler.schedule.groups import Buffer, Group, Product, ReadSizes, Schedule, buffers_of
from clinfer.compiler.schedule.pieces import piece_of
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.plan import ARENA_UNIT

_PIECES = 4, 3, 5, 2
_LEAST_PIECE = 1 << 20  # bytes; a smaller one arrives in the time that its launches take
_MOST_GROUPS = 9  # the thread that launches them also feeds the bus
_SLOW_HOST = 2  # takes so many times as long as the bus
_LEAST_HIDDEN = 1 / 8  # of the copy
# What a card does while one byte crosses its bus: the bytes that it moves, or its arithmetic.
_BYTES, _FLOPS, _MATRIX_FLOPS = 50, 800, 8000


@dataclass(frozen=True)
class Head:
    source: Buffer
    pieces: int
    choices: dict[Group, Choice]  # for one piece
    parts: dict[Buffer, Buffer]  # a piece of the source, and then of each buffer that later groups read


def head_of(
    schedule: Schedule,
    launched: Iterable[tuple[Group, Choice]],
    halved: Collection[int],
    device: Capabilities,
) -> Head | None:
    """`launched` has the first launches' groups. The `halved` inputs cross the bus as halves."""
    if device.shares_host_memory or device.launch_flops:
        return None
    first = dict(itertools.islice(launched, _MOST_GROUPS))
    own = _used_by([*first][:1])
    for number, source in enumerate(schedule.inputs):
        sent = replace(source, dtype=FLOAT16) if number in halved else source
        for pieces in _PIECES if source in own and isinstance(source.size, int) else ():
            if _bytes_in(sent) < pieces * _LEAST_PIECE or source.size % pieces:
                continue
            parts = {source: replace(sent, size=source.size // pieces)}
            cut = [*_while_it_arrives(first, pieces, parts, _SLOW_HOST * _bytes_in(sent), device)]
            while pieces * sum(_length(piece, device) for piece, _ in cut) >= _LEAST_HIDDEN * _bytes_in(sent):
                early = [*first][: len(cut)]  # not always the first steps: an empty one has no launch
                later = _used_by(step for step in schedule.steps if step not in early) | {*schedule.outputs}
                kept = _used_by(early) & later & parts.keys()
                # A sub-buffer must start at a multiple of the device's alignment.
                if source not in later and all(_bytes_in(parts[whole]) % ARENA_UNIT == 0 for whole in kept):
                    handed = {
                        whole: part for whole, part in parts.items() if whole is source or whole in kept
                    }
                    return Head(source, pieces, dict(cut), handed)
                cut.pop()
    return None


def _while_it_arrives(
    first: Mapping[Group, Choice],
    pieces: int,
    parts: dict[Buffer, Buffer],
    to_come: int,
    device: Capabilities,
) -> Iterator[tuple[Group, Choice]]:
    """Pieces, with the whole's choices, so that they add in its order. What they store joins the `parts`."""
    for group, choice in first.items():
        stored = [store.buffer for store in group.stores]
        if to_come <= 0 or not all(_can_be_parted(buffer, pieces) for buffer in stored):
            return
        parts |= {item: replace(item, size=item.size // pieces) for item in stored if item not in parts}
        piece = piece_of(group, pieces, parts)
        if piece is None or any(item.role != "constant" for item in {*buffers_of(piece)} - {*parts.values()}):
            return
        if choice not in costs_of(piece, device, int(work_of(group))):  # which serves any less work too
            return
        yield piece, choice
        to_come -= _length(group, device)


def _can_be_parted(buffer: Buffer, pieces: int) -> bool:
    return buffer.role == "scratch" and not buffer.range_at and buffer.size % pieces == 0


def _used_by(steps: Iterable[Group | ReadSizes]) -> set[Buffer]:
    return {
        item for step in steps for item in (buffers_of(step) if isinstance(step, Group) else [step.buffer])
    }


def _bytes_in(buffer: Buffer) -> int:
    return int(buffer.size) * buffer.dtype.itemsize


def _length(group: Group, device: Capabilities) -> int:
    """In the bytes that arrive meanwhile."""
    is_narrow = isinstance(group.core, Product) and group.core.format.left.itemsize < 4
    rate = _MATRIX_FLOPS if is_narrow and (device.tensor_cores or device.matrix_unit) else _FLOPS
    return max(int(bytes_of(group)) // _BYTES, int(flops_of(group)) // rate)
