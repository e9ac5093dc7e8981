"""The part of the profiler that lives inside the profiled program.

It may run under a Python that has no clinfer, so it uses the standard library alone. It only records what it
sees, one log a process; the judging is done outside.
"""

import ctypes
import os
import sys
import time

from .capture import ModelCapture
from .log import Log
from .probe import age_seconds
from .sampler import Sampler

FOLDER_VARIABLE = "CLINFER_PROFILE_FOLDER"
RATE_VARIABLE = "CLINFER_PROFILE_RATE"
TRACER_VARIABLE = "CLINFER_PROFILE_TRACER"
_PR_SET_PTRACER = 0x59616D61


class Agent:
    """Samples this process, and every process forked from it, until stopped. A rate of 0 only captures."""

    def __init__(self, folder: str, rate: float, tracer: int = 0) -> None:
        self._folder, self._rate, self._tracer = folder, rate, tracer
        self._capture = ModelCapture(folder)
        self._capture.install()
        self._stopped = False
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        if self._stopped:
            return
        if self._tracer:
            # Under Yama a process must name the profiler before that one's py-spy may read it.
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (self._tracer, 0, 0, 0)))
        self._log = Log(os.path.join(self._folder, f"{os.getpid()}.jsonl"))
        self._log.add(process=os.getpid(), python=list(sys.version_info[:2]))
        self._log.flush()
        self._capture.report_to(self._log)
        self._sampler = Sampler(self._log, self._rate)

    def note_boot(self) -> None:
        """Python's own start is start-up too, and not a wait of the parent's."""
        seconds = age_seconds()
        self._log.add(boot=time.monotonic() - seconds, seconds=seconds)

    def stop(self) -> None:
        self._stopped = True
        self._sampler.stop()
        self._capture.remove()
        self._log.flush()
