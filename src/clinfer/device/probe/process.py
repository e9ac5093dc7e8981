"""Run probes in child processes. Each reports step by step, so a crash loses only the step it was in."""

import contextlib
import json
import pkgutil
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from clinfer.channel import Channel
from clinfer.child import Child, Crashed, TimedOut

Report = dict[str, Any]


def run_probes(task: str, calls: Sequence[Sequence[object]], seconds: float) -> list[Report]:
    """Run the task, "module:function", with each call's arguments: all at once, each in its own process.

    Each result is the union of what the task yielded. One that didn't finish has "failure" ("crash" or
    "hang") and "detail".
    """
    with contextlib.ExitStack() as running:
        children = [running.enter_context(start_probe(task, arguments, seconds)) for arguments in calls]
        return list(map(_report_of, children))


def start_probe(task: str, arguments: Sequence[object], seconds: float) -> Child:
    child = Child(f"{__name__}:_probe", quiet=True)
    child.ask((task, arguments, seconds), seconds)
    return child


def reports_from(child: Child, while_waiting: Callable[[], object] = lambda: None) -> Iterator[Report]:
    """Each thing that its task yields. Raises Crashed, with its last words, if it doesn't finish."""
    try:
        while text := child.answer(while_waiting):
            yield json.loads(text)
    except Crashed as error:
        printed = bytes(child.printed).decode(errors="replace").strip()
        raise type(error)(f"{error}: {printed}".strip(": ")) from None


def _report_of(child: Child) -> Report:
    report: Report = {}
    try:
        for step in reports_from(child):
            report |= step
    except Crashed as error:
        report["failure"] = "hang" if isinstance(error, TimedOut) else "crash"
        report["detail"] = f"the process {error}"
    return report


def _probe(channel: Channel) -> None:
    task, arguments, seconds = channel.receive()
    signal.alarm(int(seconds * 10) + 5)  # ends an orphan whose driver hangs with Python's lock held
    for report in pkgutil.resolve_name(task)(*arguments):
        channel.send_out_of_turn(json.dumps(report))  # as JSON, to equal a report recalled from the cache
    channel.send_out_of_turn(None)
