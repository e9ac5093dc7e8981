"""Whether a module's weights are still those that were compiled in.

PyTorch counts no write through `.data`, in inference mode or through an array that shares the memory, so only
the values can tell.
"""

import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from clinfer.errors import ClinferWarning

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CALLS_IN_A_ROW = 5  # one slow check may be noise


class Snapshot:
    """Holds a copy of each weight, on that weight's device. Of frozen ones it keeps only PyTorch's count."""

    def __init__(self, weights: Sequence[torch.Tensor], *, is_frozen: bool) -> None:
        self._originals = [*map(weakref.ref, weights)]
        self._stamp = _count if is_frozen else _layout
        self._stamps = [*map(self._stamp, weights)]
        self._copies = [] if is_frozen else [_bits(weight).clone() for weight in weights]

    @property
    def is_alive(self) -> bool:
        """An id can come back once its tensor is gone."""
        return all(original() is not None for original in self._originals)

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            self.is_alive
            and self._stamps == [*map(self._stamp, weights)]
            and all(map(torch.equal, self._copies, map(_bits, weights)))
        )


class CheckCost:
    """Names `frozen_weights`, once in a process, if comparing the weights takes longer than running."""

    _unsaid = threading.Semaphore()

    def __init__(self) -> None:
        self._streak = 0

    def note(self, check_seconds: float, run_seconds: float) -> None:
        self._streak = self._streak + 1 if check_seconds > run_seconds else 0
        if self._streak >= _CALLS_IN_A_ROW and self._unsaid.acquire(blocking=False):
            warnings.warn(
                f"Checking that the weights haven't changed takes {check_seconds * 1e3:.3g} ms of each call, "
                f"and the model {run_seconds * 1e3:.3g} ms. If they never change, give torch.compile "
                "options={'frozen_weights': True}.",
                ClinferWarning,
                stacklevel=3,
            )


def _count(weight: torch.Tensor) -> tuple[Any, ...]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _layout(weight: torch.Tensor) -> tuple[Any, ...]:
    return weight.shape, weight.stride(), weight.dtype, weight.device


def _bits(weight: torch.Tensor) -> torch.Tensor:
    """As integers, since a NaN differs from itself and -0 equals 0. Wide ones are compared faster."""
    values = weight.detach().resolve_conj().resolve_neg()
    if values.is_complex():
        values = torch.view_as_real(values)
    is_dense = values.is_contiguous() or values.is_contiguous(memory_format=torch.channels_last)
    if is_dense and values.nbytes % 8 == 0 == values.storage_offset() * values.itemsize % 8:
        return values.as_strided((values.numel(),), (1,)).view(torch.int64)
    return values.view(_INTEGERS[values.itemsize])
