"""Programs that are not optimised, built for a first result while later sources are still written."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from clinfer.device import binaries
from clinfer.device.binaries import BuildError
from clinfer.device.compilers import Compilers
from clinfer.device.context import Context
from clinfer.device.probe.vendor import DriverError
from clinfer.device.programs import Built, Progress, find_kept
from clinfer.device.sources import Batch, Source, in_batches
from clinfer.threads import Threads

if TYPE_CHECKING:
    from clinfer.child import Child

_MOST_A_BATCH = 80
_MANY_FLOPS = 2 << 30  # for one rough kernel, they take longer than it would to optimise it


class RoughBuilds:
    """One child compiles them, and later the fastest ones: a compiler holds more memory than most models."""

    def __init__(self, context: Context, idle: Sequence[Child]) -> None:
        self._context = context
        self._compilers = Compilers(context.library, context.listing, idle=idle)
        self._compiling = threading.Lock()
        self._pool = Threads(2, "clinfer-build")  # one loads while the other compiles
        self._offered: set[Source] = set()
        self._heavy: set[Source] = set()
        self._unstarted: list[Source] = []
        self._started: dict[Batch, Future[Built]] = {}
        self._compiled: set[Batch] = set()

    def start_compiler(self) -> None:
        self._pool.submit(self._start_compiler)

    def offer(self, source: Source, flops: int) -> None:
        if not source.can_join or source in self._offered:
            return
        self._offered.add(source)
        if flops >= _MANY_FLOPS:
            self._heavy.add(source)
        if not any(binaries.is_kept(self._context, source, rough=rough) for rough in (False, True)):
            self._unstarted.append(source)

    def start_if_idle(self, fewest: int) -> None:
        if len(self._unstarted) >= fewest and len(self._compiled) == len(self._started):
            self.start_offered()

    def start_offered(self, fewest: int = 0) -> None:
        if self._started or len(self._unstarted) >= fewest:
            self._start(self._unstarted)
            self._unstarted = []

    def finish(self, sources: Sequence[Source], progress: Progress) -> tuple[Built, int]:
        """With how many were compiled. What the driver refuses is left for an ordinary build to explain."""
        started = {source for batch in self._started for source in batch}
        unstarted = [source for source in sources if source.can_join and source not in started]
        kept, built = find_kept(self._context, unstarted, rough=True), Built()
        self._start(rest := [source for source in unstarted if source not in kept])
        for job in self._started.values():
            progress(len(built), len(started) + len(rest))
            with contextlib.suppress(BuildError, DriverError):
                built |= job.result()
        return kept | built, len(built)

    def hand_over(self) -> list[Child]:
        return self._compilers.give_up_idle()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._compilers.close()

    def _start_compiler(self) -> None:
        with self._compiling:
            self._compilers.start_one(binaries.options_of(self._context))

    def _start(self, sources: Sequence[Source]) -> None:
        for batch in in_batches(sources, -(-len(sources) // _MOST_A_BATCH)):
            for is_heavy in (False, True):
                if part := tuple(source for source in batch if (source in self._heavy) == is_heavy):
                    # Joined here: on another thread it would take turns with the writing of later sources.
                    text = binaries.source_of(self._context, part, rough=True).text
                    self._started[part] = self._pool.submit(self._build, part, text, optimised=is_heavy)

    def _build(self, batch: Batch, text: str, *, optimised: bool) -> Built:
        context = self._context
        with self._compiling:
            binary = self._compilers.compile(text, binaries.options_of(context, rough=not optimised), False)
        self._compiled.add(batch)
        programs = binaries.adopt(context, batch, binary, rough=True)
        return programs or binaries.compile_here(context, batch, rough=True, optimised=optimised)
