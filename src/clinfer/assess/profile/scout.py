"""Calls py-spy in where the in-process sampler can't tell what native code is doing.

py-spy stops the whole program for each sample and must first read every library's symbols, so a program that
only uses known libraries is spared it.
"""

import time
from pathlib import Path

from clinfer.assess.profile import agent_logs
from clinfer.assess.profile.launch import Ending, Program
from clinfer.assess.profile.pyspy import PySpy
from clinfer.assess.profile.source import Sources

NATIVE_VIEW_RATE = 8  # it only has to see what lies beneath the hot lines
_FIRST_LOOK_SECONDS = 0.5


class Scout:
    def __init__(self, program: Program, folder: Path) -> None:
        self._program, self._folder, self._sources = program, folder, Sources()
        self._began, self._look_after = time.monotonic(), _FIRST_LOOK_SECONDS
        self.spy: PySpy | None = None

    def ending(self) -> Ending | None:
        """The program's, after a look at its logs if one is due. Looks grow rarer as the logs grow longer."""
        if self.spy is None and time.monotonic() - self._began > self._look_after:
            self._look_after *= 2
            if agent_logs.needs_native_frames(self._folder, self._sources):
                self.spy = PySpy(self._program.pid, NATIVE_VIEW_RATE, self._folder)
        return self._program.ending()
