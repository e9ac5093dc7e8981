"""Compiler processes that start on a GPU's sources while the rest are written and the weights are packed."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from clinfer.device import binaries
from clinfer.device.compilers import Compilers
from clinfer.device.context import Context
from clinfer.device.probe.vendor import DriverError
from clinfer.device.programs import (
    Built,
    Progress,
    compile_in_child,
    crashed_build,
    most_processes,
    needs_processes,
)
from clinfer.device.sources import Source
from clinfer.device.turns import turn
from clinfer.threads import Threads

if TYPE_CHECKING:
    from clinfer.child import Child

_FEWEST_SOURCES = 4  # fewer are built here before a process has started


class Crew(contextlib.ExitStack):
    """One program on a machine has it at a time: many that each start a dozen stall NVIDIA's driver."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._may_start = (
            context.listing.kind == "gpu" and needs_processes(context) and most_processes(context) > 1
        )
        self._offered: set[Source] = set()
        self._unstarted: list[Source] = []
        self._started: dict[Source, Future[Built]] = {}
        self._hands: tuple[Threads, Compilers] | None = None

    def offer(self, source: Source) -> None:
        if source in self._offered or not (self._may_start or self._hands):
            return
        self._offered.add(source)
        if not binaries.is_kept(self._context, source, rough=False):
            self._unstarted.append(source)
        if len(self._unstarted) >= _FEWEST_SOURCES:
            self.hire()
        while self._hands and self._unstarted:
            (pool, compilers), source = self._hands, self._unstarted.pop()
            self._started[source] = pool.submit(compile_in_child, self._context, compilers, (source,))

    def __contains__(self, source: Source) -> bool:
        return source in self._started

    def finish(self, sources: Sequence[Source], progress: Progress) -> Built:
        """What it has not built is left to an ordinary build, which explains a refusal."""
        for source in sources:
            self.offer(source)
        built: Built = {}
        wanted = {source: self._started[source] for source in sources if source in self._started}
        for source, future in wanted.items():
            progress(len(built), len(wanted))
            try:
                built |= future.result()
            except DriverError as error:  # it would crash this process too
                refusal = crashed_build(self._context, error)
                refusal.refused = (source,)
                raise refusal from None
        return built

    def hire(self) -> None:
        may_start, self._may_start, context = self._may_start, False, self._context
        if may_start and self.enter_context(turn("compilers", 0.01, lambda: True)):
            pool = Threads(most_processes(context), "clinfer-build")
            compilers = self.enter_context(Compilers(context.library, context.listing))
            self.callback(pool.shutdown, wait=False, cancel_futures=True)
            self._hands = pool, compilers
            for _ in range(most_processes(context)):
                pool.submit(compilers.start_one, binaries.options_of(context))

    def hand_over(self) -> list["Child"]:
        return self._hands[1].give_up_idle() if self._hands else []
