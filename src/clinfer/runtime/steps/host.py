"""What a step may ask of the run that it is part of."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from clinfer.device.array import DeviceArray


class Host(Protocol):
    def upload(self, array: np.ndarray, /) -> DeviceArray: ...

    def download(self, array: DeviceArray, /) -> np.ndarray: ...

    def empty(self, shape: Sequence[int], dtype: np.dtype, /) -> DeviceArray: ...

    def copy(
        self, source: DeviceArray, target: DeviceArray, to: int, start: int = 0, nbytes: int | None = None, /
    ) -> None: ...


# Inputs and results are device arrays, or values that stay on the host.
Step = Callable[[list[Any], Host], list[Any]]


def on_host(value: Any, host: Host) -> Any:
    return host.download(value) if isinstance(value, DeviceArray) else value
