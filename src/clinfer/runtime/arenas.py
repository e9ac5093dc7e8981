"""A model's weights on its device, each once, however many plans read it.

Where there are chains, weights lie in a few large buffers, the arenas, so that a launch need name only those.
"""

import weakref
from collections import Counter
from collections.abc import Sequence

import numpy as np

from clinfer.device.api import OutOfMemory
from clinfer.device.memory import Allocation, Memory
from clinfer.device.transfer import Link
from clinfer.runtime.plan import ARENA_UNIT, ARENAS, Weights

_LEAST_SHARE = 1 / 8  # of an arena. A plan that needs less takes copies, and so won't keep the rest alive


class Residents:
    def __init__(self, link: Link) -> None:
        self._link, self._memory = link, link.memory
        self._held: weakref.WeakValueDictionary[str, Allocation] = weakref.WeakValueDictionary()

    def require_room(self, constants: Sequence[Weights]) -> None:
        missing = [item.data.nbytes for item in constants if item.digest not in self._held]
        self._memory.require(sum(missing), max(missing, default=0), "The model is too large: it")

    def place(self, constants: Sequence[Weights]) -> list[Allocation]:
        found = {item.digest: held for item in constants if (held := self._held.get(item.digest))}
        if self._memory.capabilities.chains:
            found = self._in_arenas(constants, found)
        for item in constants:
            if item.digest not in found:
                found[item.digest] = self._memory.allocate(
                    item.data.nbytes, "The model", item.data, wrap=True
                )
                self._link.bytes_to_device += item.data.nbytes
        self._held.update(found)
        return [found[item.digest] for item in constants]

    def _in_arenas(self, constants: Sequence[Weights], found: dict[str, Allocation]) -> dict[str, Allocation]:
        shares = Counter[Allocation]()
        for part in found.values():
            shares[part.whole] += _padded(part.nbytes)
        kept = [arena for arena, share in shares.most_common() if share >= _LEAST_SHARE * arena.nbytes]
        while True:
            found = {digest: part for digest, part in found.items() if part.whole in kept}
            new = self._filled([item for item in constants if item.digest not in found])
            if len(kept) + len(new) <= ARENAS:
                break
            if not kept:  # a buffer may take a quarter of the memory, and any two of these take more
                raise OutOfMemory(
                    "The model is too large for this device. Use precision='fp16' or another device."
                )
            kept.pop()
        for members in new:
            arena = self._memory.allocate(sum(_padded(item.data.nbytes) for item in members), "The model")
            start = 0
            for item in members:
                found[item.digest] = self._memory.part_of(arena, start, item.data.nbytes, item.data)
                start += _padded(item.data.nbytes)
                self._link.bytes_to_device += item.data.nbytes
        return found

    def _filled(self, constants: Sequence[Weights]) -> list[list[Weights]]:
        """Each new arena's weights."""
        arenas: list[list[Weights]] = []
        room = 0
        for item in constants:
            if (room := room - _padded(item.data.nbytes)) < 0:
                arenas.append([])
                room = self._memory.capabilities.max_allocation - _padded(item.data.nbytes)
            arenas[-1].append(item)
        return arenas


def _padded(nbytes: int) -> int:
    return max(-(-nbytes // ARENA_UNIT), 1) * ARENA_UNIT


def table_of(listed: Sequence[Allocation], memory: Memory) -> list[Allocation | None]:
    """A chain's arguments for these weights: its table, and the arenas."""
    arenas = [*dict.fromkeys(part.whole for part in listed)]
    words = np.array(
        [part.start // ARENA_UNIT * ARENAS + arenas.index(part.whole) for part in listed], np.uint32
    )
    return [memory.allocate(words.nbytes, "The launches", words), *arenas, *[None] * (ARENAS - len(arenas))]
