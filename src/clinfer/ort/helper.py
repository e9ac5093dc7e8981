"""Run a model in a fresh process, for one that was forked after its parent had opened a device.

No OpenCL driver survives a fork, and servers that warm a model up before they fork their workers are common.
"""

import contextlib
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from clinfer.child import Child, connect_to_parent
from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.models.sources import ModelSource


class HelperSession:
    def __init__(self, source: ModelSource, options: Mapping[str, Any]) -> None:
        self._opening = (source, dict(options))
        self._lock = threading.Lock()
        self._start()

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        with self._lock:
            if not self._stop.alive:
                self._start()
            return self._ask((output_names, dict(feeds)))

    def _start(self) -> None:
        self._child = Child(__name__)
        self._stop = weakref.finalize(self, self._child.close)
        self._stop.atexit = False  # it ends with its parent, and a forked copy of us must not end it
        self._ask(self._opening)

    def _ask(self, message: object) -> Any:
        try:
            self._child.channel.send(message)
            answer = self._child.channel.receive()
        except (EOFError, OSError) as error:
            raise ClinferError(
                f"The process that runs '{self._opening[0].label}' ended ({self._stop()}). The next run "
                "starts another; `clinfer doctor` checks the driver."
            ) from error
        except BaseException:
            self._stop()  # or the next run would get this one's answer
            raise
        if isinstance(answer, ClinferError):
            raise answer
        return answer


def _serve() -> None:
    channel = connect_to_parent()
    session = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            first, second = channel.receive()
            try:
                if session is None:
                    session = InferenceSession(first, **second)
                    channel.send(None)
                else:
                    channel.send(session.run(first, second))
            except ClinferError as error:
                channel.send(error)


if __name__ == "__main__":
    _serve()
