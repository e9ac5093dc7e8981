"""Copies host memory on several cores. One core alone takes five times as long as the bus to a card."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clinfer import host
from clinfer.device import api
from clinfer.device.compiled import compiled_library
from clinfer.device.launch import REPLAY

Rows = np.ndarray | None  # the numbers (intp) of those rows that are worth copying; None for all
Copy = tuple[np.ndarray, Rows, np.ndarray]  # a plane of bytes, its rows, and the dense plane that they fill

_WORTH_SHARING = 1 << 19  # bytes; less is done before a helper wakes
_BYTES_A_HELPER = 3 << 16
_MOST_HELPERS = 11


class Leg(NamedTuple):
    """Where one of a copy's equal parts goes, and the rows of a `LaunchTable` that follow it there."""

    queue: int
    buffer: int
    launches: int = 0
    launch_count: int = 0


@functools.cache
def _library() -> ctypes.CDLL | None:
    if library := compiled_library(Path(__file__).with_name("copying.c")):
        library.copy_planes.argtypes = c_char_p, c_size_t, c_size_t, c_int
        library.copy_and_send.argtypes = c_void_p, c_char_p, c_size_t
    return library


@functools.cache
def _functions(launches: bool) -> bytes:
    library = compiled_library(REPLAY) if launches else None
    functions = api.write_buffer, api.flush, api.finish, api.enqueue_kernel, library.replay if library else 0
    return struct.pack("5P", *(ctypes.cast(function, c_void_p).value or 0 for function in functions))


@functools.cache
def _helpers() -> int:
    return min(host.usable_cores() * 3 // 4, _MOST_HELPERS)


def _helpers_for(nbytes: int) -> int:
    return min(_helpers(), nbytes // _BYTES_A_HELPER) if nbytes >= _WORTH_SHARING else 0


def has_helpers() -> bool:
    return _helpers() > 0 and _library() is not None


def copy_rows(copies: Sequence[Copy], *, alone: bool = False) -> None:
    """`alone` spares the other cores, for a copy that nobody is waiting for."""
    nbytes = sum([target.size for _, _, target in copies])
    compiled = _library() if nbytes >= _WORTH_SHARING and not alone else None
    if compiled is None:
        for copy in copies:
            _copy_with_numpy(*copy)
        return
    fields: list[int] = []
    for plane, rows, target in copies:
        chosen = 0 if rows is None else rows.ctypes.data
        fields += plane.ctypes.data, plane.strides[0], chosen, target.ctypes.data, *target.shape[::-1]
    planes = struct.pack(f"{len(fields)}N", *fields)
    compiled.copy_planes(planes, len(copies), nbytes, _helpers_for(nbytes))


def copy_bytes(source: np.ndarray, target: np.ndarray) -> None:
    copy_rows([(source[None], None, target[None])])


def can_launch() -> bool:
    """Whether a leg may have launches."""
    return _library() is not None and compiled_library(REPLAY) is not None


def can_halve() -> bool:
    return "f16c" in host.instruction_sets() and _library() is not None


class Route:
    """The way of an array through pinned bytes to a device. It needs C."""

    def __init__(self, pinned: np.ndarray, legs: Sequence[Leg], *, as_halves: bool) -> None:
        library = _library()
        assert library is not None
        self.pinned, self.legs, self._send = pinned, legs, library.copy_and_send
        words = pinned.ctypes.data, pinned.size, as_halves, _helpers_for(pinned.size), len(legs)
        packed = struct.pack(f"{5 + 4 * len(legs)}N", *words, *itertools.chain(*legs))
        self._words = _functions(legs[0].launch_count > 0) + packed

    def send(self, source: np.ndarray, slot: int = 0) -> None:
        """Queues the writes as the copy proceeds, and waits for each queue but the last leg's.

        It raises OverflowError, and sends no more, if a finite float doesn't fit a half. `slot` is that of
        the run whose launches follow.
        """
        if (status := self._send(source.ctypes.data, self._words, slot)) > 0:
            raise OverflowError
        api.check(status, "copying an input")


def _copy_with_numpy(plane: np.ndarray, rows: Rows, target: np.ndarray) -> None:
    if rows is None:
        target[:] = plane
    elif plane.flags.c_contiguous:
        plane.take(rows, 0, target, "clip")  # any other mode goes through a buffer
    else:
        target[:] = plane[rows]
