"""Work that the programs on one machine must not all do at once."""

import contextlib
import time
from collections.abc import Callable, Iterator

from clinfer.device import cache

_POLL_S = 0.1


@contextlib.contextmanager
def turn(name: str, seconds: float, keeps_waiting: Callable[[], bool]) -> Iterator[bool]:
    """False if no lock was to be had in that time."""
    from filelock import FileLock, Timeout

    lock, deadline = FileLock(cache.cache_dir() / f"{name}.lock"), time.monotonic() + seconds
    with contextlib.suppress(OSError):
        cache.cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        while not lock.is_locked and time.monotonic() < deadline and keeps_waiting():
            with contextlib.suppress(Timeout):
                lock.acquire(_POLL_S, _POLL_S)
    try:
        yield lock.is_locked
    finally:
        lock.release()
