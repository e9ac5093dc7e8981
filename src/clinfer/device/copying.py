"""Copies host memory on several cores. One core alone takes five times as long as the bus to a card."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from clinfer import host
from clinfer.device import api
from clinfer.device.compiled import compiled_library

Rows = np.ndarray | None  # the numbers (intp) of those rows that are worth copying; None for all
Copy = tuple[np.ndarray, Rows, np.ndarray]  # a plane of bytes, its rows, and the dense plane that they fill

_WORTH_SHARING = 1 << 19  # bytes; less is done before a helper wakes
_BYTES_A_HELPER = 3 << 16
_MOST_HELPERS = 11


@functools.cache
def _compiled_copy() -> Callable[..., int] | None:
    library = compiled_library(Path(__file__).with_name("copying.c"))
    if library is None:
        return None
    library.copy_planes.argtypes = (
        ctypes.c_char_p,
        ctypes.c_size_t,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_char_p,
    )
    library.copy_planes.restype = ctypes.c_size_t
    return library.copy_planes


@functools.cache
def _helpers() -> int:
    return min(host.usable_cores() * 3 // 4, _MOST_HELPERS)


def has_helpers() -> bool:
    return _helpers() > 0 and _compiled_copy() is not None


def copy_rows(copies: Sequence[Copy], *, alone: bool = False, onward: bytes | None = None) -> int:
    """`alone` spares the other cores, for a copy that nobody is waiting for. For `onward`, see below."""
    nbytes = sum([target.size for _, _, target in copies])
    compiled = _compiled_copy() if nbytes >= _WORTH_SHARING and not alone else None
    if compiled is None:
        for copy in copies:
            _copy_with_numpy(*copy)
        return 0
    fields: list[int] = []
    for plane, rows, target in copies:
        chosen = 0 if rows is None else rows.ctypes.data
        fields += plane.ctypes.data, plane.strides[0], chosen, target.ctypes.data, *target.shape[::-1]
    planes = struct.pack(f"{len(fields)}N", *fields)
    return compiled(planes, len(copies), nbytes, min(_helpers(), nbytes // _BYTES_A_HELPER), onward)


def copy_bytes(source: np.ndarray, target: np.ndarray) -> None:
    copy_rows([(source[None], None, target[None])])


def can_halve() -> bool:
    return "f16c" in host.instruction_sets() and _compiled_copy() is not None


def copy_and_send(source: np.ndarray, target: np.ndarray, queue: int, buffer: int) -> int:
    """Gives the number of bytes, from the start, whose write to the buffer has been queued too.

    A target half as long takes floats as halves. That raises OverflowError if a finite one doesn't fit.
    """
    functions = (ctypes.cast(function, ctypes.c_void_p).value for function in (api.write_buffer, api.flush))
    overflowed = ctypes.c_int()
    halving = ctypes.addressof(overflowed) if target.size < source.size else 0
    sent = copy_rows(
        [(source[None], None, target[None])], onward=struct.pack("5P", *functions, queue, buffer, halving)
    )
    if overflowed:
        raise OverflowError
    return sent


def _copy_with_numpy(plane: np.ndarray, rows: Rows, target: np.ndarray) -> None:
    if rows is None:
        target[:] = plane
    elif plane.flags.c_contiguous:
        plane.take(rows, 0, target, "clip")  # any other mode goes through a buffer
    else:
        target[:] = plane[rows]
