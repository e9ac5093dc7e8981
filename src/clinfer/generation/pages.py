"""The pools that hold every chat's keys and values, a page of positions at a time."""

import heapq
import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.transfer import Link
from clinfer.runtime.decoding import PAGE

_FEWEST_NEW = 8  # pages


class Page:
    """It is free again once no cache refers to it."""

    __slots__ = ("_returned", "filled", "number")

    def __init__(self, number: int, returned: deque[int]) -> None:
        self.number, self.filled, self._returned = number, 0, returned

    def __del__(self) -> None:
        self._returned.append(self.number)


class Pools:
    def __init__(self, link: Link, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[np.dtype]) -> None:
        """`shapes` are those of a page."""
        self._link, self._returned = link, deque[int]()
        self.arrays = [self._empty((1, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        self._capacity, self._free = 1, [0]

    @property
    def page_bytes(self) -> list[int]:
        return [array.nbytes // array.shape[0] for array in self.arrays]

    @property
    def most_pages(self) -> int:
        return self._link.memory.capabilities.max_allocation // max(self.page_bytes)

    def extended(self, pages: tuple[Page, ...], length: int, added: int) -> tuple[Page, ...]:
        """A cache's pages, with room for more. Its last is copied if another cache has gone on in it."""
        is_taken = bool(length % PAGE) and pages[-1].filled != length % PAGE
        new = self._take(-(-(length + added) // PAGE) - len(pages) + is_taken)
        if is_taken:
            for array, nbytes in zip(self.arrays, self.page_bytes, strict=True):
                self._link.copy(array, array, new[0].number * nbytes, pages[-1].number * nbytes, nbytes)
        elif length % PAGE:
            pages[-1].filled = PAGE
        pages = (*pages[: len(pages) - is_taken], *new)
        pages[-1].filled = (length + added) % PAGE
        return pages

    def widen(self, dtypes: Sequence[np.dtype]) -> None:
        """For a plan that has given up halves."""
        for number, (array, dtype) in enumerate(zip(self.arrays, dtypes, strict=True)):
            if array.dtype != dtype:
                with np.errstate(all="ignore"):
                    self.arrays[number] = self._link.upload(array.numpy().astype(dtype))

    def _take(self, count: int) -> list[Page]:
        while self._returned:
            heapq.heappush(self._free, self._returned.popleft())
        if (lacking := count - len(self._free)) > 0:
            spare = min(max(self._capacity // 4, _FEWEST_NEW), self.most_pages - self._capacity)
            self._grow(self._capacity + max(lacking, spare))
        return [Page(heapq.heappop(self._free), self._returned) for _ in range(count)]

    def _grow(self, capacity: int) -> None:
        """One pool at a time, so that little is held twice."""
        capacity = max(capacity, *(array.shape[0] for array in self.arrays))
        self._link.memory.require((capacity - self._capacity) * sum(self.page_bytes), 0, "The chats' cache")
        for number, array in enumerate(self.arrays):
            larger = self._empty((capacity, *array.shape[1:]), array.dtype)
            self._link.copy(array, larger, 0)
            self.arrays[number] = larger
        self._free += range(self._capacity, capacity)
        self._capacity = capacity

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        allocation = self._link.memory.allocate(math.prod(shape) * dtype.itemsize, "The chats' cache")
        return DeviceArray(self._link, allocation, shape, dtype, pooled=False)
