"""Run a probe in a child process with a time limit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clinfer.device.host import read_text
from clinfer.errors import ClinferError

Report = dict[str, Any]

_BUSY_MACHINE_FACTOR = 10
_START = """
import importlib, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.insert(0, sys.argv[1])
module, function = sys.argv[2].split(":")
getattr(importlib.import_module(module), function)(*sys.argv[3:])
"""


def start_python(
    entry: str, arguments: Sequence[object], *, stdin: int, stderr: int
) -> subprocess.Popen[bytes]:
    """Call "module:function" of this copy of clinfer in a new interpreter, out of the terminal's reach."""
    package_folder = str(Path(__file__).parents[3])
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START, package_folder, entry, *map(str, arguments)],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        # Oclgrind would start the parent's log afresh.
        env={name: value for name, value in os.environ.items() if name != "OCLGRIND_LOG"},
        process_group=0,
    )


def run_probes(task: str, calls: Sequence[Sequence[object]], seconds: float) -> list[Report]:
    """Run the task, "module:function", with each call's arguments: all at once, each in its own process.

    Each result is the union of what the task yielded. One that didn't finish has "failure" ("crash" or
    "hang") and "detail".
    """
    with contextlib.ExitStack() as running:
        probes = [running.enter_context(_Probe(task, arguments, seconds)) for arguments in calls]
        return [probe.result() for probe in probes]


class _Probe(contextlib.AbstractContextManager["_Probe"]):
    def __init__(self, task: str, arguments: Sequence[object], seconds: float) -> None:
        self._seconds = seconds
        self._started = time.monotonic()
        last_resort = int(seconds * _BUSY_MACHINE_FACTOR) + 5
        try:
            self._process = start_python(
                "clinfer.device.probe.child:main",
                (last_resort, task, *arguments),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise ClinferError(
                f"Can't start {sys.executable!r} to try the OpenCL drivers: {error}"
            ) from error
        self._reports, self._printed = bytearray(), bytearray()
        self._readers = [
            threading.Thread(target=_keep_tail, args=pair, daemon=True)
            for pair in ((self._process.stdout, self._reports), (self._process.stderr, self._printed))
        ]
        for reader in self._readers:
            reader.start()

    def result(self) -> Report:
        while (hung := self._readers[0].is_alive()) and not self._overdue():
            self._readers[0].join(0.05)
        self._stop()
        report: Report = {}
        for line in self._reports.splitlines():
            with contextlib.suppress(ValueError, TypeError):
                report.update(json.loads(line))
        if report.get("finished"):
            return report
        status = self._process.returncode or 0
        ending = (signal.strsignal(-status) or "a signal") if status < 0 else f"exit status {status}"
        detail = f"no answer in {self._seconds:g} s" if hung else f"the process ended ({ending})"
        printed = self._printed.decode(errors="replace").strip()[-400:]
        return report | {"failure": "hang" if hung else "crash", "detail": f"{detail}: {printed}".strip(": ")}

    def _overdue(self) -> bool:
        """Time spent waiting for a core doesn't count: a busy machine is not a hung driver."""
        elapsed = time.monotonic() - self._started
        if elapsed < self._seconds:
            return False
        statistics = read_text(f"/proc/{self._process.pid}/schedstat").split()
        waiting = int(statistics[1]) / 1e9 if len(statistics) > 1 else 0
        return elapsed - waiting > self._seconds or elapsed > self._seconds * _BUSY_MACHINE_FACTOR

    def _stop(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            # A process stuck inside a kernel driver can't be reaped.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            for reader in self._readers:
                reader.join(1)

    def __exit__(self, *exception: object) -> None:
        self._stop()


def _keep_tail(stream: Any, kept: bytearray) -> None:
    with stream:
        while data := stream.read1():
            kept += data
            del kept[: -(1 << 20)]
