"""Copies between host and device, and waiting for them."""

import _thread
import ctypes
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.device import api, staging
from clinfer.device.array import DeviceArray
from clinfer.device.context import Context
from clinfer.device.loading import keep_in_forks
from clinfer.device.memory import Allocation, Memory
from clinfer.errors import ClinferError
from clinfer.host import usable_cores

_HALF = np.dtype(np.float16)
_LONG_WAIT = 0.25  # seconds; past this the wait must leave Python free to take Ctrl-C
_SHORT_BACKLOG = 8  # runs that nobody has waited for, until a longer backlog has been seen to be quick


def _sleep_until(done: cl.Event, started: float) -> None:
    while done.command_execution_status > 0:
        time.sleep(min((time.perf_counter() - started) / 16, 0.005))


def _shares_system(context: Context) -> bool:
    """Whether a kernel may be given any address of this process."""
    return bool(context.handle.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM)


class Link:
    """One model's way to its device."""

    def __init__(self, memory: Memory, *, sleeps: bool = False, threads: int | None = None) -> None:
        self.memory, self.context = memory, memory.context
        self.bytes_to_device = self.bytes_from_device = self.launches = self.kernels_built = 0
        self.expects_long_wait = self._expects_long_read = True
        self._sleeps = sleeps
        # A CPU's runtime starts a thread for each core that it sees, and knows nothing of quotas.
        self._cores = min(threads or usable_cores(), usable_cores())
        self.shares_out = memory.capabilities.family == "cpu" and not memory.capabilities.launch_flops
        self._queue: int = self.context.queue.int_ptr
        self._finish = api.finish  # at exit, a finaliser may find the module emptied
        self._check = self.context.ledger.check
        self._pins = not memory.capabilities.shares_host_memory
        self._in_place = memory.capabilities.maps_in_place
        self.reads_any_memory = (
            self._in_place and memory.capabilities.family == "cpu" and _shares_system(self.context)
        )
        self._staging = staging.Staging(memory)
        self.pin = self._staging.pin
        self._in_flight: deque[tuple[cl.Event, Any]] = deque()
        self._has_waited_long = False
        self._runs_ahead = self._usual_product = 0
        self._short_backlog, self._backlog_began = _SHORT_BACKLOG, 0.0
        keep_in_forks(self)

    def cores(self, spared: int = 0) -> int:
        return max(min(self._cores, self.context.listing.compute_units - spared), 1)

    def work_items(self, wanted: int, work_group: int, spared_cores: int = 0) -> int:
        """How many to launch of a plan's kernel."""
        units, cores = self.context.listing.compute_units, self.cores(spared_cores)
        return min(wanted, cores * work_group) if self.shares_out and cores < units else wanted

    def empty(self, shape: Sequence[int], dtype: np.dtype, purpose: str = "An array") -> DeviceArray:
        return DeviceArray(
            self, self.memory.borrow(math.prod(shape) * dtype.itemsize, purpose), tuple(shape), dtype
        )

    def upload(
        self, array: np.ndarray, held: list[Any] | None = None, *, as_halves: bool = False
    ) -> DeviceArray:
        """Waits for the copy, unless `held` is given: then pass that to `download`, which does.

        `as_halves` is for a card and a large array of floats. It raises OverflowError if one doesn't fit.
        """
        self.context.check_process()
        dtype = _HALF if as_halves else array.dtype
        nbytes = array.size * dtype.itemsize
        self.bytes_to_device += nbytes
        if held is not None and self._in_place and not (self.expects_long_wait or self._sleeps or as_halves):
            target = self.empty(array.shape, array.dtype, "An input")
            if (host := target._allocation.host) is not None:
                self._check(api.finish(self._queue))  # an earlier run may still read it
                np.ndarray(array.shape, array.dtype, host)[...] = array
                return target
        source = array if array.flags.c_contiguous else np.ascontiguousarray(array)
        buffer = self._pinned(nbytes)
        with self.keeping(held) as kept:
            kept.append(buffer or source)
            if buffer and held is not None and self._staging.overlaps(nbytes):
                landing = self._staging.send_beside(source, buffer, nbytes)
                return DeviceArray(self, landing, array.shape, dtype, pooled=False)
            target = self.empty(array.shape, dtype, "An input")
            if buffer:
                self._staging.send(source, buffer, nbytes, target._allocation, self._queue)
            elif nbytes:
                status = api.write_buffer(
                    self._queue, target._allocation.handle, 0, 0, nbytes, source.ctypes.data, 0, None, None
                )
                api.check(status, "copying an input")
        return target

    @contextmanager
    def keeping(self, held: list[Any] | None) -> Iterator[list[Any]]:
        """A list for what queued copies read, which outlives an interrupt. Without `held`, leaving waits."""
        kept = [] if held is None else held
        try:
            yield kept
        except BaseException:
            self.hold(*kept)
            raise
        if held is None:
            self.download([], kept)

    def download(self, arrays: Sequence[DeviceArray], held: list[Any] | None = None) -> list[np.ndarray]:
        self.context.check_process()
        held, self._runs_ahead = held or [], 0
        if self._in_place and None not in [array._allocation.host for array in arrays]:
            return self._read_in_place(arrays, held)
        results = [np.empty(array.shape, array.dtype) for array in arrays]
        buffers = [self._pinned(result.nbytes) for result in results]
        events: list[ctypes.c_void_p] = []
        try:
            if self.expects_long_wait or self._sleeps:
                self.wait()  # some drivers spin inside a read, even one that is not meant to block
            for array, result, buffer in zip(arrays, results, buffers, strict=True):
                nbytes, target = result.nbytes, (buffer.bytes if buffer else result).ctypes.data
                if nbytes:
                    events.append(event := ctypes.c_void_p())
                    handle, done = array._allocation.handle, ctypes.byref(event)
                    self._check(api.read_buffer(self._queue, handle, 0, 0, nbytes, target, 0, None, done))
                self.bytes_from_device += nbytes
            self._check(min([api.finish(self._queue), *map(api.final_status, events)]))
        except BaseException:
            self.hold(*results, *held, *buffers)
            raise
        if self._pins:
            for result, buffer in zip(results, buffers, strict=True):
                if buffer:
                    self._staging.receive(buffer, result)
            self._staging.idle.extend(item for item in (*held, *buffers) if isinstance(item, staging.Pinned))
        return results

    def finish(self) -> None:
        """Like `wait`, and quicker where the wait is short."""
        self._runs_ahead = 0
        if self.expects_long_wait or self._sleeps:
            self.wait()
        self._check(api.finish(self._queue))

    def _read_in_place(self, arrays: Sequence[DeviceArray], held: list[Any]) -> list[np.ndarray]:
        try:
            self.finish()
        except BaseException:
            self.hold(*held)
            raise
        results = [np.ndarray(array.shape, array.dtype, array._allocation.host).copy() for array in arrays]
        for result in results:
            self.bytes_from_device += result.nbytes
        return results

    def download_later(self, arrays: Sequence[Any], sources: Sequence[Any] = ()) -> Callable[[], list[Any]]:
        """Queue the copies, and give a function that waits for them and for nothing queued afterwards.

        It raises if a run failed that made one of `arrays`, or of the `sources` they were computed from.
        """
        self.context.ledger.request()
        results, reads = [*arrays], []
        for number, array in enumerate(arrays):
            if isinstance(array, DeviceArray):
                results[number] = result = np.empty(array.shape, array.dtype)
                if nbytes := result.nbytes:
                    # A card's driver makes a copy to unpinned memory wait, whatever it was asked.
                    pinned = self._staging.take(nbytes) if self._pins else None
                    flat = result.reshape(-1).view(np.uint8)
                    host, buffer = pinned.bytes[:nbytes] if pinned else flat, array._allocation.buffer
                    done = cl.enqueue_copy(self.context.queue, host, buffer, is_blocking=False)
                    reads.append((done, pinned, flat))
                    self.bytes_from_device += nbytes
        self.flush()

        def finish() -> list[Any]:
            for done, pinned, flat in reads:
                self._wait_for(done)
                if pinned:
                    flat[:] = pinned.bytes[: flat.size]
                    self._staging.idle.append(pinned)
            if not reads:
                self.wait()
            for item in (*arrays, *sources):
                if type(item) is DeviceArray and item._outcome:
                    item._outcome.verify()
            return results

        return finish

    def _wait_for(self, done: cl.Event) -> None:
        started = time.perf_counter()
        if self._expects_long_read or self._sleeps:
            _sleep_until(done, started)
        try:
            done.wait()
        except cl.Error as error:
            self._check(error.code)
        self._expects_long_read = time.perf_counter() - started > _LONG_WAIT

    def write_later(self, target: Allocation, contents: np.ndarray, offset: int = 0) -> None:
        """A small copy that nobody waits for."""
        status = api.write_buffer(
            self._queue, target.handle, 0, offset, contents.nbytes, contents.ctypes.data, 0, None, None
        )
        api.check(status, "copying sizes")
        self.hold(contents)

    def hold(self, *arrays: Any) -> None:
        """Keep arrays alive until the commands so far, which may still use them, are done."""
        with self.context.lock:
            while self._in_flight and self._in_flight[0][0].command_execution_status <= 0:
                self._in_flight.popleft()
            marker = cl.enqueue_marker(self.context.queue)
            self._in_flight.extend((marker, array) for array in arrays)

    def copy(
        self, source: DeviceArray, target: DeviceArray, to: int, start: int = 0, nbytes: int | None = None
    ) -> None:
        """The places are in bytes."""
        if nbytes := source.nbytes if nbytes is None else nbytes:
            handles = source._allocation.handle, target._allocation.handle
            api.check(
                api.copy_buffer(self._queue, *handles, start, to, nbytes, 0, None, None), "copying an array"
            )

    def upload_later(self, array: np.ndarray, target: DeviceArray | None = None) -> DeviceArray:
        """A small array that nobody changes, without waiting for what is queued."""
        target = target or self.empty(array.shape, array.dtype, "An input")
        self.bytes_to_device += array.nbytes
        self.write_later(target._allocation, array)
        return target

    def flush(self) -> None:
        api.flush(self._queue)
        if not self._runs_ahead:
            self._backlog_began = time.perf_counter()
        self._runs_ahead += 1
        self.expects_long_wait |= self._runs_ahead > self._short_backlog

    def expect_new_sizes(self, product: int) -> None:
        """Quick runs so far say nothing of one with far larger sizes."""
        if far_larger := product > 2 * self._usual_product:
            self._usual_product, self._short_backlog = product, _SHORT_BACKLOG
        self.expects_long_wait |= self._has_waited_long or far_larger

    def wait(self) -> None:
        """Until the queue is empty."""
        started = time.perf_counter()
        if self._sleeps:
            marker = cl.enqueue_marker(self.context.queue)
            api.flush(self._queue)
            _sleep_until(marker, started)
        elif self.expects_long_wait:
            # Python takes no signal inside the driver. Polling would idle a core that Intel's runtime uses.
            self._finish_in_a_thread()
        self._check(api.finish(self._queue))
        ended = time.perf_counter()
        if self._runs_ahead > _SHORT_BACKLOG:  # waking from a long wait costs as much as a small model's run
            is_quick = ended - self._backlog_began < _LONG_WAIT
            self._short_backlog = max(self._runs_ahead, self._short_backlog) if is_quick else _SHORT_BACKLOG
        self.expects_long_wait = ended - started > _LONG_WAIT
        self._has_waited_long |= self.expects_long_wait
        self._runs_ahead = 0

    def _finish_in_a_thread(self) -> None:
        """A bare one: Ctrl-C inside `Thread.start` can surface as a RuntimeError about its lock."""

        def finish() -> None:
            self._finish(self._queue)
            running.release()

        running = _thread.allocate_lock()
        running.acquire()
        _thread.start_new_thread(finish, ())
        running.acquire()

    def adopt(self, array: Any) -> DeviceArray:
        """A pyopencl array as a DeviceArray on the same memory."""
        if array.context != self.context.cl:
            raise ClinferError(
                "The pyopencl array belongs to another context. Open the model with device=its queue."
            )
        if array.offset or not array.flags.c_contiguous:
            raise ClinferError(
                "The pyopencl array must be C-contiguous and start at its buffer's start: use .copy()."
            )
        if not array.size:
            return self.empty(array.shape, array.dtype)
        if array.queue is not None and array.queue != self.context.queue:
            array.finish()
        return DeviceArray(
            self, Allocation(array.base_data, array.nbytes), array.shape, array.dtype, pooled=False
        )

    def _pinned(self, nbytes: int) -> staging.Pinned | None:
        return (
            self._staging.take(nbytes)
            if self._pins and staging.SMALLEST <= nbytes <= staging.LARGEST
            else None
        )

    def drain(self) -> None:
        """For finalisers, before they free what queued commands may still use. It never raises."""
        self._finish(self._queue)

    def __del__(self) -> None:
        if any(marker.command_execution_status > 0 for marker, _ in self._in_flight):
            self.drain()
