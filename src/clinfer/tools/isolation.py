"""Calls functions in a child process, so that a kernel that crashes or hangs costs only that call."""

import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from clinfer.child import Child, connect_to_parent
from clinfer.errors import ClinferError

Result = TypeVar("Result")
_TICK = 0.5


class Crashed(ClinferError):
    """The child died, or met an error that isn't the user's."""


class TimedOut(Crashed):
    """The child was killed for taking too long."""


class Isolated:
    """The child lives from call to call, so a function may keep state. Any failure replaces it."""

    def __init__(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._child: Child | None = None
        self._while_waiting = while_waiting

    def call(self, function: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
        child = self._child = self._child or Child(__name__)
        deadline = time.monotonic() + seconds
        try:
            child.channel.send((function, arguments))
            while not child.channel.poll(max(min(deadline - time.monotonic(), _TICK), 0)):
                if time.monotonic() >= deadline:
                    self.close()
                    raise TimedOut(f"gave no answer in {seconds:.0f} s")
                self._while_waiting()
            result, error = child.channel.receive()
        except (EOFError, OSError):
            self._child = None
            raise Crashed(f"ended its process ({child.close()})") from None
        if error:
            self.close()  # after a fault, a driver's context can't be trusted
            raise error
        return result

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve() -> None:
    channel = connect_to_parent()
    while True:
        try:
            function, arguments = channel.receive()
        except (EOFError, OSError):
            return
        try:
            channel.send((function(*arguments), None))
        except ClinferError as error:
            channel.send((None, ClinferError(str(error))))
        except Exception as error:  # a driver's errors have many types
            channel.send((None, Crashed(f"raised {type(error).__name__}: {error}")))


if __name__ == "__main__":
    from clinfer.tools import isolation  # so that the parent knows the classes that are sent

    isolation._serve()
