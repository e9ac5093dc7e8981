"""Copies between host and device, and waiting for them."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.device import api
from clinfer.device.array import DeviceArray
from clinfer.device.loading import keep_in_forks
from clinfer.device.memory import Allocation, Memory
from clinfer.errors import ClinferError

_PINNED_FROM = 1 << 16  # bytes; the driver stages smaller copies as quickly itself
_PINNED_UP_TO = 1 << 28
_CHUNK = 1 << 21  # the next is copied on the host while the last one travels
_LONG_WAIT = 0.25  # seconds; past this the wait must leave Python free to take Ctrl-C
_LONG_BACKLOG = 8  # runs that nobody has waited for


class Link:
    """One model's way to its device."""

    def __init__(self, memory: Memory, *, sleeps: bool = False) -> None:
        self.memory, self.context = memory, memory.context
        self.bytes_to_device = self.bytes_from_device = 0
        self.expects_long_wait = True
        self._sleeps = sleeps
        self._queue: int = self.context.queue.int_ptr
        self._pins = not memory.capabilities.shares_host_memory
        self._staging: deque[np.ndarray] = deque(maxlen=8)
        self._in_flight: deque[tuple[cl.Event, np.ndarray]] = deque()
        self._has_waited_long = False
        self._runs_ahead = 0
        keep_in_forks(self)

    def empty(self, shape: Sequence[int], dtype: np.dtype, purpose: str = "An array") -> DeviceArray:
        return DeviceArray(
            self, self.memory.borrow(math.prod(shape) * dtype.itemsize, purpose), tuple(shape), dtype
        )

    def upload(self, array: np.ndarray, held: list[np.ndarray] | None = None) -> DeviceArray:
        """Waits for the copy, unless `held` is given: then pass that to `download`, which does."""
        self.context.check_process()
        target = self.empty(array.shape, array.dtype, "An input")
        nbytes, handle, kept = array.nbytes, target._allocation.handle, [] if held is None else held
        self.bytes_to_device += nbytes
        if not nbytes:
            return target
        source = array if array.flags.c_contiguous else np.ascontiguousarray(array)
        if self._pins and _PINNED_FROM <= nbytes <= _PINNED_UP_TO:
            pinned, flat = self._pinned(nbytes), source.reshape(-1).view(np.uint8)
            kept.append(pinned)
            for start in range(0, nbytes, _CHUNK):
                length = min(_CHUNK, nbytes - start)
                pinned[start : start + length] = flat[start : start + length]
                status = api.write_buffer(
                    self._queue, handle, 0, start, length, pinned.ctypes.data + start, 0, None, None
                )
                api.check(status or api.flush(self._queue), "copying an input")
        else:
            kept.append(source)
            status = api.write_buffer(self._queue, handle, 0, 0, nbytes, source.ctypes.data, 0, None, None)
            api.check(status, "copying an input")
        if held is None:
            self.download([], kept)
        return target

    def download(
        self, arrays: Sequence[DeviceArray], held: list[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        self.context.check_process()
        held, self._runs_ahead = held or [], 0
        results = [np.empty(array.shape, array.dtype) for array in arrays]
        staged = []
        try:
            if self.expects_long_wait or self._sleeps:
                self.wait()  # some drivers spin inside a read, even one that is not meant to block
            for array, result in zip(arrays, results, strict=True):
                nbytes, target = result.nbytes, result
                if self._pins and _PINNED_FROM <= nbytes <= _PINNED_UP_TO:
                    target = self._pinned(nbytes)
                    staged.append((result, target))
                if nbytes:
                    status = api.read_buffer(
                        self._queue, array._allocation.handle, 0, 0, nbytes, target.ctypes.data, 0, None, None
                    )
                    api.check(status, "copying an output")
                self.bytes_from_device += nbytes
            api.check(api.finish(self._queue), "running the model")
        except BaseException:
            self.hold(*results, *held, *(pinned for _, pinned in staged))
            raise
        for result, pinned in staged:
            result.reshape(-1).view(np.uint8)[:] = pinned[: result.nbytes]
        if self._pins:
            self._staging.extend(
                item
                for item in (*held, *(pinned for _, pinned in staged))
                if isinstance(item.base, cl.MemoryMap)
            )
        return results

    def write_later(self, target: Allocation, contents: np.ndarray, offset: int = 0) -> None:
        """A small copy that nobody waits for."""
        status = api.write_buffer(
            self._queue, target.handle, 0, offset, contents.nbytes, contents.ctypes.data, 0, None, None
        )
        api.check(status, "copying sizes")
        self.hold(contents)

    def hold(self, *arrays: np.ndarray) -> None:
        """Keep arrays alive until the commands so far, which may still use them, are done."""
        with self.context.lock:
            while self._in_flight and self._in_flight[0][0].command_execution_status <= 0:
                self._in_flight.popleft()
            marker = cl.enqueue_marker(self.context.queue)
            self._in_flight.extend((marker, array) for array in arrays)

    def copy(self, source: DeviceArray, target: DeviceArray, byte_offset: int) -> None:
        if source.nbytes:
            buffers = target._allocation.buffer, source._allocation.buffer
            cl.enqueue_copy(self.context.queue, *buffers, byte_count=source.nbytes, dst_offset=byte_offset)

    def flush(self) -> None:
        api.flush(self._queue)
        self._runs_ahead += 1
        self.expects_long_wait |= self._runs_ahead > _LONG_BACKLOG

    def expect_new_sizes(self) -> None:
        self.expects_long_wait |= self._has_waited_long

    def wait(self) -> None:
        """Until the queue is empty."""
        started = time.perf_counter()
        if self._sleeps:
            marker = cl.enqueue_marker(self.context.queue)
            api.flush(self._queue)
            while marker.command_execution_status > 0:
                time.sleep(min((time.perf_counter() - started) / 16, 0.005))
        elif self.expects_long_wait:
            # Python takes no signal inside the driver. Polling would idle a core that Intel's runtime uses.
            waiter = threading.Thread(target=lambda: api.finish(self._queue), daemon=True)
            waiter.start()
            waiter.join()
        api.check(api.finish(self._queue), "running the model")
        self.expects_long_wait = time.perf_counter() - started > _LONG_WAIT
        self._has_waited_long |= self.expects_long_wait
        self._runs_ahead = 0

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

    def _pinned(self, nbytes: int) -> np.ndarray:
        with self.context.lock:
            for number, staging in enumerate(self._staging):
                if staging.nbytes >= nbytes:
                    del self._staging[number]
                    return staging
        size = 1 << (nbytes - 1).bit_length()
        try:
            buffer = cl.Buffer(self.context.cl, cl.mem_flags.ALLOC_HOST_PTR, size)
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            return cl.enqueue_map_buffer(self.context.queue, buffer, flags, 0, (size,), np.uint8)[0]
        except cl.Error:
            return np.empty(nbytes, np.uint8)

    def __del__(self) -> None:
        if any(marker.command_execution_status > 0 for marker, _ in self._in_flight):
            api.finish(self._queue)
