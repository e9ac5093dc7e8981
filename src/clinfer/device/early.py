"""The least building that a first result needs: the kernels that serve every size, rough if that pays."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from clinfer.device import cache
from clinfer.device.capabilities import Capabilities
from clinfer.device.context import Context
from clinfer.device.crew import Crew
from clinfer.device.programs import Built, Progress, build_programs, find_kept
from clinfer.device.quirks import builds_roughly
from clinfer.device.rough import RoughBuilds
from clinfer.device.sources import Batch, Source
from clinfer.device.spare import Spare
from clinfer.threads import Threads

if TYPE_CHECKING:
    from clinfer.child import Child

FEWEST_SOURCES = 6  # fewer are built in about the time that a compiler takes to start
_MANY_NODES = 40
_EARLY_STARTS = 2  # a program that has twice ended before its kernels were built always will


class EarlyBuilds(contextlib.AbstractContextManager["EarlyBuilds"]):
    def __init__(
        self, context: Context, capabilities: Capabilities, answers_early: bool, spare: Spare
    ) -> None:
        """Unless it `answers_early`, every kernel is built, and in full."""
        self._context, self._answers_early, self._crew = context, answers_early, Crew(context)
        is_rough = answers_early and capabilities.family == "cpu" and builds_roughly(context.listing)
        self._rough = RoughBuilds(context, spare.take()) if is_rough else None
        self._loading: dict[Batch, Future[Built]] = {}

    def expect(self, nodes: int) -> None:
        """Compilers take long to start, and can do so while the model is lowered."""
        if nodes >= _MANY_NODES:
            self._crew.hire()
            if self._rough:
                self._rough.start_compiler()

    def expect_no_more(self) -> None:
        if self._rough:
            self._rough.start_offered(FEWEST_SOURCES)

    def expect_kept(self, sources: Iterable[Source]) -> None:
        """Load these while the caller reads their plan's weights."""
        wanted = tuple(sources)
        self._loading[wanted] = Threads(1, "clinfer-build").submit(find_kept, self._context, wanted)

    def hand_over(self) -> list["Child"]:
        """Idle compilers, which are then the caller's to close."""
        return (self._rough or self._crew).hand_over()

    def offer(self, text: str, exact_architecture: bool, is_general: bool, flops: int) -> None:
        """Start on a source while the rest are still written."""
        source = Source(text, exact_architecture)
        if is_general or not self._answers_early:
            self._crew.offer(source)
        if self._rough:
            if is_general:
                self._rough.offer(source, flops)
            self._rough.start_if_idle(FEWEST_SOURCES)

    def finish(
        self, sources: Sequence[Source], needed: Collection[Source], progress: Progress
    ) -> tuple[Built, int]:
        """Programs for at least the `needed` sources, and how many were compiled."""
        context, count = self._context, 0
        if loading := self._loading.pop(tuple(sources), None):
            programs = loading.result()
        else:
            programs = find_kept(context, [source for source in sources if source not in self._crew])
        missing = [source for source in sources if source not in programs]
        if self._answers_early and len(missing) >= FEWEST_SOURCES and _may_start_early(context, sources):
            missing = [source for source in missing if source in needed]
            if self._rough:
                rough, count = self._rough.finish(missing, progress)
                programs = rough | programs
        count += len(by_crew := self._crew.finish(missing, progress))
        programs |= by_crew
        missing = [source for source in missing if source not in programs]
        built, more = build_programs(context, missing, progress)
        return programs | dict(zip(missing, built, strict=True)), count + more

    def __exit__(self, *_: object) -> None:
        if self._rough:
            self._rough.close()
        self._crew.close()


def start_key(context: Context, sources: Sequence[Source]) -> str:
    return cache.cache_key(context.identity, "unfinished starts", *(source.text for source in sources))


def count_unfinished_start(key: str) -> None:
    cache.write("programs", key, [cache.read("programs", key) or b"", b"."])


def _may_start_early(context: Context, sources: Sequence[Source]) -> bool:
    if len(cache.read("programs", key := start_key(context, sources)) or b"") < _EARLY_STARTS:
        return True
    cache.remove("programs", key)
    return False
