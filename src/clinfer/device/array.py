"""An array in device memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from clinfer.device.context import Context
from clinfer.device.memory import Allocation, Memory
from clinfer.device.status import Outcome
from clinfer.errors import ClinferError

if TYPE_CHECKING:
    import pyopencl.array


class Home(Protocol):
    """What an array needs of the model that made it."""

    context: Context
    memory: Memory

    def download(self, arrays: "Sequence[DeviceArray]") -> list[np.ndarray]: ...

    def wait(self) -> None: ...


class DeviceArray:
    """C-contiguous, and usable with any model on its device. Made by `to_device` and `run_on_device`."""

    __slots__ = ("__weakref__", "_allocation", "_link", "_outcome", "_pooled", "dtype", "shape")

    def __init__(
        self,
        link: Home,
        allocation: Allocation,
        shape: tuple[int, ...],
        dtype: np.dtype,
        *,
        pooled: bool = True,
    ) -> None:
        self._link, self._allocation, self._pooled = link, allocation, pooled
        self._outcome: Outcome | None = None  # of the run that made it
        self.shape, self.dtype = shape, dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> np.ndarray:
        """Wait for the array and copy it to the host."""
        self._link.context.check_process()
        self._link.context.ledger.request()
        (array,) = self._link.download([self])
        if self._outcome:
            self._outcome.verify()
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A DeviceArray can't become a numpy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def to_pyopencl(self) -> "pyopencl.array.Array":
        """The same memory as a pyopencl array, on the model's queue. Waits for a run that can fail."""
        import pyopencl.array

        if (outcome := self._outcome) and (outcome.explain or outcome.error):
            outcome.wait_and_verify(self._link.wait)
        self._pooled = False  # the other array may outlive this one
        return pyopencl.array.Array(
            self._link.context.queue, self.shape, self.dtype, data=self._allocation.buffer
        )

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> Any:
        raise ClinferError("A DeviceArray can't be copied or pickled. Use its .numpy().")

    def __del__(self) -> None:
        if self._pooled:
            self._link.memory.returned.append(self._allocation)
