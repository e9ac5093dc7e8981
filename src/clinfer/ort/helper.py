"""Run a model in a fresh process, for one that was forked after its parent had opened a device.

No OpenCL driver survives a fork, and servers that warm a model up before they fork their workers are common.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clinfer.child import Child, Crashed
from clinfer.errors import ClinferError


class HelperSession:
    def __init__(self, label: str, open_session: Callable[[], Any]) -> None:
        self._label, self._open = label, open_session
        self._lock = threading.Lock()
        self._start()

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        return self._ask("run", output_names, dict(feeds))

    def warm_up(self) -> None:
        self._ask("warm_up")

    def _ask(self, *call: Any) -> Any:
        with self._lock:
            if self._child.status is not None or not self._stop.alive:
                self._start()
            return self._call(*call)

    def _start(self) -> None:
        self._child = Child()
        self._stop = weakref.finalize(self, self._child.close)
        self._stop.atexit = False  # it ends with its parent, and a forked copy of us must not end it
        try:
            self._call(self._open, keep=True)
        except ClinferError:
            self._stop()
            raise

    def _call(self, *call: Any, keep: bool = False) -> Any:
        try:
            return self._child.call(*call, keep=keep)
        except Crashed as error:
            self._stop()
            raise ClinferError(
                f"The process that runs '{self._label}' {error}. The next run starts another; "
                "`clinfer doctor` checks the driver."
            ) from error
