"""The host's side of `relay.cl`: which launches go together, and the tables that describe them."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from clinfer.device import api
from clinfer.device.launch import Piece
from clinfer.device.memory import Allocation
from clinfer.device.sources import RELAY_BUFFERS, Program
from clinfer.device.transfer import Link

_ENTRIES, _ROWS, _COUNTERS, _FIRST_BUFFER = range(4)  # the relay's parameters
_SHARES_A_CORE = 32  # with fewer, a core idles for longer at each kernel's end
_MOST_ROWS = 224
_COUNTERS_A_CORE = _MOST_ROWS + 32


@dataclass(eq=False)
class _Relay:
    kernel: api.BareKernel
    buffers: dict[Hashable, int] = field(default_factory=dict)


class Relays:
    """For one table of launches. The caller holds the context's lock."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._relays: list[_Relay] = []
        self._latest: dict[int, _Relay] = {}  # by its program's handle
        self._entries: list[int] = []
        self._members: dict[int, tuple[_Relay, int]] = {}  # by a kernel's handle, with the place of its entry
        self._tables: dict[int, Allocation] = {}

    def __bool__(self) -> bool:
        return bool(self._relays)

    def add(self, kernel: int, program: Program, buffers: Sequence[Hashable], numbers: Sequence[int]) -> None:
        """A kernel takes its buffers, each as an address or a name of the caller's, and then its numbers."""
        named = {buffer for buffer in buffers if type(buffer) is not int}
        if not (program.is_relayed and self._link.shares_out) or len(named) > RELAY_BUFFERS:
            return
        relay = self._latest.get(handle := program.handle.int_ptr)
        if relay is None or len(relay.buffers.keys() | named) > RELAY_BUFFERS:
            relay = self._latest[handle] = _Relay(api.BareKernel(program.handle, "relay"))
            self._relays.append(relay)
        self._members[kernel] = relay, len(self._entries)
        places = [
            item if type(item) is int else relay.buffers.setdefault(item, len(relay.buffers))
            for item in buffers
        ]
        self._entries += program.number, *places, *numbers

    def close(self) -> Iterator[tuple[int, int, Hashable]]:
        """The kernels and positions that the caller must keep bound to each buffer."""
        if self._relays:
            self._replace(_ENTRIES, np.array(self._entries, np.int64))
            self._replace(_COUNTERS, np.zeros((self._link.cores() + 1) * _COUNTERS_A_CORE, np.int32))
        for relay in self._relays:
            for position in range(len(relay.buffers), RELAY_BUFFERS):
                api.set_buffer(relay.kernel.int_ptr, _FIRST_BUFFER + position, None)
            for buffer, position in relay.buffers.items():
                yield relay.kernel.int_ptr, _FIRST_BUFFER + position, buffer

    def merge(self, pieces: list[Piece], cores: int) -> list[Piece]:
        """Neighbours that have the same relay become one launch of it."""
        merged: list[Piece] = []
        rows: list[int] = []
        members, most = self._members, _SHARES_A_CORE * cores
        for relay, run in itertools.groupby(pieces, self._relay_of):
            left = list(run)
            while relay and len(left) > 1:
                taken, left = left[:_MOST_ROWS], left[_MOST_ROWS:]
                workers = min(cores, max(items for _, items, _, _ in taken))
                merged.append((relay.kernel.int_ptr, workers, 1, len(rows)))
                rows.append(len(taken))
                for kernel, items, _, first in taken:
                    rows += members[kernel][1], min(items, most), first
            merged += left
        table = np.array(rows, np.int32)
        if rows and _ROWS in self._tables and self._tables[_ROWS].nbytes >= table.nbytes:
            self._link.write_later(self._tables[_ROWS], table)
        elif rows:
            self._replace(_ROWS, table)
        return merged

    def _relay_of(self, piece: Piece) -> _Relay | None:
        return self._members[piece[0]][0] if piece[0] in self._members else None

    def _replace(self, position: int, contents: np.ndarray) -> None:
        allocation = self._link.memory.allocate(contents.nbytes, "The launches", contents)
        self._tables.pop(position, None)
        for relay in self._relays:
            api.set_buffer(relay.kernel.int_ptr, position, allocation.argument)
        self._tables[position] = allocation  # last, so that after an interrupt it is made and bound again
