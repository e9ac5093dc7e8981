"""Large copies to and from a discrete GPU: through pinned memory, on several cores, and beside its work."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyopencl as cl

from clinfer import host
from clinfer.device import api
from clinfer.device.copying import Leg, Route, copy_bytes, has_helpers
from clinfer.device.memory import Allocation, Memory
from clinfer.threads import Threads

SMALLEST, LARGEST = 1 << 16, 1 << 28  # bytes; the driver stages smaller copies as quickly itself
_CHUNK = 1 << 21  # one is copied on the host while another travels
_MOST_THREADS = 4  # that copy whole chunks, where the compiled copy has no helpers


@dataclass(eq=False)
class Pinned:
    bytes: np.ndarray
    landing: Allocation | None = None  # no queued kernel reads it, so a copy to it need not wait for any


@functools.cache
def _threads() -> Threads:
    return Threads(min(host.usable_cores(), _MOST_THREADS), "clinfer-copy")


def _in_chunks(nbytes: int, copy: Callable[[slice], None]) -> None:
    chunks = [slice(start, min(start + _CHUNK, nbytes)) for start in range(0, nbytes, _CHUNK)]
    list(_threads().map(copy, chunks) if len(chunks) > 1 else map(copy, chunks))


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


class Staging:
    """Pinned memory goes back to `idle` once the queue has finished with it."""

    def __init__(self, memory: Memory) -> None:
        self.idle: deque[Pinned] = deque(maxlen=8)
        self._memory, self._context = memory, memory.context

    @functools.cached_property
    def side_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context.cl, self._context.handle)

    def take(self, nbytes: int) -> Pinned:
        for _ in range(len(self.idle)):
            try:
                pinned = self.idle.popleft()
            except IndexError:  # another thread took the last
                break
            if nbytes <= pinned.bytes.nbytes:
                return pinned
            self.idle.append(pinned)
        return Pinned(self.pin(1 << (nbytes - 1).bit_length()))

    def pin(self, nbytes: int) -> np.ndarray:
        try:
            buffer = cl.Buffer(self._context.cl, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            flags, byte = cast("cl.map_flags", cl.map_flags.READ | cl.map_flags.WRITE), np.dtype(np.uint8)
            return cl.enqueue_map_buffer(self.side_queue, buffer, flags, 0, (nbytes,), byte)[0]
        except cl.Error:
            return np.empty(nbytes, np.uint8)

    def send(self, source: np.ndarray, pinned: Pinned, nbytes: int, target: Allocation, queue: int) -> None:
        """In half as many bytes as they have, floats go as halves."""
        flat, start = _bytes_of(source), pinned.bytes.ctypes.data

        def copy(chunk: slice) -> None:
            pinned.bytes[chunk] = flat[chunk]
            first, length = chunk.start, chunk.stop - chunk.start
            status = api.write_buffer(queue, target.handle, 0, first, length, start + first, 0, None, None)
            api.check(status or api.flush(queue), "copying an input")

        if has_helpers() or nbytes < flat.size:
            Route(pinned.bytes[:nbytes], [Leg(queue, target.handle)], as_halves=nbytes < flat.size).send(flat)
        else:
            _in_chunks(flat.size, copy)

    def overlaps(self, nbytes: int) -> bool:
        """Whether a copy is worth a wait of its own: it is long, and another run is under way."""
        return nbytes > _CHUNK and self._context.ledger.latest() is not None

    def send_beside(self, source: np.ndarray, pinned: Pinned, nbytes: int) -> Allocation:
        """Copy on a second queue, while the device may be computing another thread's run."""
        if pinned.landing is None or pinned.landing.nbytes < nbytes:
            pinned.landing = None
            pinned.landing = self._memory.allocate(nbytes, "An input")
        queue = self.side_queue.int_ptr
        try:
            self.send(source, pinned, nbytes, pinned.landing, queue)
        finally:
            api.check(api.finish(queue), "copying an input")
        return pinned.landing

    def receive(self, pinned: Pinned, result: np.ndarray) -> None:
        flat = _bytes_of(result)
        if has_helpers():
            copy_bytes(pinned.bytes[: flat.size], flat)
        else:
            _in_chunks(flat.size, lambda chunk: np.copyto(flat[chunk], pinned.bytes[chunk]))
