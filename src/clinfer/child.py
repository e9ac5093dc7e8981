"""A child process that answers messages, so that a driver's crash or hang stays out of ours.

The two sides take turns. A large message lies in a file in memory and the socket carries only its
sizes, so sending never waits for the other side, however large the tensors and however stuck the peer.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

_COPY_APART_FROM_BYTES = 16 << 10
_STORED = b"@"  # no pickle starts with it


class Channel:
    def __init__(self, connection: Connection, store: int) -> None:
        self._connection = connection
        self._store = store

    def fileno(self) -> int:
        return self._connection.fileno()

    def poll(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def send(self, message: object) -> None:
        large: list[memoryview] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _COPY_APART_FROM_BYTES:
                return True
            large.append(buffer.raw())
            return False

        pickled = pickle.dumps(message, 5, buffer_callback=stays_inline)
        if not large and len(pickled) < _COPY_APART_FROM_BYTES:
            self._connection.send_bytes(pickled)
            return
        parts = [memoryview(pickled), *large]
        offset = 0
        for part in parts:
            while part:
                written = os.pwrite(self._store, part, offset)
                part, offset = part[written:], offset + written
        self._connection.send_bytes(_STORED + pickle.dumps([len(part) for part in parts]))

    def receive(self) -> Any:
        """Raises EOFError or OSError once the other side is gone."""
        received = self._connection.recv_bytes()
        if not received.startswith(_STORED):
            return pickle.loads(received)
        parts = [np.empty(size, np.uint8).data for size in pickle.loads(received[len(_STORED) :])]
        offset = 0
        for part in parts:
            while part:
                read = os.preadv(self._store, [part], offset)
                part, offset = part[read:], offset + read
        return pickle.loads(parts[0], buffers=parts[1:])

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            os.close(self._store)


class Child:
    """Runs `python -m module`, which calls `connect_to_parent`."""

    def __init__(self, module: str) -> None:
        ours, theirs = Pipe()
        store = _open_store()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(store)],
                pass_fds=(theirs.fileno(), store),
                stdin=subprocess.PIPE,
                stdout=2,  # what a driver prints must not land in our --json output
                process_group=0,  # Ctrl-C is for the parent, which decides when we are done
            )
        self.channel = Channel(ours, store)
        self.pid = self._process.pid

    def close(self) -> str:
        """End the process, and say how it ended."""
        self._process.kill()
        self.channel.close()
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver may never die
            self._process.wait(2)
        code = self._process.returncode
        if code is None:
            return "stuck"
        return f"exit status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


def connect_to_parent() -> Channel:
    # Service managers signal every process of a service; the parent decides when we are done.
    signal.signal(signal.SIGTERM, lambda *_: None)
    warnings.formatwarning = lambda message, *_, **__: f"note: {message}\n"  # type: ignore[assignment]
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    descriptors = [int(argument) for argument in sys.argv[1:3]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return Channel(Connection(descriptors[0]), descriptors[1])


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes: this returns when it is gone
    os._exit(0)


def _open_store() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("clinfer-messages")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
