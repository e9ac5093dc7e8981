"""Copies a frame's rows on several cores. One core alone takes five times as long as the bus to a card."""

import functools
import threading
from collections.abc import Sequence
from queue import SimpleQueue

import numpy as np

from clinfer.device import host

Rows = np.ndarray | None  # those of a plane that are worth copying; None for all
Copy = tuple[np.ndarray, Rows, np.ndarray]  # a plane, its rows, and where they go

_PIECE = 1 << 20  # bytes; much less is not worth waking a thread for
_MOST_HELPERS = 3

# An executor's futures would cost as much as the copy.
_waiting: SimpleQueue[tuple[Copy, SimpleQueue[BaseException | None]]] = SimpleQueue()


def copy_rows(plane: np.ndarray, rows: Rows, target: np.ndarray) -> None:
    if rows is None:
        target[:] = plane
    elif plane.flags.c_contiguous:
        plane.take(rows, 0, target, "clip")  # any other mode goes through a buffer
    else:
        target[:] = plane[rows]


def copy_together(copies: Sequence[Copy]) -> None:
    if sum(target.size for _, _, target in copies) < _PIECE or not _helpers():
        for copy in copies:
            copy_rows(*copy)
        return
    first, *rest = [piece for copy in copies for piece in _pieces(*copy)]
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    for piece in rest:
        _waiting.put((piece, outcomes))
    copy_rows(*first)
    for failure in filter(None, [outcomes.get() for _ in rest]):
        raise failure


def _pieces(plane: np.ndarray, rows: Rows, target: np.ndarray) -> list[Copy]:
    step = -(-len(target) // -(-target.size // _PIECE))
    parts = [slice(start, start + step) for start in range(0, len(target), step)]
    return [
        (plane[part], None, target[part]) if rows is None else (plane, rows[part], target[part])
        for part in parts
    ]


@functools.cache
def _helpers() -> int:
    count = min(host.usable_cores() - 1, _MOST_HELPERS)
    for _ in range(count):
        threading.Thread(target=_help, name="clinfer-copy", daemon=True).start()
    return count


def _help() -> None:
    while True:
        _finish(*_waiting.get())


def _finish(piece: Copy, outcomes: SimpleQueue[BaseException | None]) -> None:
    try:
        copy_rows(*piece)
    except BaseException as error:  # raised again on the caller's thread
        outcomes.put(error)
    else:
        outcomes.put(None)
