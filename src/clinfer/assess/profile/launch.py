"""Starts the unchanged program with the agent inside, watches it, and stops it when asked to."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clinfer.assess.profile import agent

_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.02

_terminated = threading.Event()


@dataclass(frozen=True)
class Ending:
    how: str  # "finished", "crashed", "stopped" or "interrupted"
    exit_code: int | None = None


def agent_environment(folder: Path, rate: float, *, traced: bool) -> dict[str, str]:
    boot = str(Path(agent.__file__).parent / "boot")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
        agent.FOLDER_VARIABLE: str(folder),
        agent.RATE_VARIABLE: str(rate),
        agent.TRACER_VARIABLE: str(os.getpid() if traced else 0),
    }


class Program:
    """No `Child`: it is the user's, in any Python, and keeps their terminal and their Ctrl-C."""

    def __init__(self, command: Sequence[str], environment: dict[str, str], *, stdout: int | None) -> None:
        sys.stdout.flush()
        self._process = subprocess.Popen(command, env=os.environ | environment, stdout=stdout)
        self.pid = self._process.pid

    def ending(self) -> Ending | None:
        code = self._process.poll()
        return None if code is None else Ending("crashed" if code else "finished", code)

    def stop(self) -> None:
        """Ends the program and what it started: politely, then by force."""
        if self._process.poll() is not None:
            return
        descendants = _descendants(self.pid)
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self._process.wait(_GRACE_SECONDS)
        self._process.kill()
        self._process.wait()
        for pid in descendants:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGTERM)


@contextlib.contextmanager
def concluding_when_terminated() -> Iterator[None]:
    """For the command: SIGTERM or a closed terminal ends every wait, so that the profile is still made."""
    with contextlib.ExitStack() as restoring:
        restoring.callback(_terminated.clear)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda *_: _terminated.set())
                restoring.callback(signal.signal, number, signal.SIG_DFL)
        yield


def interrupt_if_terminated() -> None:
    if _terminated.is_set():
        raise KeyboardInterrupt


def watch(
    ending: Callable[[], Ending | None], until: Callable[[], bool] = lambda: False, *, patience: float | None
) -> Ending:
    began = time.monotonic()
    try:
        while (ended := ending()) is None and not _terminated.is_set():
            if until() or (patience is not None and time.monotonic() - began > patience):
                return Ending("stopped")
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        return Ending("interrupted")
    if ended is None or _terminated.is_set() or ended.exit_code == -signal.SIGINT:
        return Ending("interrupted")
    return ended


def _descendants(pid: int) -> list[int]:
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += [int(child) for child in listing.read_text().split()]
    return children + [below for child in children for below in _descendants(child)]
