"""The sources' threads, which decode and upload, and the short queues between them and the device."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.vision.preprocessing.preprocess import Staged
from clinfer.vision.sources.base import Item, Problem, Source
from clinfer.vision.streaming.statistics import Tally
from clinfer.vision.streaming.task import Task

_READ_AHEAD = 2  # frames of a file; of a live source only the newest is kept
_PARTING_SECONDS = 1.0  # how long to wait for a thread that may be stuck in a read


@dataclass(frozen=True)
class Job:
    source: Source
    index: int
    item: Item
    arrived: float
    task: Task
    payload: Staged | dict[str, Any]
    queued: float

    def discard(self) -> None:
        if isinstance(self.payload, Staged) and self.task.prepare is not None:
            self.task.prepare.uploader.release(self.payload.uploaded)


@dataclass(frozen=True)
class Trouble:
    source: Source
    index: int
    problem: Problem


Stager = Callable[[Item], tuple[Task, Staged | dict[str, Any]]]


class _Queue(deque[Job]):
    """One source's. Each has its own signal, so that a frame taken wakes only the thread that can go on."""

    def __init__(self, lock: threading.Lock) -> None:
        super().__init__()
        self.has_room = threading.Condition(lock)


class Intake:
    def __init__(
        self, sources: Sequence[Source], stage: Stager, fps: float | None, tally: Tally, stop: threading.Event
    ) -> None:
        self._stage, self._fps, self._tally, self._stop = stage, fps, tally, stop
        self._lock = threading.Lock()
        self._has_news = threading.Condition(self._lock)
        self._queues = [_Queue(self._lock) for _ in sources]
        self._turns: deque[_Queue] = deque()  # the queues that hold a job, longest unserved first
        self._troubles: deque[Trouble] = deque()
        self._running = len(sources)
        self.failure: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._work, args=pair, name="clinfer-source", daemon=True)
            for pair in zip(sources, self._queues, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_exhausted(self) -> bool:
        with self._lock:
            return not (self._turns or self._troubles) and (not self._running or self.failure is not None)

    def take(self, patience: float) -> Job | Trouble | None:
        with self._lock:
            if patience and self._running and not (self._turns or self._troubles):
                self._has_news.wait(patience)
            if self._troubles:
                return self._troubles.popleft()
            if not self._turns:
                return None
            queue = self._turns.popleft()
            job = queue.popleft()
            if queue:
                self._turns.append(queue)
            queue.has_room.notify()
            return job

    def close(self) -> None:
        self._stop.set()
        with self._lock:
            for queue in self._queues:
                queue.has_room.notify()
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self, source: Source, queue: _Queue) -> None:
        try:
            with contextlib.closing(source.read(self._stop)) as items:  # type: ignore[type-var]
                self._pump(source, items, queue)
        except BaseException as error:  # raised again on the caller's thread
            self.failure = self.failure or error
        finally:
            with self._lock:
                self._running -= 1
                self._has_news.notify()

    def _pump(self, source: Source, items: Any, queue: _Queue) -> None:
        index, thinner, asked = 0, _Thinner(self._fps), time.perf_counter()
        for item in items:
            arrived = time.perf_counter()
            if self._stop.is_set():
                return
            if isinstance(item, Problem):
                self._report(Trouble(source, index, item))
                index += item.kind == "corrupt"
                continue
            if not source.is_live:  # a live read is mostly the wait for the next frame
                self._tally.time("decode", arrived - asked)
            if thinner.admits(arrived if source.is_live else item.time, self._stop):
                self._offer(source, index, item, queue)
            else:
                self._tally.count("thinned")
            if self._stop.is_set() or self.failure is not None:
                return
            index, asked = index + 1, time.perf_counter()

    def _offer(self, source: Source, index: int, item: Item, queue: _Queue) -> None:
        arrived = time.perf_counter()
        task, payload = self._stage(item)
        job = Job(source, index, item, arrived, task, payload, time.perf_counter())
        self._tally.time("upload", job.queued - arrived)
        with self._lock:
            if not queue:
                self._turns.append(queue)
            stale = queue.popleft() if source.is_live and queue else None
            queue.append(job)
            self._has_news.notify()
            while len(queue) >= _READ_AHEAD and not self._stop.is_set():
                queue.has_room.wait()
        if stale is not None:
            stale.discard()
            self._tally.count("dropped")

    def _report(self, trouble: Trouble) -> None:
        self._tally.count(trouble.problem.kind)
        with self._lock:
            self._troubles.append(trouble)
            self._has_news.notify()


class _Thinner:
    """Holds a source to a frame rate: by skipping where frames have times, by waiting where they don't."""

    def __init__(self, fps: float | None) -> None:
        self._period = 1 / fps if fps else 0.0
        self._due: float | None = None

    def admits(self, moment: float | None, stop: threading.Event) -> bool:
        if not self._period:
            return True
        if moment is None:
            stop.wait(0 if self._due is None else self._due - time.monotonic())
            self._due = max((self._due or 0) + self._period, time.monotonic() + self._period / 2)
            return True
        if self._due is None or not -2 * self._period < moment - self._due < self._period:
            self._due = moment  # the start, a gap, or a clock that was set back
        if moment < self._due - self._period / 50:  # containers round their times
            return False
        self._due += self._period
        return True
