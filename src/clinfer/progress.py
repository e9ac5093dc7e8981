"""Shows how a long compile is going, on a terminal's standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 1.0  # seconds before anything is shown
_LOG_EVERY = 5.0

# The commands set this. A library that is not on a terminal stays quiet.
show_without_terminal = False


@contextmanager
def build_progress(doing: str = "Building kernels") -> Iterator[Callable[[int, int], None]]:
    terminal = sys.stderr is not None and sys.stderr.isatty()
    due, shown = time.monotonic() + _PATIENCE, False

    def report(done: int, total: int) -> None:
        nonlocal due, shown
        if time.monotonic() >= due and (terminal or show_without_terminal):
            print(
                f"\r{doing}: {done} of {total}" if terminal else f"{doing}: {done} of {total}\n",
                end="",
                file=sys.stderr,
                flush=True,
            )
            due, shown = time.monotonic() + (0 if terminal else _LOG_EVERY), True

    try:
        yield report
    finally:
        if shown and terminal:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
