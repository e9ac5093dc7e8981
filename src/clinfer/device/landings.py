"""Where the host can write device memory, a run's small inputs go straight into the last run's buffers."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.transfer import Link

_LARGEST = 1 << 16  # bytes; a larger buffer goes back to the pool, which a memory limit can empty


class _Landing(NamedTuple):
    array: DeviceArray
    view: np.ndarray


class Landings:
    """For runs that are waited for. A buffer from the pool costs as much as a tiny model."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: deque[_Landing] = deque()  # in the order of the inputs

    def upload(self, array: np.ndarray, held: list[Any] | None) -> DeviceArray:
        """As a link's."""
        link = self._link
        if held is None or array.nbytes > _LARGEST:
            return link.upload(array, held)
        try:
            target, view = landing = self._idle.popleft()
        except IndexError:
            pass
        else:
            if view.shape == array.shape and view.dtype == array.dtype:
                view[...] = array
                link.bytes_to_device += view.nbytes
                held.append(landing)
                return target
            self._idle.clear()
        target = link.upload(array, held)
        if (host := target._allocation.host) is not None and host.nbytes <= _LARGEST:
            held.append(_Landing(target, np.ndarray(array.shape, array.dtype, host)))
        return target

    def take_back(self, held: list[Any]) -> None:
        """Once the run has ended."""
        self._idle = deque([item for item in held if type(item) is _Landing])
