"""Compilers in child processes, for drivers that hold one lock while they compile."""

import contextlib
import os
import select
import signal
import subprocess
import threading
from typing import IO

from clinfer.device.probe.listing import Listing
from clinfer.device.probe.process import start_python
from clinfer.device.probe.vendor import (
    DriverError,
    Platform,
    Workbench,
    for_exact_architecture,
    is_ptx,
    load_platforms,
)

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)


class Compilers(contextlib.AbstractContextManager["Compilers"]):
    """Starts a process whenever all are busy, and ends them all on leaving."""

    def __init__(self, library: str, listing: Listing) -> None:
        self._arguments = (library, listing.platform_index, listing.device_index)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._closed = False

    def compile(self, text: str, exact_architecture: bool) -> bytes | None:
        """The binary, or None if the caller should build the source itself, to see the log or for want of
        a process. Raises DriverError where that would crash the caller, or is no longer wanted.
        """
        binary = None
        with contextlib.suppress(OSError, ValueError):
            process = self._take_process()
            assert process.stdin and process.stdout
            with contextlib.suppress(OSError):
                _send(process.stdin, bytes([exact_architecture]) + text.encode())
                binary = _receive(process.stdout)
            if binary is not None:
                self._idle.append(process)
            elif -process.wait() in _CRASHES:
                raise DriverError(f"its compiler crashed ({signal.strsignal(-process.returncode)})")
            elif process.returncode >= 0:  # it could not start; as the last resort, it stops others trying
                self._idle.insert(0, process)
        if self._closed:
            raise DriverError("the build was abandoned")
        return binary or None

    def _take_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise ValueError
            if self._idle:
                return self._idle.pop()
            self._processes.append(
                start_python(
                    f"{__name__}:serve", self._arguments, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
            )
            return self._processes[-1]

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with contextlib.suppress(OSError), process:  # closes its pipes and reaps it
                pass


def serve(library: str, platform_index: str, device_index: str) -> None:
    """The child: answers each source with its binary, which is empty if the build failed."""
    with os.fdopen(os.dup(1), "wb") as answers, os.fdopen(0, "rb") as sources:
        os.dup2(2, 1)  # drivers print to standard output
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        platform = Platform(load_platforms(library)[int(platform_index)])
        bench = Workbench(platform, platform.devices()[int(device_index)])
        while (source := _receive(sources)) is not None:
            try:
                _send(answers, _build(bench, source[1:].decode(), exact_architecture=bool(source[0])))
            except DriverError:
                _send(answers, b"")


def _exit_with_parent() -> None:
    """Even in a build that never ends."""
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _build(bench: Workbench, text: str, *, exact_architecture: bool) -> bytes:
    binary = bench.binary_of(text)
    if exact_architecture:
        binary = for_exact_architecture(binary)
    if is_ptx(binary):  # the driver assembles it on loading, and keeps the result for the parent to find
        bench.release(bench.from_binary(binary))
    return binary


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "little") + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes | None:
    header = stream.read(8)
    size = int.from_bytes(header, "little")
    message = stream.read(size)
    return message if len(header) == 8 and len(message) == size else None
