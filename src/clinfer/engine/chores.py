"""Work that a first result shouldn't wait for. It is done a moment later, or on warming up, or at exit."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable

LARGE = 16 << 20  # bytes of weights; with fewer there is nothing to gain
_HEAD_START = 1.0  # seconds

_due: deque[Callable[[], object]] = deque()
_working = threading.RLock()


def later(chore: Callable[[], object]) -> None:
    _due.append(chore)
    timer = threading.Timer(_HEAD_START, finish)
    timer.name, timer.daemon = "clinfer-chores", True
    timer.start()


@atexit.register
def finish() -> None:
    with _working:
        while _due:
            _due.popleft()()


def _after_fork() -> None:
    global _working
    _working = threading.RLock()
    _due.clear()


os.register_at_fork(after_in_child=_after_fork)
