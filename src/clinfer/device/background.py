"""The fastest programs, built in child processes while earlier ones serve."""

import atexit
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clinfer.device.compilers import Compilers
from clinfer.device.context import Context
from clinfer.device.early import count_unfinished_start, start_key
from clinfer.device.probe.vendor import DriverError
from clinfer.device.programs import Built, batches_of, compile_in_child, find_kept, most_processes
from clinfer.device.sources import Batch, Program, Source
from clinfer.device.turns import turn
from clinfer.host import release_free_memory, usable_cores

if TYPE_CHECKING:
    from clinfer.child import Child

_log = logging.getLogger("clinfer.engine")
# On a CPU, a program that keeps the cores busy would otherwise starve what is to speed it up.
_NICENESS, _NICENESS_ON_CPU = 10, 1
_MOST_PROCESSES, _MOST_PROCESSES_ON_CPU = 8, 4
_HEAD_START, _RUNS_ALONE = 0.5, 1  # seconds in which so many runs have the cores to themselves
_LONGEST_TURN = 60  # seconds to wait for another program's compiler

Job = tuple[Context, Batch, Future[Built]]


class _Builder:
    """Shared by a device's models. A lane is a thread with a child process, and ends with the work."""

    def __init__(self) -> None:
        self.is_awaited, self.busy_cores = threading.Event(), 0
        self.crashed: set[Source] = set()
        self._unfinished: dict[str, set[Source]] = {}  # by the key of a plan that started early
        self._lock = threading.Lock()
        self._waiting: deque[Job] = deque()
        self._asked: dict[tuple[Context, Source], Future[Built]] = {}
        self._lanes: dict[int, tuple[threading.Thread, Compilers]] = {}
        self._is_closed = False

    def submit(
        self, context: Context, sources: Sequence[Source], key: str, spare: list["Child"]
    ) -> set[Future[Built]]:
        """It takes the `spare` compilers that it has lanes for out of their list."""
        niceness, most = _NICENESS, _MOST_PROCESSES
        if context.listing.kind == "cpu":  # the runs need cores too, and each compiler much memory
            niceness, most = _NICENESS_ON_CPU, min(-(-usable_cores() // 2), _MOST_PROCESSES_ON_CPU)
        with self._lock:
            if self._is_closed:
                return set()
            self._unfinished[key] = set(sources)
            for batch in batches_of(
                context, [item for item in sources if (context, item) not in self._asked]
            ):
                self._waiting.append((context, batch, outcome := Future[Built]()))
                self._asked |= {(context, source): outcome for source in batch}
            wanted = min(most_processes(context) or 1, most, len(self._lanes) + len(self._waiting))
            numbers = sorted({*range(wanted)} - self._lanes.keys())
            for place, number in enumerate(numbers):
                # Those that go unused end with their lane too, since ending one holds up NVIDIA's driver.
                taken = [spare.pop() for _ in range(-(-len(spare) // (len(numbers) - place)))]
                compilers = Compilers(context.library, context.listing, niceness, taken)
                lane = threading.Thread(
                    None, self._work, "clinfer-background", [number, compilers], daemon=True
                )
                lane.start()
                self._lanes[number] = lane, compilers
            return {self._asked[context, source] for source in sources}

    def hurry(self, outcomes: Collection[Future[Built]]) -> None:
        with self._lock:
            self._waiting = deque(sorted(self._waiting, key=lambda job: job[2] not in outcomes))
        self.is_awaited.set()

    def close(self) -> None:
        with self._lock:
            self._is_closed, lanes = True, [*self._lanes.values()]
            while self._waiting:
                self._waiting.pop()[2].set_result({})
        self.is_awaited.set()
        for _, compilers in lanes:
            compilers.close()
        for lane, _ in lanes:
            lane.join(2)  # it may be storing or loading what has just been built
        for key, sources in [*self._unfinished.items()]:
            if sources:
                count_unfinished_start(key)

    def _work(self, number: int, compilers: Compilers) -> None:
        self.is_awaited.wait(_HEAD_START)
        self.busy_cores = len(self._lanes)
        # Many programs that each start several compilers stall NVIDIA's driver, and would repeat their work.
        with turn(f"builder-{number}", _LONGEST_TURN, lambda: bool(self._waiting)), compilers:
            while job := self._next(number):
                context, batch, outcome = job
                release_free_memory()
                try:
                    built = find_kept(context, batch)
                    built |= self._build(
                        context, compilers, tuple(item for item in batch if item not in built)
                    )
                except Exception as error:  # nobody may be left waiting
                    _log.warning("Slower kernels stay in use on %s: %r", context.listing.name, error)
                    built = {}
                with self._lock:
                    for source in batch:
                        del self._asked[context, source]
                    for sources in self._unfinished.values():
                        sources.difference_update(built)
                outcome.set_result(built)

    def _next(self, number: int) -> Job | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            del self._lanes[number]
            self.busy_cores = min(self.busy_cores, len(self._lanes))
            return None

    def _build(self, context: Context, compilers: Compilers, batch: Batch) -> Built:
        if not batch:
            return {}
        why = "the driver refused a faster one, or no process could be started"
        try:
            if programs := compile_in_child(context, compilers, batch):
                return programs
        except DriverError as error:
            why = str(error)
            self.crashed.update(batch * (len(batch) == 1))
        if self._is_closed:
            return {}
        if len(batch) == 1:
            _log.warning("Slower kernels stay in use on %s: %s.", context.listing.name, why)
            return {}
        alone = [self._build(context, compilers, (source,)) for source in batch]
        return {source: program for built in alone for source, program in built.items()}


_builders: dict[tuple[str, int], _Builder] = {}  # by a device's identity and place
os.register_at_fork(after_in_child=_builders.clear)  # or its exit would end the parent's compilers


@atexit.register
def _close_builders() -> None:
    for builder in [*_builders.values()]:
        builder.close()


class Upgrade:
    """The programs that one plan is waiting for, out of all its `sources`."""

    def __init__(
        self, context: Context, sources: Sequence[Source], due: Sequence[Source], spare: list["Child"]
    ) -> None:
        self._builder = _builders.setdefault((context.identity, context.listing.device_index), _Builder())
        self._outcomes = self._builder.submit(context, due, start_key(context, sources), spare)
        self._due, self._runs = due, 0
        for child in spare:
            child.close()

    @property
    def is_over(self) -> bool:
        return not self._outcomes

    @property
    def has_crashed(self) -> bool:
        return not self._builder.crashed.isdisjoint(self._due)

    @property
    def busy_cores(self) -> int:
        return 0 if all(outcome.done() for outcome in self._outcomes) else self._builder.busy_cores

    def when_built(self, tell: Callable[[list[Program]], object]) -> None:
        """As each batch ends, `tell` gets all so far."""
        outcomes = self._outcomes

        def tell_all(_: object) -> None:
            tell([program for item in outcomes if item.done() for program in item.result().values()])

        for outcome in outcomes:
            outcome.add_done_callback(tell_all)

    def wait(self) -> None:
        self._builder.hurry(self._outcomes)
        for outcome in self._outcomes:
            outcome.result()

    @contextmanager
    def taking(self) -> Iterator[Built]:
        """Those that are new, before each run. After an interrupt they are given again."""
        self._runs += 1
        if self._runs > _RUNS_ALONE:
            self._builder.is_awaited.set()
        ready = {outcome for outcome in self._outcomes if outcome.done()}
        yield {source: program for outcome in ready for source, program in outcome.result().items()}
        self._outcomes = self._outcomes - ready
