"""Keeps long work off the event loop, which must stay free for health checks and other clients."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from http import HTTPStatus
from typing import Any, TypeVar

from clinfer.errors import import_extra
from clinfer.host import usable_cores
from clinfer.serving.refusal import Refusal

T = TypeVar("T")

# Less than these takes the loop a few milliseconds at most, and is not worth handing over.
LONG_TO_CONVERT = 64 << 10  # bytes
LONG_TO_COPY = 4 << 20
_MOST_PROCESSES = 4
_IDLE_SECONDS = 60


async def in_process(needed: bool, function: Callable[..., T], *arguments: Any) -> T:
    """For work on each value of a tensor, during which a thread would hold the GIL."""
    if not needed:
        return function(*arguments)
    # Unlike Python's own, this pool outlives a crash and doesn't run the user's main module again.
    # A `Child` would need a queue and a time to live around it, which this has.
    pool = import_extra("loky", "serve").get_reusable_executor(
        min(usable_cores(), _MOST_PROCESSES),
        timeout=_IDLE_SECONDS,
        initializer=_live_with,
        initargs=(os.getpid(),),
    )
    try:
        return await asyncio.wrap_future(pool.submit(function, *arguments))
    except BrokenExecutor:
        message = "The process that converts large bodies crashed. Try again, or use binary tensors."
        raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message) from None


async def in_thread(needed: bool, function: Callable[..., T], *arguments: Any) -> T:
    """For work on whole buffers."""
    return await asyncio.to_thread(function, *arguments) if needed else function(*arguments)


def _live_with(server: int) -> None:
    """Ctrl-C and service managers signal every process, and the drain still needs these."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_after, args=(server,), daemon=True).start()


def _exit_after(server: int) -> None:
    """A server that is killed can't shut its pool down."""
    while os.getppid() == server:
        time.sleep(1)
    os._exit(0)
