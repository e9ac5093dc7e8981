"""A small result's way back, without waiting for whatever is queued after it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.device.array import DeviceArray
from clinfer.device.transfer import Link

_LONG_WAIT = 0.25  # seconds; past this the wait must leave Python free to take Ctrl-C


class Downloader:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._spare: deque[np.ndarray] = deque(maxlen=8)
        self._polls = True

    def start(self, arrays: Sequence[Any], sources: Sequence[Any] = ()) -> Callable[[], list[Any]]:
        """Queue the copies, and give a function that waits. `sources` are the outputs they came from."""
        queue, copies = self._link.context.queue, {}
        self._link.context.ledger.request()
        for number, array in enumerate(arrays):
            if isinstance(array, DeviceArray) and array.nbytes:
                host = self._host_memory(array.nbytes)
                done = cl.enqueue_copy(
                    queue, host[: array.nbytes], array._allocation.buffer, is_blocking=False
                )
                copies[number] = host, done
                self._link.bytes_from_device += array.nbytes
        self._link.flush()
        outcomes = {item._outcome for item in (*arrays, *sources) if isinstance(item, DeviceArray)}

        def finish() -> list[Any]:
            results = [
                np.empty(item.shape, item.dtype) if isinstance(item, DeviceArray) else item for item in arrays
            ]
            for number, (host, done) in copies.items():
                self._wait(done)
                results[number].reshape(-1).view(np.uint8)[:] = host[: results[number].nbytes]
                self._spare.append(host)
            if not copies:
                self._link.wait()
            for outcome in filter(None, outcomes):
                outcome.verify()
            return results

        return finish

    def _wait(self, done: cl.Event) -> None:
        started = time.perf_counter()
        while (self._polls or self._link._sleeps) and done.command_execution_status > 0:
            time.sleep(min((time.perf_counter() - started) / 16, 0.005))
        try:
            done.wait()
        except cl.Error as error:
            self._link.context.ledger.check(error.code)
        self._polls = time.perf_counter() - started > _LONG_WAIT

    def _host_memory(self, nbytes: int) -> np.ndarray:
        with self._link.context.lock:
            while self._spare:
                if (spare := self._spare.pop()).size >= nbytes:
                    return spare
        # A card's driver makes a copy to unpinned memory wait, whatever it was asked.
        return self._link._staging.take(nbytes).bytes if self._link._pins else np.empty(nbytes, np.uint8)
