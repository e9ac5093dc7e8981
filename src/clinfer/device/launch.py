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


class LaunchTable:
    """Each row is a kernel's handle, and its global and local sizes in two dimensions."""

    def __init__(self, context: Context, capabilities: Capabilities, capacity: int) -> None:
        self._rows = np.zeros((capacity, 5), np.uintp)
        self._offset = (ctypes.c_size_t * 2)()
        self._queue = ctypes.c_void_p(context.queue.int_ptr)
        self._flush_every = capabilities.flush_every or max(capacity, 1)
        # A loop in C saves a quarter of a launch's cost, which is most of a small model's time on a fast GPU.
        library = compiled_library(_LOOP) if capabilities.family == "gpu" and capacity > 4 else None
        self._loop = library.replay if library else None
        start, (row_bytes, word) = self._rows.ctypes.data, self._rows.strides
        self._addresses = [
            (ctypes.c_void_p.from_address(row), ctypes.c_void_p(row + word), ctypes.c_void_p(row + 3 * word))
            for row in range(start, start + capacity * row_bytes, row_bytes or 1)
        ]
        self._start, self._row_bytes = start, row_bytes
        self.count = 0

    def fill(self, rows: Sequence[tuple[int, int, int]]) -> None:
        self.count = len(rows)
        words = [word for kernel, items, group in rows for word in (kernel, items, 1, group, 1)]
        struct.pack_into(f"{len(words)}N", self._rows.data, 0, *words)

    def replay(self, slot: int = 0) -> None:
        """`slot` is the run's, in the context's ledger."""
        self._offset[1] = slot
        for first in range(0, self.count, self._flush_every):
            if first:
                api.flush(self._queue)
            self._enqueue(first, min(first + self._flush_every, self.count))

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
