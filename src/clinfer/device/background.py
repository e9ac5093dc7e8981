"""The fastest programs, built in child processes while earlier ones serve."""

import atexit
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from clinfer.device import binaries
from clinfer.device.compilers import Compilers
from clinfer.device.context import Context
from clinfer.device.probe.vendor import DriverError
from clinfer.device.programs import Built, batches_of, most_processes
from clinfer.device.sources import Batch, Source, joined

_log = logging.getLogger("clinfer.engine")
# On a CPU, a program that keeps the cores busy would otherwise starve what is to speed it up.
_NICENESS, _NICENESS_ON_CPU = 10, 1
_MOST_PROCESSES = 4
_HEAD_START = 0.5  # seconds in which the first run has the cores to itself

Job = tuple[Context, Batch, Future[Built]]


class _Builder:
    """Shared by a device's models. A lane is a thread with a child process, and ends with the work."""

    def __init__(self) -> None:
        self.is_awaited, self.busy_cores = threading.Event(), 0
        self._lock = threading.Lock()
        self._waiting: deque[Job] = deque()
        self._asked: dict[tuple[Context, Source], Future[Built]] = {}
        self._lanes: dict[threading.Thread, Compilers] = {}
        self._is_closed = False

    def submit(self, context: Context, sources: Sequence[Source]) -> set[Future[Built]]:
        niceness = _NICENESS_ON_CPU if context.listing.kind == "cpu" else _NICENESS
        with self._lock:
            for batch in batches_of(
                context, [item for item in sources if (context, item) not in self._asked]
            ):
                self._waiting.append((context, batch, outcome := Future[Built]()))
                self._asked |= {(context, source): outcome for source in batch}
            wanted = min(most_processes(context) or 1, _MOST_PROCESSES, len(self._lanes) + len(self._waiting))
            while len(self._lanes) < wanted:
                compilers = Compilers(context.library, context.listing, niceness)
                lane = threading.Thread(None, self._work, "clinfer-background", [compilers], daemon=True)
                lane.start()
                self._lanes[lane] = compilers
            return {self._asked[context, source] for source in sources}

    def close(self) -> None:
        with self._lock:
            self._is_closed, lanes = True, dict(self._lanes)
        self.is_awaited.set()
        for compilers in lanes.values():
            compilers.close()
        for lane in lanes:
            lane.join(2)  # it may be storing or loading what has just been built

    def _work(self, compilers: Compilers) -> None:
        self.is_awaited.wait(_HEAD_START)
        self.busy_cores = len(self._lanes)
        while job := self._next(compilers):
            context, batch, outcome = job
            try:
                built = self._build(context, compilers, batch)
            except Exception as error:  # nobody may be left waiting
                _log.warning("Slower kernels stay in use on %s: %r", context.listing.name, error)
                built = {}
            with self._lock:
                for source in batch:
                    del self._asked[context, source]
            outcome.set_result(built)

    def _next(self, compilers: Compilers) -> Job | None:
        with self._lock:
            if self._waiting and not self._is_closed:
                return self._waiting.popleft()
            del self._lanes[threading.current_thread()]
            self.busy_cores = min(self.busy_cores, len(self._lanes))
        compilers.close()
        return None

    def _build(self, context: Context, compilers: Compilers, batch: Batch) -> Built:
        source, why = joined(batch), "the driver refused a faster one, or no process could be started"
        try:
            binary = compilers.compile(source.text, context.language, source.exact_architecture)
            if binary and (programs := binaries.load(context, batch, binary)):
                binaries.keep(context, batch, binary)
                return programs
        except DriverError as error:
            why = str(error)
        if self._is_closed:
            return {}
        if len(batch) == 1:
            _log.warning("A slower kernel stays in use on %s: %s.", context.listing.name, why)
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
    """The programs that one plan is waiting for."""

    def __init__(self, context: Context, sources: Sequence[Source]) -> None:
        self._builder = _builders.setdefault((context.identity, context.listing.device_index), _Builder())
        self._outcomes = self._builder.submit(context, sources)

    @property
    def is_over(self) -> bool:
        return not self._outcomes

    @property
    def busy_cores(self) -> int:
        return 0 if self.is_over else self._builder.busy_cores

    def wait(self) -> None:
        self._builder.is_awaited.set()
        for outcome in self._outcomes:
            outcome.result()

    def take(self) -> Built:
        """Those that are new since the last call."""
        ready = {outcome for outcome in self._outcomes if outcome.done()}
        self._outcomes = self._outcomes - ready
        return {source: program for outcome in ready for source, program in outcome.result().items()}
