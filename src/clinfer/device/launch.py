"""Replays a flat table of launches, with no events and nothing to work out."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clinfer.device import api
from clinfer.device.capabilities import Capabilities
from clinfer.device.compiled import compiled_library
from clinfer.device.context import Context

_LOOP = Path(__file__).with_name("replay.c")
_FLOPS_A_BYTE = 8  # what a small GPU computes in the time that it takes to move one


def work_of(flops: int, nbytes: int) -> int:
    """A launch's length, in the unit of `launch_flops`."""
    return flops + _FLOPS_A_BYTE * nbytes


def pieces_of(items: int, group: int, work: int, capabilities: Capabilities) -> list[tuple[int, int]]:
    """The first work-item and the size of each piece of a launch, which a watchdog must not find too long."""
    limit, units = capabilities.launch_flops, capabilities.compute_units
    if not limit or work <= limit:
        return [(0, items)]
    # A piece with fewer work-groups than the device has units would end no sooner.
    step = max(items // group * limit // work // units, 1) * units * group
    return [(first, min(step, items - first)) for first in range(0, items, step)]


class LaunchTable:
    """Each row is a kernel's handle, and its global and local sizes in two dimensions."""

    def __init__(self, context: Context, capabilities: Capabilities, capacity: int) -> None:
        self._offset = (ctypes.c_size_t * 2)()
        self._queue = ctypes.c_void_p(context.queue.int_ptr)
        self._capabilities = capabilities
        # A loop in C saves a quarter of a launch's cost, which is most of a small model's time on a fast GPU.
        library = compiled_library(_LOOP) if capabilities.family == "gpu" and capacity > 4 else None
        self._loop = library.replay if library else None
        self._make_room(capacity)
        self._jobs: list[tuple[int, int, int]] = []  # between flushes: the first row, the end, their offset
        self._last_work = self._unflushed = 0
        self.count = 0

    def fill(self, rows: Sequence[tuple[int, int, int]], works: Sequence[int] = ()) -> None:
        """A row is a kernel, its work-items and its work-group. A watchdog needs each one's work too."""
        if self._capabilities.launch_flops:
            rows = self._cut(rows, works)
        elif every := self._capabilities.flush_every:
            self._jobs = [(first, min(first + every, len(rows)), 0) for first in range(0, len(rows), every)]
        else:
            self._jobs = [(0, len(rows), 0)]
        if len(rows) > len(self._addresses):
            self._make_room(len(rows))
        self.count = len(rows)
        words = [word for kernel, items, group in rows for word in (kernel, items, 1, group, 1)]
        struct.pack_into(f"{len(words)}N", self._rows.data, 0, *words)

    def replay(self, slot: int = 0) -> None:
        """`slot` is the run's, in the context's ledger."""
        offset = self._offset
        offset[1] = slot
        for first, end, offset[0] in self._jobs:
            if first:
                api.flush(self._queue)
            self._enqueue(first, end)
        if self._last_work:  # a loop's body may be replayed many times with no wait in between
            self._unflushed += self._last_work
            if 4 * self._unflushed > self._capabilities.launch_flops:
                self._unflushed = 0
                api.flush(self._queue)

    def _cut(self, rows: Sequence[tuple[int, int, int]], works: Sequence[int]) -> list[tuple[int, int, int]]:
        """The watchdog times all that lies between two flushes, so short launches count together."""
        limit, every = self._capabilities.launch_flops, self._capabilities.flush_every
        cut: list[tuple[int, int, int]] = []
        jobs: list[tuple[int, int, int]] = []
        held = 0
        for (kernel, items, group), work in zip(rows, works, strict=True):
            for offset, size in pieces_of(items, group, work, self._capabilities):
                share, first = work * size // items, len(cut)
                if jobs and not (
                    offset or jobs[-1][2] or held + share > limit or first - jobs[-1][0] == every
                ):
                    first = jobs.pop()[0]
                else:
                    held = 0
                held += share
                cut.append((kernel, size, group))
                jobs.append((first, len(cut), offset))
        self._jobs, self._last_work = jobs, held
        return cut

    def _make_room(self, capacity: int) -> None:
        rows = np.zeros((capacity, 5), np.uintp)
        start, (row_bytes, word) = rows.ctypes.data, rows.strides
        addresses = [
            (ctypes.c_void_p.from_address(row), ctypes.c_void_p(row + word), ctypes.c_void_p(row + 3 * word))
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
        for kernel, global_size, local_size in self._addresses[first:end]:
            if status := enqueue(queue, kernel, 2, offset, global_size, local_size, 0, None, None):
                api.check(status, "launching a kernel")
