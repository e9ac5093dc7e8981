"""Shows how a long compile is going, on a terminal's standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 1.0  # seconds before anything is shown
_LOG_EVERY = 5.0

# The commands set this. A library that is not on a terminal shows no count.
show_without_terminal = False
_LONG_WAIT = 2.0
_has_explained = False


@contextmanager
def explained_wait(doing: str) -> Iterator[None]:
    """Once in a process, a long wait says what it is for. Otherwise the program would seem to hang."""

    def explain() -> None:
        global _has_explained
        if not _has_explained and sys.stderr is not None:
            _has_explained = True
            start = "\r\033[K" * sys.stderr.isatty()
            print(f"{start}clinfer: {doing}. Later starts use the cache.", file=sys.stderr, flush=True)

    timer = threading.Timer(_LONG_WAIT, explain)
    timer.name, timer.daemon = "clinfer-notice", True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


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
