"""A process that holds contenders. A crash, a hang or a pool of spinning threads stays inside it."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Contender, Runner, Settings

_CHECKED_ELEMENTS = 1 << 22
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class WorkerFailure(Exception):
    pass


class Worker:
    """The parent's end. `ask` calls a method of `_Host` in the process."""

    def __init__(self, settings: Settings, environment: dict[str, str], cores: int = 0) -> None:
        self._connection, theirs = Pipe()
        descriptor, name = tempfile.mkstemp(".log", dir=settings.scratch)
        self._log = Path(name)
        offline = {"HF_HUB_OFFLINE": "1"} if settings.offline else {}
        root = str(Path(__file__).parent.parent)
        search = {"PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))}
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-X",
                "faulthandler",
                "-m",
                "benchmarks.worker",
                str(theirs.fileno()),
                str(cores),
            ],
            env=os.environ | _NO_TELEMETRY | offline | search | environment,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
            process_group=0,  # so that its compilers end with it
        )
        theirs.close()
        os.close(descriptor)
        self._lost = ""

    def ask(self, timeout: float, method: str, *arguments: Any) -> Any:
        if self._lost:
            raise WorkerFailure(self._lost)
        try:
            self._connection.send((method, arguments))
            if self._connection.poll(max(timeout, 0)):
                failure, result = self._connection.recv()
                if failure:
                    raise WorkerFailure(failure)
                return result
            self._lost = f"`{method}` ran out of time (see --timeout)"
        except (EOFError, OSError):
            log = self._log.read_text(errors="replace")[-1500:]
            self._lost = f"{log}\nthe process ended with status {self._process.wait()}"
        self.close()
        raise WorkerFailure(self._lost)

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._lost = self._lost or "the process was closed"


class _Host:
    def __init__(self) -> None:
        self._runners: dict[Contender, Runner] = {}
        self._results: dict[Contender, Any] = {}
        self._prepare_s: dict[Contender, float] = {}

    def make_file(self, *arguments: Any) -> None:
        from benchmarks.files import make_file

        make_file(*arguments)

    def prepare(self, contender: Contender, settings: Settings) -> None:
        from benchmarks.engines import ENGINES

        began = time.perf_counter()
        runner = self._runners[contender] = ENGINES[contender.engine](contender, settings)
        self._results[contender] = runner.call()
        self._prepare_s[contender] = time.perf_counter() - began
        gc.collect()
        gc.freeze()  # a pass over an importer's million objects would land in somebody's timing

    def take_turn(self, contender: Contender, seconds: float) -> tuple[list[float], float]:
        """The time of each run in ms, and their CPU time together."""
        call = self._runners[contender].call
        self._results[contender] = None
        warm_until = time.perf_counter() + seconds / 4
        while time.perf_counter() < warm_until:  # clocks rise, caches fill, threads wake
            call()
        samples: list[float] = []
        cpu_began, until = time.process_time(), time.perf_counter() + seconds
        while len(samples) < 3 or time.perf_counter() < until:
            result = None  # as in a caller's loop, the last outputs are free for reuse
            began = time.perf_counter()
            result = call()
            samples.append((time.perf_counter() - began) * 1e3 / contender.burst)
        cpu_ms = (time.process_time() - cpu_began) * 1e3 / contender.burst
        self._results[contender] = result
        _wait_until_idle()
        return samples, cpu_ms

    def outputs(self, contender: Contender) -> list[tuple[tuple[int, ...], np.ndarray]]:
        """The shape of each output of the last timed call, and its values, thinned if there are millions."""
        arrays = map(np.asarray, self._runners[contender].read(self._results.pop(contender)))
        arrays = map(contender.case.checked_rows, arrays)
        return [
            (array.shape, array.ravel()[:: array.size // _CHECKED_ELEMENTS | 1].copy()) for array in arrays
        ]

    def facts(self, contender: Contender) -> dict[str, Any]:
        facts = self._runners[contender].facts()
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            facts["peak_bytes"] = int(peak[1]) * 1024
        _wait_until_idle()
        return {**facts, "prepare_s": self._prepare_s[contender]}


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work. The next contender must not meet them."""
    for _ in range(200):
        began = time.process_time()
        time.sleep(0.01)
        if time.process_time() - began < 0.001:
            return


def _serve(connection: Connection) -> None:
    host = _Host()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            try:
                connection.send(("", getattr(host, method)(*arguments)))
            except Exception:
                connection.send((traceback.format_exc(limit=-6).strip(), None))


if __name__ == "__main__":
    if cores := int(sys.argv[2]):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = str(cores)
    _serve(Connection(int(sys.argv[1])))
