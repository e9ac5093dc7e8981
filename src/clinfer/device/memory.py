"""Device memory: counted, limited, and pooled where it comes and goes with each run."""

import ctypes
import functools
import threading
import weakref
from collections import deque
from typing import cast

import numpy as np
import pyopencl as cl

from clinfer.device.api import OutOfMemory
from clinfer.device.cache import MappedEntry
from clinfer.device.capabilities import Capabilities
from clinfer.device.context import Context
from clinfer.device.loading import keep_in_forks
from clinfer.errors import ClinferError
from clinfer.readable import size_text

_SMALLEST = 256
_POOL_SLACK = 16
_ROOM_TO_SPARE = 8  # times what is in use
_TEXEL_BYTES = 16


def image_over(context: Context, buffer: cl.Buffer) -> cl.Image:
    """The same memory as a read-only `image1d_buffer_t` of `uint4` texels. The caller keeps the buffer."""
    texel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
    shape = (buffer.size // _TEXEL_BYTES,)
    try:
        return cl.create_image(context.cl, cl.mem_flags.READ_ONLY, texel, shape, buffer=buffer)
    except cl.Error as error:
        raise ClinferError(
            f"{context.listing.name} refused to show {size_text(buffer.size)} of weights as an image: {error}"
        ) from error


@functools.lru_cache(256)
def _rounded(nbytes: int) -> int:
    """Up by at most an eighth, so that like sizes share a buffer."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return max(-(-nbytes // step) * step, _SMALLEST)


def _refusal(purpose: str, nbytes: int, error: cl.Error) -> OutOfMemory:
    return OutOfMemory(f"{purpose} needs {size_text(nbytes)}, and the driver refused: {error}")


class Allocation:
    """One OpenCL buffer. It stops counting against its owner when the last reference goes."""

    __slots__ = (
        "__weakref__",
        "_freed",
        "_image",
        "_whole",
        "address",
        "argument",
        "buffer",
        "handle",
        "host",
        "nbytes",
        "start",
    )

    def __init__(self, buffer: cl.Buffer, nbytes: int, freed: deque[int] | None = None) -> None:
        self.buffer, self.nbytes, self._freed = buffer, nbytes, freed
        self.handle: int = buffer.int_ptr
        self.host: memoryview | None = None  # the same memory, where the host can use it
        self.address = 0  # of the host's array that it wraps
        self.argument = ctypes.pointer(ctypes.c_void_p(self.handle))
        self._image: Allocation | None = None
        self._whole: Allocation | None = None
        self.start = 0  # in the whole
        keep_in_forks(self)

    @property
    def whole(self) -> "Allocation":
        """The buffer that this one is a part of, or else itself."""
        return self._whole or self

    def as_image(self, context: Context) -> "Allocation":
        if self._image is None:
            self._image = Allocation(cast(cl.Buffer, image_over(context, self.buffer)), self.nbytes)
        return self._image

    def __del__(self) -> None:
        if self._freed is not None:
            self._freed.append(self.nbytes)


class Memory:
    """What one model holds on a device. Finalisers only append to deques, so they need no lock."""

    def __init__(self, context: Context, capabilities: Capabilities, limit: int | None = None) -> None:
        self.context, self.capabilities = context, capabilities
        self._limit = capabilities.memory_bytes if limit is None else min(limit, capabilities.memory_bytes)
        self._limit_name = "memory_limit" if self._limit == limit else "the device's memory"
        self._allocated = 0
        self._freed: deque[int] = deque()
        self._idle: list[Allocation] = []
        self._lock = threading.RLock()
        self.returned: deque[Allocation] = deque(maxlen=_POOL_SLACK)
        self._wrapped_entries: tuple[weakref.ref[MappedEntry], ...] = ()

    @property
    def used(self) -> int:
        with self._lock:
            while self._freed:
                self._allocated -= self._freed.popleft()
            return self._allocated

    @property
    def is_plentiful(self) -> bool:
        """Whether there is room for what only makes a run faster."""
        return _ROOM_TO_SPARE * self.used <= self._limit

    def expect_arrays(self, count: int) -> None:
        """Let the pool keep enough for runs that take or give this many arrays."""
        if 2 * count + _POOL_SLACK > (self.returned.maxlen or 0):
            self.returned = deque(self.returned, maxlen=2 * count + _POOL_SLACK)

    def require(self, nbytes: int, largest: int, purpose: str) -> None:
        """Refuse in good time: some drivers grant more than there is, and fail or swap later."""
        if largest > self.capabilities.max_allocation:
            raise OutOfMemory(
                f"{purpose} needs one buffer of {size_text(largest)}, and the device allows at most "
                f"{size_text(self.capabilities.max_allocation)}. "
                "Use smaller inputs, precision='fp16' or another device."
            )
        if self.used + nbytes > self._limit:
            self._idle.clear()
            self.returned.clear()
        if self.used + nbytes > self._limit:
            raise OutOfMemory(
                f"{purpose} needs {size_text(nbytes)} beside the {size_text(self.used)} in use, "
                f"and {self._limit_name} is {size_text(self._limit)}. "
                "Use smaller inputs, precision='fp16' or another device."
            )

    def allocate(
        self, nbytes: int, purpose: str, contents: np.ndarray | None = None, *, wrap: bool = False
    ) -> Allocation:
        """With `wrap`, the buffer is `contents` itself where the device can use host memory in place."""
        nbytes = max(nbytes, _SMALLEST if contents is None else 1)
        flags: int = cl.mem_flags.READ_WRITE
        if contents is not None and contents.size:
            wraps = wrap and self._can_wrap(contents)
            flags |= cl.mem_flags.USE_HOST_PTR if wraps else cl.mem_flags.COPY_HOST_PTR
        with self._lock:
            self.require(nbytes, nbytes, purpose)
            try:
                buffer = cl.Buffer(
                    self.context.cl, flags, nbytes, contents if flags != cl.mem_flags.READ_WRITE else None
                )
            except cl.Error as error:
                raise _refusal(purpose, nbytes, error) from error
            self._allocated += nbytes
            allocation = Allocation(buffer, nbytes, self._freed)
            if contents is not None and flags & cl.mem_flags.USE_HOST_PTR:
                self._note_wrapped(contents)
                allocation.address = contents.ctypes.data
            return allocation

    def part_of(
        self, whole: Allocation, start: int, nbytes: int, contents: np.ndarray | None = None
    ) -> Allocation:
        """As a buffer of its own."""
        try:
            if contents is not None and nbytes:
                cl.enqueue_copy(self.context.queue, whole.buffer, contents, dst_offset=start)
            part = Allocation(whole.buffer.get_sub_region(start, max(nbytes, 1)), nbytes)
        except cl.Error as error:
            raise _refusal("The model", whole.nbytes, error) from error
        part._whole, part.start = whole, start
        return part

    def check_usable(self) -> None:
        """Raise in a fork, or if a cache entry that the device reads in place has been overwritten."""
        self.context.check_process()
        for reference in self._wrapped_entries:
            if (entry := reference()) is not None:
                entry.check()

    def _can_wrap(self, contents: np.ndarray) -> bool:
        return (
            self.capabilities.wraps_host_pointers
            and 8 * contents.ctypes.data % self.context.handle.mem_base_addr_align == 0  # in bits
        )

    def _note_wrapped(self, owner: object) -> None:
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, MappedEntry):
            others = (each for each in self._wrapped_entries if each() is not None and each() is not owner)
            self._wrapped_entries = (*others, weakref.ref(owner))

    def borrow(self, nbytes: int, purpose: str) -> Allocation:
        """From the pool. Append it to `returned` afterwards: the queue is in order, so at once will do."""
        with self._lock:
            if found := self._from_pool(nbytes):
                return found
            allocation = self.allocate(
                min(_rounded(nbytes), max(nbytes, self.capabilities.max_allocation)), purpose
            )
            if self.capabilities.maps_in_place:
                allocation.host = self._mapped(allocation)
            return allocation

    def _from_pool(self, nbytes: int) -> Allocation | None:
        """Apart from `borrow`, whose variables would keep alive what a full device must let go."""
        idle = self._idle
        if self.returned:
            while self.returned:
                idle.append(self.returned.popleft())
            del idle[: -(self.returned.maxlen or 0)]
            # In a fixed order, each array of a run gets the buffer it had before, which is still bound.
            idle.sort(key=id)
        best = None
        for allocation in idle:
            if nbytes <= allocation.nbytes and (best is None or allocation.nbytes < best.nbytes):
                best = allocation
                if best.nbytes <= _rounded(nbytes):  # a new one would be no smaller
                    break
        if best is not None:
            idle.remove(best)
            return best
        # Sizes are growing. What this request has outgrown would only pile up.
        if idle:
            idle.remove(max(idle, key=lambda allocation: allocation.nbytes))
        return None

    def _mapped(self, allocation: Allocation) -> memoryview | None:
        queue, nbytes = self.context.queue, allocation.nbytes
        try:
            view, _ = cl.enqueue_map_buffer(
                queue,
                allocation.buffer,
                cl.map_flags.READ,
                0,
                (nbytes,),
                np.dtype(np.uint8),
                is_blocking=False,
            )
        except cl.Error:
            return None
        address = view.ctypes.data
        view.base.release(queue)  # type: ignore[union-attr]
        return memoryview((ctypes.c_char * nbytes).from_address(address))
