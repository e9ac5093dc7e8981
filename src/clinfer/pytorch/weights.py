"""Whether a module's weights are still those that were compiled in.

PyTorch counts no write through `.data`, in inference mode or through an array that shares the memory, so only
the values can tell.
"""

import ctypes
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from clinfer.errors import ClinferWarning
from clinfer.threads import Threads

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CALLS_IN_A_ROW = 5  # one slow check may be noise
_PIECE = 4 << 20
_WORTH_A_THREAD = 16 << 20

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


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
            and (not self._copies or _are_equal(weights, self._copies))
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
    return weight.shape, weight.stride(), weight.dtype, weight.device, weight.is_conj(), weight.is_neg()


def _are_equal(weights: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> bool:
    """`torch.equal` would wake all of PyTorch's threads for each weight, which a busy machine makes slow."""
    pieces = []
    for weight, copy in zip(weights, copies, strict=True):
        if _is_plain_memory(weight):
            first, second, size = weight.data_ptr(), copy.data_ptr(), copy.nbytes
            pieces += [(first + at, second + at, min(_PIECE, size - at)) for at in range(0, size, _PIECE)]
        elif not torch.equal(_bits(weight), copy):
            return False
    threads = min(torch.get_num_threads(), sum(size for _, _, size in pieces) // _WORTH_A_THREAD)
    if threads < 2:
        return not _any_differs(pieces)
    pieces.sort(key=lambda piece: piece[2])  # for even shares
    with Threads(threads, "clinfer-weights") as pool:
        return not any(pool.map(_any_differs, [pieces[share::threads] for share in range(threads)]))


def _any_differs(pieces: Sequence[tuple[int, int, int]]) -> bool:
    return any(_memcmp(*piece) for piece in pieces)


def _is_plain_memory(weight: torch.Tensor) -> bool:
    """One stretch of the host's memory, which a clone repeats byte for byte."""
    return (
        type(weight) in (torch.Tensor, torch.nn.Parameter)
        and weight.is_cpu
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        and not (weight.is_conj() or weight.is_neg())
    )


def _bits(weight: torch.Tensor) -> torch.Tensor:
    """As integers, since a NaN differs from itself and -0 equals 0."""
    values = weight.detach().resolve_conj().resolve_neg()
    if values.is_complex():
        values = torch.view_as_real(values)
    return values.view(_INTEGERS[values.itemsize])
