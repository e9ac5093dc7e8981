"""One plan on its device, and the handover to faster kernels as they arrive."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from clinfer.device.background import Upgrade
from clinfer.device.sources import Program, Source
from clinfer.device.status import Outcome
from clinfer.errors import ClinferError
from clinfer.runtime.executor import Executor, Shared, WorkGroupTooLarge, kernel_for
from clinfer.runtime.halves import Halver
from clinfer.runtime.heads import Head
from clinfer.runtime.in_place import InPlace
from clinfer.runtime.plan import launches_in

_log = logging.getLogger("clinfer.engine")


@dataclass(eq=False)
class Loaded:
    executor: Executor
    shared: Shared
    sources: list[Source]
    explain: Callable[[Outcome, int], ClinferError]
    why_rows_mix: str | None
    upgrade: Upgrade | None  # if it started without its fastest programs
    halvers: dict[int, Halver]  # by the numbers of their inputs
    direct: Head | InPlace | None  # takes a waited run's inputs from the host itself

    @property
    def is_fastest(self) -> bool:
        return all(program and not program.is_rough for program in self.shared.programs)

    def release_scratch(self) -> None:
        self.executor.release_scratch()
        if isinstance(self.direct, Head):
            self.direct.release()

    def tell_fastest(self, tell: Callable[[list[str]], object]) -> None:
        """The keys of the fastest programs' binaries: now, and as more are built."""
        keys = [program.key for program in self.shared.programs if program and not program.is_rough]
        tell(keys)
        if self.upgrade:
            self.upgrade.when_built(lambda built: tell([*keys, *(program.key for program in built)]))

    def take_upgrades(self, upgrade: Upgrade) -> None:
        """Between runs, under the context's lock."""
        shared = self.shared
        with upgrade.taking() as arrived:
            # Or a program that never pauses would spend on slow runs the time that is to make them fast.
            spared = upgrade.busy_cores
            if arrived or spared != shared.spared_cores:
                better = self._runnable([*map(arrived.get, self.sources)])
                programs = [new or old for new, old in zip(better, shared.programs, strict=True)]
                shared.spared_cores, shared.programs = spared, programs

    def _runnable(self, programs: list[Program | None]) -> list[Program | None]:
        for launch in launches_in(self.executor.plan):
            try:
                if program := programs[launch.source]:
                    kernel_for(launch, program, self.shared.link)
            except WorkGroupTooLarge:  # the next session finds it built, and takes another choice
                _log.warning("Slower kernels stay in use: the device can't run %r.", launch.choice)
                programs[launch.source] = None
        return programs
