"""What became of each run. Waiting doesn't tell: after a GPU's reset, some drivers' `clFinish` succeeds.

A run has a slot of two words. Each of its kernels adds 1 to the first, and may leave a report in the second.
Kernels learn the slot from their global offset in a second dimension, so no argument changes between runs.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from clinfer.device import api
from clinfer.errors import ClinferError

SLOTS = 1024  # runs that may go unchecked before the host has to look; slot 0 is for launches outside any run
_SLOT_BYTES = 8


class Outcome:
    """`explain` makes the error of a run that has a report, or an input from a run that failed."""

    __slots__ = ("causes", "error", "explain", "launches", "ledger", "settled", "slot", "told")

    def __init__(
        self,
        ledger: "Ledger",
        slot: int,
        launches: int,
        causes: Sequence["Outcome"],
        explain: "Callable[[Outcome, int], ClinferError] | None",
    ) -> None:
        self.ledger, self.slot, self.launches = ledger, slot, launches
        self.causes, self.explain = causes, explain
        self.error: ClinferError | None = None
        self.settled = self.told = False

    def wait_and_verify(self, wait: Callable[[], None]) -> None:
        self.ledger.request()
        wait()
        self.verify()

    def verify(self) -> None:
        """Raise if the run failed. The caller has waited for a command that was queued after the run."""
        if not self.settled:
            self.ledger.settle(self)
        if self.error:
            self.told = True
            raise type(self.error)(*self.error.args)


class Ledger:
    """The slots of one queue."""

    def __init__(self, queue: cl.CommandQueue, *, in_place: bool) -> None:
        self.is_lost = False
        self._queue, self._handle = queue, queue.int_ptr
        nbytes, context = SLOTS * _SLOT_BYTES, queue.context
        self._zeros = np.zeros(nbytes, np.uint8)
        # Where the host sees the words themselves, no run waits for a read.
        on_host = (
            api.host_buffer(context, nbytes) if "cl_nv_create_buffer" in queue.device.extensions else None
        )
        self._in_place = in_place or on_host is not None
        self._buffer = on_host or cl.Buffer(context, cl.mem_flags.READ_WRITE, nbytes)
        self.argument = ctypes.pointer(ctypes.c_void_p(self._buffer.int_ptr))
        side = self._side_queue = cl.CommandQueue(context, queue.device)  # the caller's may be held up
        cl.enqueue_copy(side, self._buffer, self._zeros)
        # A read into memory that isn't pinned would block.
        mirror = self._buffer if self._in_place else cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags = cast("cl.map_flags", cl.map_flags.READ | cl.map_flags.WRITE)
        self._mirror, _ = cl.enqueue_map_buffer(side, mirror, flags, 0, (nbytes,), self._zeros.dtype)
        self._mirror[:] = 0
        self._address = self._mirror.ctypes.data
        self._words = memoryview((ctypes.c_char * nbytes).from_address(self._address)).cast("B").cast("i")
        if in_place:
            self._mirror.base.release(side).wait()  # type: ignore[union-attr]
        self._pending: deque[Outcome] = deque()
        self._next = self._unread = 1
        self._lock = threading.RLock()

    def open(self) -> int:
        """A slot for the next run. The caller holds the context's lock until that run is closed."""
        if self.is_lost:
            raise api.DeviceLost
        if self._next == SLOTS:
            with self._lock:
                self.request()
                self.check(api.finish(self._handle))
                self.settle()
                cl.enqueue_copy(self._queue, self._buffer, self._zeros)
                self._mirror[:] = 0
                self._next = self._unread = 1
        self._next += 1
        return self._next - 1

    def close(self, outcome: Outcome) -> None:
        """All of the run has been queued."""
        self._pending.append(outcome)

    def request(self) -> None:
        """Queue the reading of all runs so far, so that one wait serves it and their outputs."""
        if self._in_place:
            return
        with self._lock:
            if self._pending and (end := self._pending[-1].slot + 1) > self._unread:
                start, stop = self._unread * _SLOT_BYTES, end * _SLOT_BYTES
                handle, target = self._buffer.int_ptr, self._address + start
                self.check(
                    api.read_buffer(self._handle, handle, 0, start, stop - start, target, 0, None, None)
                )
                self._unread = end

    def latest(self) -> Outcome | None:
        with self._lock:
            return self._pending[-1] if self._pending else None

    def settle(self, last: Outcome | None = None) -> None:
        """Judge the runs up to this one, or all. An interrupted call can be repeated."""
        pending, words = self._pending, self._words
        with self._lock:
            while pending and not (last and last.settled):
                outcome = pending[0]
                if words[2 * outcome.slot] < outcome.launches and not self.is_lost:  # perhaps not read yet
                    self.is_lost = (
                        not self._reread(outcome.slot) or words[2 * outcome.slot] < outcome.launches
                    )
                report = words[2 * outcome.slot + 1]
                if words[2 * outcome.slot] < outcome.launches or self.is_lost:
                    outcome.error = api.DeviceLost()
                elif outcome.explain and (report or any(cause.error for cause in outcome.causes)):
                    outcome.error = outcome.explain(outcome, report)
                outcome.settled, outcome.causes, outcome.explain = True, (), None
                pending.popleft()

    def _reread(self, slot: int) -> bool:
        found, start = np.zeros(_SLOT_BYTES, np.uint8), slot * _SLOT_BYTES
        buffer, target = self._buffer.int_ptr, found.ctypes.data
        status = api.read_buffer(self._handle, buffer, 1, start, _SLOT_BYTES, target, 0, None, None)
        self._mirror[start : start + _SLOT_BYTES] = found
        return not status

    def check(self, status: int) -> None:
        """For the status of a wait, or of a finished command."""
        if status in api.SHORT_OF_MEMORY:
            api.check(status, "running the model")
        if status:
            self.is_lost = True
            raise api.DeviceLost

    def __del__(self, finish: Callable[[int], int] = api.finish) -> None:
        finish(self._handle)  # a queued read may still write to the mirror
