"""A frame's way to the device, with as few copies as the device allows.

Where the device can read host memory in place there is none. Where memory is shared but the driver must own
it, the frame is copied into a mapped buffer. A card's frame goes through pinned memory, on a queue of its own
so that it travels while the last frame computes.
"""

import ctypes
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from clinfer.device import api
from clinfer.device.copying import Rows, copy_rows
from clinfer.device.loading import keep_in_forks
from clinfer.device.memory import Allocation
from clinfer.device.transfer import Link

_IDLE_SLOTS = 32
_QUEUED_SLOTS = 4  # a caller this far ahead of the device is made to wait
_CACHE_LINE = 64


@dataclass(eq=False)
class _Slot:
    allocation: Allocation
    pinned: np.ndarray | None
    last_read: cl.Event | None = None

    def __post_init__(self) -> None:
        self.address = 0 if self.pinned is None else self.pinned.ctypes.data
        keep_in_forks(self)

    def __del__(self) -> None:
        # A queued copy knows the pinned memory only by its address.
        if self.pinned is not None and self.last_read is not None and not _is_free(self):
            self.last_read.wait()


@dataclass(frozen=True)
class Uploaded:
    """For each plane: its buffer, where it starts there, and the bytes from row to row."""

    buffers: Sequence[Allocation]
    offsets: Sequence[int]
    strides: Sequence[int]
    slot: _Slot | None = None
    borrowed: Sequence[np.ndarray] = ()  # host memory that the device reads until its work is done
    is_thinned: bool = False  # only the rows that were asked for are there


class Uploader:
    def __init__(self, link: Link) -> None:
        self._link, self._context = link, link.context
        capabilities = link.memory.capabilities
        self._shares = capabilities.shares_host_memory
        self.reads_in_place = self._shares and capabilities.wraps_host_pointers
        self._side_queue, self._pin = link._staging.side_queue, link._staging.pin
        self._idle: deque[_Slot] = deque(maxlen=_IDLE_SLOTS)
        self._lock = threading.Lock()
        self._mapped: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        keep_in_forks(self)

    def __del__(self) -> None:
        self._link.drain()  # Intel's runtime crashes if a buffer in use outlives the queue that mapped it

    def mapped(self, nbytes: int) -> np.ndarray:
        """Host memory from which a frame needs no staging."""
        if self._shares:
            return np.empty(nbytes, np.uint8)
        memory = self._pin(nbytes)
        with self._lock:
            self._mapped[memory.ctypes.data] = memory
        return memory

    def upload(self, planes: Sequence[np.ndarray], rows: Sequence[Rows], *, ahead: bool) -> Uploaded:
        """With `ahead` the frame has arrived on return; otherwise it is only queued, before its kernel."""
        self._context.check_process()
        if self.reads_in_place:
            return self._wrap(planes)
        if self._mapped and (direct := self._from_mapped(planes, ahead)):
            return direct
        shapes = [
            (len(plane if chosen is None else chosen), plane.shape[1])
            for plane, chosen in zip(planes, rows, strict=True)
        ]
        offsets = [0]
        for count, row_bytes in shapes:
            offsets.append(offsets[-1] + count * row_bytes)
        nbytes = offsets.pop()
        slot = self._take_slot(nbytes)
        host = self._map(slot.allocation.buffer, nbytes) if slot.pinned is None else slot.pinned
        copies = [
            (plane, chosen, np.ndarray(shape, np.uint8, host, offset))
            for plane, chosen, offset, shape in zip(planes, rows, offsets, shapes, strict=True)
        ]
        copy_rows(copies, alone=ahead)
        if slot.pinned is None:
            host.base.release(self._side_queue).wait()  # type: ignore[union-attr]
            self._count(nbytes)
        else:
            self._send(slot, slot.address, nbytes, ahead)
        strides = [row_bytes for _, row_bytes in shapes]
        return Uploaded([slot.allocation] * len(planes), offsets, strides, slot, is_thinned=True)

    def release(self, uploaded: Uploaded) -> None:
        """Its memory may be used again once the commands queued so far are done."""
        if uploaded.slot is not None:
            uploaded.slot.last_read = cl.enqueue_marker(self._context.queue)
            with self._lock:
                self._idle.append(uploaded.slot)
        self._link.flush()

    def _wrap(self, planes: Sequence[np.ndarray]) -> Uploaded:
        # Drivers copy in secret unless the memory starts on a page, so whole pages are wrapped.
        spans = [_span(plane) for plane in planes]
        regions: list[list[int]] = []
        for start, end in sorted(spans):
            if regions and start - start % mmap.PAGESIZE <= regions[-1][1]:
                regions[-1][1] = max(regions[-1][1], end + -end % _CACHE_LINE)
            else:
                regions.append([start - start % mmap.PAGESIZE, end + -end % _CACHE_LINE])
        buffers, offsets = [], []
        wrapped = {start: self._wrap_region(start, end - start) for start, end in regions}
        for start, _ in spans:
            region = max(first for first in wrapped if first <= start)
            buffers.append(wrapped[region])
            offsets.append(start - region)
        self._count(sum(plane.size for plane in planes))
        return Uploaded(buffers, offsets, [plane.strides[0] for plane in planes], borrowed=planes)

    def _wrap_region(self, address: int, nbytes: int) -> Allocation:
        memory = (ctypes.c_uint8 * nbytes).from_address(address)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        self._link.memory.require(0, nbytes, "A frame")
        return Allocation(cl.Buffer(self._context.cl, flags, hostbuf=memory), nbytes)

    def _from_mapped(self, planes: Sequence[np.ndarray], ahead: bool) -> Uploaded | None:
        spans = [_span(plane) for plane in planes]
        start, end = min(spans)[0], max(spans)[1]
        with self._lock:
            if not any(base <= start and end <= base + memory.size for base, memory in self._mapped.items()):
                return None
        slot = self._take_slot(end - start)
        self._send(slot, start, end - start, ahead)
        offsets, strides = [first - start for first, _ in spans], [plane.strides[0] for plane in planes]
        return Uploaded([slot.allocation] * len(planes), offsets, strides, slot, () if ahead else planes)

    def _send(self, slot: _Slot, address: int, nbytes: int, ahead: bool) -> None:
        queue = (self._side_queue if ahead else self._context.queue).int_ptr
        status = api.write_buffer(queue, slot.allocation.handle, 0, 0, nbytes, address, 0, None, None)
        api.check(status or (api.finish if ahead else api.flush)(queue), "copying a frame")
        self._count(nbytes)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self._link.bytes_to_device += nbytes

    def _take_slot(self, nbytes: int) -> _Slot:
        with self._lock:
            fitting = [slot for slot in self._idle if slot.allocation.nbytes >= nbytes]
            found = next((slot for slot in reversed(fitting) if _is_free(slot)), None)
            if found is None and len(fitting) >= _QUEUED_SLOTS:
                found = fitting[0]
            if found is not None:
                self._idle.remove(found)
            elif not fitting and self._idle and _is_free(self._idle[0]):
                self._idle.popleft()  # outgrown
        if found is not None:
            if not _is_free(found):
                found.last_read.wait()  # type: ignore[union-attr]
            return found
        if not self._shares:
            return _Slot(self._link.memory.allocate(nbytes, "A frame"), self._pin(nbytes))
        self._link.memory.require(nbytes, nbytes, "A frame")
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.ALLOC_HOST_PTR
        return _Slot(Allocation(cl.Buffer(self._context.cl, flags, nbytes), nbytes), None)

    def _map(self, buffer: cl.Buffer, nbytes: int) -> np.ndarray:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION
        return cl.enqueue_map_buffer(self._side_queue, buffer, flags, 0, (nbytes,), np.dtype(np.uint8))[0]


def _is_free(slot: _Slot) -> bool:
    return slot.last_read is None or slot.last_read.command_execution_status <= 0


def _span(plane: np.ndarray) -> tuple[int, int]:
    start = plane.ctypes.data
    return start, start + (plane.shape[0] - 1) * plane.strides[0] + plane.shape[1]
