"""Compilers in child processes, for drivers that hold one lock while they compile."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from clinfer.device.probe.listing import Listing, read_listing
from clinfer.device.probe.vendor import (
    DriverError,
    Platform,
    Workbench,
    for_exact_architecture,
    is_ptx,
    load_platforms,
)
from clinfer.errors import ClinferError
from clinfer.host import map_large_blocks, release_free_memory

if TYPE_CHECKING:
    from clinfer.child import Child

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)


class Compilers(contextlib.AbstractContextManager["Compilers"]):
    """Starts a process whenever all are busy, and ends them all on leaving."""

    def __init__(self, library: str, listing: Listing, niceness: int = 0, idle: Sequence[Child] = ()) -> None:
        self._niceness = niceness
        self._place = (library, listing.platform_index, listing.device_index)
        self._children, self._idle = [*map(self._lowered, idle)], list(idle)
        self._lock = threading.Lock()
        self._closed = False

    def compile(self, text: str, options: str, exact_architecture: bool) -> bytes | None:
        """The binary, or None if the caller should build the source itself, to see the log or for want of
        a process. Raises DriverError where that would crash the caller, or is no longer wanted.
        """
        binary = None
        if child := self._take_child():
            with contextlib.suppress(ClinferError):
                binary = child.call(_build, self._place, text, options, exact_architecture)
            if child.status is None:
                self._idle.append(child)
            elif -child.status in _CRASHES:
                raise DriverError(f"its compiler crashed ({signal.strsignal(-child.status)})")
            elif child.status >= 0:  # it could not start; as the last resort, it stops others trying
                self._idle.insert(0, child)
        if self._closed:
            raise DriverError("the build was abandoned")
        return binary or None

    def start_one(self, options: str) -> None:
        with contextlib.suppress(DriverError):
            self.compile("__kernel void nothing() {}", options, False)

    def give_up_idle(self) -> list[Child]:
        with self._lock:
            idle, self._idle = self._idle, []
            self._children = [child for child in self._children if child not in idle]
        return idle

    def _lowered(self, child: Child) -> Child:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + self._niceness)
        return child

    def _take_child(self) -> Child | None:
        from clinfer.child import Child  # a warm start needs no process

        with self._lock, contextlib.suppress(ClinferError, OSError):
            if self._closed:
                return None
            if self._idle:
                return self._idle.pop()
            self._children.append(child := Child(quiet=True))
            return self._lowered(child)
        return None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for child in self._children:
            child.kill()
        for child in self._children:
            child.close()


@functools.cache
def _workbench(library: str, platform_index: int, device_index: int) -> Workbench:
    platform = Platform(load_platforms(library)[platform_index])
    device = platform.devices()[device_index]
    if read_listing(platform, device, platform_index, device_index).kind == "cpu":
        map_large_blocks()
    return Workbench(platform, device)


def _build(place: tuple[str, int, int], text: str, options: str, exact_architecture: bool) -> bytes:
    bench = _workbench(*place)
    bench.options = options
    binary = bench.binary_of(text)
    if exact_architecture:
        binary = for_exact_architecture(binary)
    if is_ptx(binary):  # the driver assembles it on loading, and keeps the result for the parent to find
        bench.release(bench.from_binary(binary))
    release_free_memory()
    return binary
