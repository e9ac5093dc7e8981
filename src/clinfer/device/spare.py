"""The process that has tried a device, kept to compile for it: a new compiler is slow to start."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clinfer.child import Child


class Spare(contextlib.AbstractContextManager["Spare"]):
    """Leaving ends a process that nobody has taken, and any that comes later."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def put(self, child: Child) -> None:
        with self._lock:
            self._children.append(child)
        if self._is_closed:
            self.__exit__()

    def take(self) -> list[Child]:
        with self._lock:
            taken, self._children = self._children, []
        return taken

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        for child in self.take():
            child.close()
