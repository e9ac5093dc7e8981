"""Compilers in child processes, for drivers that hold one lock while they compile."""

import contextlib
import os
import signal
import subprocess
import threading
from typing import IO

from clinfer.device.probe.listing import Listing
from clinfer.device.probe.process import start_python
from clinfer.device.probe.vendor import DriverError, Platform, Workbench, load_platforms

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)


class Compilers(contextlib.AbstractContextManager["Compilers"]):
    """Gives each thread that asks a process of its own, and ends them all on leaving."""

    def __init__(self, library: str, listing: Listing) -> None:
        self._arguments = (library, listing.platform_index, listing.device_index)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def compile(self, text: str) -> bytes | None:
        """The binary, or None if the caller should build the source itself, to see the log or for want of
        a process. Raises DriverError where that would crash the caller, or is no longer wanted.
        """
        binary = None
        with contextlib.suppress(OSError, ValueError):
            process = self._own_process()
            assert process.stdin and process.stdout
            _send(process.stdin, text.encode())
            binary = _receive(process.stdout)
            if binary is None and -process.wait() in _CRASHES:
                raise DriverError(f"its compiler crashed ({signal.strsignal(-process.returncode)})")
        if self._closed:
            raise DriverError("the build was abandoned")
        return binary or None

    def _own_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise ValueError
            thread = threading.get_ident()
            if thread not in self._processes:
                self._processes[thread] = start_python(
                    f"{__name__}:serve", self._arguments, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
            return self._processes[thread]

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            with contextlib.suppress(OSError), process:  # closes its pipes and reaps it
                pass


def serve(library: str, platform_index: str, device_index: str) -> None:
    """The child: answers each source with its binary, which is empty if the build failed."""
    with os.fdopen(os.dup(1), "wb") as answers, os.fdopen(0, "rb") as sources:
        os.dup2(2, 1)  # drivers print to standard output
        platform = Platform(load_platforms(library)[int(platform_index)])
        bench = Workbench(platform, platform.devices()[int(device_index)])
        while (source := _receive(sources)) is not None:
            try:
                _send(answers, bench.binary_of(source.decode()))
            except DriverError:
                _send(answers, b"")


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "little") + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes | None:
    header = stream.read(8)
    size = int.from_bytes(header, "little")
    message = stream.read(size)
    return message if len(header) == 8 and len(message) == size else None
