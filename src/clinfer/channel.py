"""Messages between two processes that take turns.

A large message lies in a file in memory and the socket carries only its sizes, so sending never waits for
the other side, however large the tensors and however stuck the peer.
"""

import os
import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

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

    def largest_message(self) -> int:
        """In bytes, of those so far that went through the file."""
        return os.fstat(self._store).st_size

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

    def send_out_of_turn(self, message: object) -> None:
        """Leaves the file alone, since the other side may not have read it yet."""
        self._connection.send_bytes(pickle.dumps(message))

    def receive(self) -> Any:
        """Raises EOFError or OSError once the other side is gone."""
        received = self._connection.recv_bytes()
        if not received.startswith(_STORED):
            return pickle.loads(received)
        pickled, *arrays = pickle.loads(received[len(_STORED) :])
        parts = [memoryview(bytearray(pickled)), *map(_room_for_array, arrays)]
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
            self._store = -1  # its number may soon be another file's


def open_store() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("clinfer-messages")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _room_for_array(size: int) -> memoryview:
    import numpy as np  # not at the top, which would slow the start of every child

    return np.empty(size, np.uint8).data
