"""Run probes in child processes. Each reports step by step, so a crash loses only the step it was in."""

import contextlib
import json
import pkgutil
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from clinfer.channel import Channel
from clinfer.child import Child, Crashed, Fork, TimedOut

Report = dict[str, Any]

_ALL_PATIENCE = 11  # times a probe's limit: by then even a busy machine's probes have been given up


class Nursery(contextlib.AbstractContextManager["Nursery"]):
    """Forks its probes from one child, since an interpreter's start takes longer than most of them."""

    def __init__(self) -> None:
        self._child: Child | None = None

    def run(self, task: str, calls: Sequence[Sequence[object]], seconds: float) -> list[Report]:
        """As `run_probes`, for a task whose module is safe to fork."""
        self._child = child = self._child or Child(quiet=True)
        try:
            return list(
                child.call(run_probes, task, calls, seconds, Fork, seconds=_ALL_PATIENCE * seconds + 5)
            )
        except Crashed as error:
            return [_failure(error) for _ in calls]

    def run_and_give_up(
        self, task: str, arguments: Sequence[object], seconds: float, heir: Callable[[Child], object]
    ) -> Report:
        """In the child itself, which can then fork no more. If the task doesn't fail, `heir` gets it."""
        child, self._child, report = self._child or Child(quiet=True), None, Report()
        try:
            child.call(_steps, task, arguments, seconds, seconds=seconds, keep=True)
            while text := child.call("__next__", seconds=seconds):
                report |= json.loads(text)
        except Crashed as error:
            report |= _failure(_with_last_words(error, child))
        if "failure" in report:
            child.close()
        else:
            heir(child)
        return report

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.close()


def run_probes(
    task: str, calls: Sequence[Sequence[object]], seconds: float, kind: type[Child] = Child
) -> list[Report]:
    """Run the task, "module:function", with each call's arguments: all at once, each in its own process.

    Each result is the union of what the task yielded. One that didn't finish has "failure" ("crash" or
    "hang") and "detail".
    """
    if kind is Fork:
        pkgutil.resolve_name(task)  # once for all
    with contextlib.ExitStack() as running:
        children = [running.enter_context(start_probe(task, arguments, seconds, kind)) for arguments in calls]
        return list(map(_report_of, children))


def start_probe(task: str, arguments: Sequence[object], seconds: float, kind: type[Child] = Child) -> Child:
    child = kind(f"{__name__}:_probe", quiet=True)
    child.ask((task, arguments, seconds), seconds)
    return child


def reports_from(child: Child, while_waiting: Callable[[], object] = lambda: None) -> Iterator[Report]:
    """Each thing that its task yields. Raises Crashed, with its last words, if it doesn't finish."""
    try:
        while text := child.answer(while_waiting):
            yield json.loads(text)
    except Crashed as error:
        raise _with_last_words(error, child) from None


def _with_last_words(error: Crashed, child: Child) -> Crashed:
    printed = bytes(child.printed).decode(errors="replace").strip()
    return type(error)(f"{error}: {printed}".strip(": "))


def _report_of(child: Child) -> Report:
    report: Report = {}
    try:
        for step in reports_from(child):
            report |= step
    except Crashed as error:
        report |= _failure(error)
    return report


def _failure(error: Crashed) -> Report:
    return {"failure": "hang" if isinstance(error, TimedOut) else "crash", "detail": f"the process {error}"}


def _probe(channel: Channel) -> None:
    for text in _steps(*channel.receive()):
        channel.send_out_of_turn(text)


def _steps(task: str, arguments: Sequence[object], seconds: float) -> Iterator[str | None]:
    """As JSON, to equal a report recalled from the cache, and then None."""
    signal.alarm(int(seconds * 10) + 5)  # ends an orphan whose driver hangs with Python's lock held
    yield from map(json.dumps, pkgutil.resolve_name(task)(*arguments))
    signal.alarm(0)
    yield None
