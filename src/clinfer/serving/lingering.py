"""Stays awake for a moment after each message, since another is likely to follow.

Waking an idle core can take longer than a card takes to run a model, and a request wakes three.
"""

import asyncio
import os
import select
import time

from clinfer.device import host
from clinfer.device.capabilities import Capabilities

_SECONDS = 0.002
_FEWEST_CORES = 8


def can_linger(capabilities: Capabilities) -> bool:
    """Only beside a card, with cores to spare: a CPU needs its own, and a board its power."""
    is_card = capabilities.family == "gpu" and not capabilities.shares_host_memory
    return is_card and host.usable_cores() >= _FEWEST_CORES


def linger_on(descriptor: int) -> None:
    """Until it can be read, or the moment has passed."""
    watch, deadline = select.poll(), time.perf_counter() + _SECONDS
    watch.register(descriptor, select.POLLIN)
    while not watch.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()


class LoopLingerer:
    """An event loop with a callback ready looks at its sockets without sleeping."""

    def __init__(self) -> None:
        self._deadline: float | None = None

    def extend(self) -> None:
        if self._deadline is None:
            asyncio.get_running_loop().call_soon(self._turn)
        self._deadline = time.perf_counter() + _SECONDS

    def _turn(self) -> None:
        if time.perf_counter() < (self._deadline or 0):
            os.sched_yield()
            asyncio.get_running_loop().call_soon(self._turn)
        else:
            self._deadline = None
