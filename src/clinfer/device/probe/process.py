"""Run probes in child processes. Each reports step by step, so a crash loses only the step it was in."""

import contextlib
import json
import pkgutil
import signal
from collections.abc import Sequence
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
        children = [running.enter_context(Child(f"{__name__}:_probe", quiet=True)) for _ in calls]
        for child, arguments in zip(children, calls, strict=True):
            child.ask((task, arguments, seconds), seconds)
        return list(map(_report_of, children))


def _report_of(child: Child) -> Report:
    report: Report = {}
    try:
        while not report.get("finished"):
            report |= json.loads(child.answer())
    except Crashed as error:
        printed = bytes(child.printed).decode(errors="replace").strip()
        report["failure"] = "hang" if isinstance(error, TimedOut) else "crash"
        report["detail"] = f"the process {error}: {printed}".strip(": ")
    return report


def _probe(channel: Channel) -> None:
    task, arguments, seconds = channel.receive()
    signal.alarm(int(seconds * 10) + 5)  # ends an orphan whose driver hangs with Python's lock held
    for report in pkgutil.resolve_name(task)(*arguments):
        channel.send_out_of_turn(json.dumps(report))  # as JSON, to equal a report recalled from the cache
    channel.send_out_of_turn(json.dumps({"finished": True}))
