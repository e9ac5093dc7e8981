"""The least building that a first result needs: the kernels that serve every size, rough if that pays."""

import contextlib
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from clinfer.child import Child
from clinfer.device import binaries, cache
from clinfer.device.binaries import BuildError
from clinfer.device.capabilities import Capabilities
from clinfer.device.context import Context
from clinfer.device.crew import Crew
from clinfer.device.programs import Built, Progress, build_programs, find_kept
from clinfer.device.quirks import quirks_of
from clinfer.device.sources import Batch, Source, in_batches

FEWEST_SOURCES = 6  # fewer are built in about the time that a compiler takes to start
_FEWEST_A_BATCH, _MOST_A_BATCH = 14, 80  # what its kernels have in common takes as long as a dozen of them
_MANY_NODES = 40
_MANY_FLOPS = 2 << 30  # for one rough kernel, they take longer than it would to optimise it
_BUILDERS = 2  # one stores while the other compiles; more would only wait for the driver's lock
_EARLY_STARTS = 2  # a program that has twice ended before its kernels were built always will


class EarlyBuilds(contextlib.AbstractContextManager["EarlyBuilds"]):
    def __init__(self, context: Context, capabilities: Capabilities, answers_early: bool) -> None:
        """Unless it `answers_early`, every kernel is built, and in full."""
        self._context, self._answers_early, self._crew = context, answers_early, Crew(context)
        self._is_rough = (
            answers_early
            and capabilities.family == "cpu"
            and any(quirk.builds_roughly for quirk in quirks_of(context.listing))
        )
        self._pool = ThreadPoolExecutor(_BUILDERS, "clinfer-build")
        self._offered: set[Source] = set()
        self._heavy: set[Source] = set()
        self._unstarted: list[Source] = []
        self._started: dict[Batch, Future[Built]] = {}

    def expect(self, nodes: int) -> None:
        """Compilers take long to start, and can do so while the model is lowered."""
        if nodes >= _MANY_NODES:
            self._crew.hire()
            if self._is_rough:
                self._pool.submit(binaries.build_uncached, self._context, "__kernel void nothing() {}")

    def expect_no_more(self) -> None:
        if self._started or len(self._unstarted) >= FEWEST_SOURCES:
            self._start_unstarted()

    def hand_over(self) -> list[Child]:
        """Idle compilers, which are then the caller's to close."""
        return self._crew.hand_over()

    def offer(self, text: str, exact_architecture: bool, is_general: bool, flops: int) -> None:
        """Start on a source while the rest are still written."""
        source = Source(text, exact_architecture)
        if is_general or not self._answers_early:
            self._crew.offer(source)
        if not (self._is_rough and is_general and source.can_join) or source in self._offered:
            return
        self._offered.add(source)
        if flops >= _MANY_FLOPS:
            self._heavy.add(source)
        if not any(binaries.is_kept(self._context, source, rough=rough) for rough in (False, True)):
            self._unstarted.append(source)
        if len(self._unstarted) >= _FEWEST_A_BATCH and all(
            future.done() for future in self._started.values()
        ):
            self._start_unstarted()

    def finish(
        self, sources: Sequence[Source], needed: Collection[Source], progress: Progress
    ) -> tuple[Built, int]:
        """Programs for at least the `needed` sources, and how many were compiled."""
        context, count = self._context, 0
        programs = find_kept(context, [source for source in sources if source not in self._crew])
        missing = [source for source in sources if source not in programs]
        if self._answers_early and len(missing) >= FEWEST_SOURCES and _may_start_early(context, sources):
            missing = [source for source in missing if source in needed]
            if self._is_rough:
                rough, count = self._build_roughly(
                    [source for source in missing if source.can_join], progress
                )
                programs = rough | programs
        count += len(by_crew := self._crew.finish(missing, progress))
        programs |= by_crew
        missing = [source for source in missing if source not in programs]
        built, more = build_programs(context, missing, progress)
        return programs | dict(zip(missing, built, strict=True)), count + more

    def _build_roughly(self, sources: Sequence[Source], progress: Progress) -> tuple[Built, int]:
        """What the driver refuses is left out, for an ordinary build to explain."""
        started = {source for batch in self._started for source in batch}
        kept = find_kept(self._context, [source for source in sources if source not in started], rough=True)
        rest, built = [source for source in sources if source not in started and source not in kept], Built()
        self._start_all(rest)
        for future in self._started.values():
            progress(len(built), len(started) + len(rest))
            with contextlib.suppress(BuildError):
                built |= future.result()
        return kept | built, len(built)

    def _start_unstarted(self) -> None:
        self._start_all(self._unstarted)
        self._unstarted = []

    def _start_all(self, sources: Sequence[Source]) -> None:
        for batch in in_batches(sources, -(-len(sources) // _MOST_A_BATCH)):
            self._start(batch)

    def _start(self, batch: Batch) -> None:
        for is_heavy in (False, True):
            if part := tuple(source for source in batch if (source in self._heavy) == is_heavy):
                self._started[part] = self._pool.submit(
                    binaries.compile_here, self._context, part, rough=True, optimised=is_heavy
                )

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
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
