"""Replays a flat table of launches, with no events and nothing to work out."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from clinfer.device import api
from clinfer.device.capabilities import Capabilities
from clinfer.device.compiled import compiled_library
from clinfer.device.context import Context

Turn = tuple[int, int]  # its work-items, and how many are launched to do the work of those

Piece = tuple[int, int, int, int]  # a kernel, its work-items, its work-group and its first item

REPLAY = Path(__file__).with_name("replay.c")
_FLOPS_A_BYTE = 8  # what a small GPU computes in the time that it takes to move one


def work_of(flops: int, nbytes: int) -> int:
    """A launch's length, in the unit of `launch_flops`."""
    return flops + _FLOPS_A_BYTE * nbytes


def pieces_of(
    items: int, group: int, work: int, turn: Turn | None, capabilities: Capabilities
) -> list[tuple[int, int]]:
    """The first work-item and the size of each piece of a launch: at most a turn, and never long."""
    limit, units = capabilities.launch_flops, capabilities.compute_units
    apart, launched = turn or (items, items)
    step = launched
    if limit and work > limit:  # a piece with fewer work-groups than the device has units would end no sooner
        step = max(items // group * limit // work // units, 1) * units * group
    return [
        (start + first, min(step, launched - first))
        for start in range(0, items, apart)
        for first in range(0, launched, step)
    ]


class LaunchTable:
    """Each row is a kernel's handle, its global and local sizes in two dimensions, and its first item."""

    def __init__(self, context: Context, capabilities: Capabilities, capacity: int) -> None:
        self._offset = (ctypes.c_size_t * 2)()
        self._queue = ctypes.c_void_p(context.queue.int_ptr)
        self._capabilities = capabilities
        self._make_room(capacity)
        self._jobs: list[tuple[int, int]] = []  # between flushes: the first row and the end
        self._last_work = self._unflushed = 0
        self.count = 0  # of the kernels that run, however many launches that takes

    def fill(
        self,
        rows: Sequence[tuple[int, int, int]],
        works: Sequence[int] = (),
        turns: Sequence[Turn | None] = (),
        merge: Callable[[list[Piece]], list[Piece]] | None = None,
    ) -> None:
        """A row is a kernel, its work-items and its work-group. With `works` it is cut by `pieces_of`."""
        if works:
            pieces = self._cut(rows, works, turns or [None] * len(rows))
        else:
            pieces, every = [(*row, 0) for row in rows], self._capabilities.flush_every or len(rows) or 1
            self._jobs = [(first, min(first + every, len(rows))) for first in range(0, len(rows), every)]
        self.count = len(pieces)
        if merge and len(self._jobs) == 1:
            pieces = merge(pieces)
            self._jobs = [(0, len(pieces))]
        if len(pieces) > len(self._addresses):
            self._make_room(len(pieces))
        words = [
            word for kernel, items, group, first in pieces for word in (kernel, items, 1, group, 1, first)
        ]
        struct.pack_into(f"{len(words)}N", self._rows.data, 0, *words)

    def rows(self) -> tuple[int, int]:
        """Their address and their number, for C to launch."""
        return self._start, self._jobs[-1][1]

    def replay(self, slot: int = 0, done: int = 0) -> None:
        """All but the first `done`. `slot` is the run's, in the context's ledger."""
        self._offset[1] = slot
        for first, end in self._jobs:
            if first:
                api.flush(self._queue)
            if end > done:
                self._enqueue(first if first > done else done, end)
        if self._last_work:  # a loop's body may be replayed many times with no wait in between
            self._unflushed += self._last_work
            if 4 * self._unflushed > self._capabilities.launch_flops:
                self._unflushed = 0
                api.flush(self._queue)

    def _cut(
        self, rows: Sequence[tuple[int, int, int]], works: Sequence[int], turns: Sequence[Turn | None]
    ) -> list[Piece]:
        """The watchdog times all that lies between two flushes, so short launches count together."""
        limit, every = self._capabilities.launch_flops, self._capabilities.flush_every
        cut: list[Piece] = []
        firsts, held = [0], 0
        for (kernel, items, group), work, turn in zip(rows, works, turns, strict=True):
            for offset, size in pieces_of(items, group, work, turn, self._capabilities):
                share = work * size // items * bool(limit)
                if cut and (held + share > limit or len(cut) - firsts[-1] == every):
                    firsts.append(len(cut))
                    held = 0
                held += share
                cut.append((kernel, size, group, offset))
        self._jobs, self._last_work = [*itertools.pairwise([*firsts, len(cut)])], held
        return cut

    def _make_room(self, capacity: int) -> None:
        # A loop in C saves a quarter of a launch's cost, which is most of a small model's time on a fast GPU.
        library = compiled_library(REPLAY) if self._capabilities.family == "gpu" and capacity > 4 else None
        self._loop = library.replay if library else None
        rows = np.zeros((capacity, 6), np.uintp)
        start, (row_bytes, word) = rows.ctypes.data, rows.strides
        addresses = [
            (
                ctypes.c_void_p.from_address(row),
                ctypes.c_void_p(row + word),
                ctypes.c_void_p(row + 3 * word),
                ctypes.c_size_t.from_address(row + 5 * word),
            )
            for row in range(start, start + capacity * row_bytes, row_bytes or 1)
        ]
        self._rows, self._addresses, self._start, self._row_bytes = rows, addresses, start, row_bytes

    def _enqueue(self, first: int, end: int) -> None:
        enqueue, queue, offset = api.enqueue_kernel, self._queue, self._offset
        if self._loop:
            rows = ctypes.c_void_p(self._start + first * self._row_bytes)
            api.check(
                self._loop(enqueue, queue, offset, rows, ctypes.c_size_t(end - first)), "launching a kernel"
            )
            return
        for kernel, global_size, local_size, first_item in self._addresses[first:end]:
            offset[0] = first_item
            if status := enqueue(queue, kernel, 2, offset, global_size, local_size, 0, None, None):
                api.check(status, "launching a kernel")
