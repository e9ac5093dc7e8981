"""Sends requests and times them. Latency counts from when a request was due, not from when it left."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clinfer.errors import ClinferError

_SPIN_SECONDS = 200e-6  # a sleep ends late by about this much, which would count as latency
_LEAST_GRACE_SECONDS = 5.0


class RequestFailed(ClinferError):
    """A server refused or dropped one request. The run goes on."""


@dataclass(frozen=True, eq=False)
class Schedule:
    seconds: float
    order: np.ndarray  # the sample of each request, repeated as needed
    arrivals: np.ndarray | None = None
    concurrency: int | None = None  # without arrivals: clients that each send when their answer comes


@dataclass
class Measurement:
    latencies: list[float] = field(default_factory=list)  # in order of sending; a lower bound if unanswered
    answered: int = 0
    refused: int = 0
    unanswered: int = 0
    first_error: str | None = None
    window: float = 0.0
    elapsed: float = 0.0  # the window, or longer if answers were still due
    cpu_seconds: float = 0.0
    round_rates: list[float] = field(default_factory=list)  # answers a second, in each of its parts

    @property
    def requests(self) -> int:
        return self.answered + self.refused + self.unanswered


def merge(parts: Sequence[Measurement]) -> Measurement:
    counted = ("answered", "refused", "unanswered", "window", "elapsed", "cpu_seconds")
    return Measurement(
        latencies=[latency for part in parts for latency in part.latencies],
        round_rates=[part.answered / part.elapsed for part in parts],
        first_error=next((part.first_error for part in parts if part.first_error), None),
        **{name: sum(getattr(part, name) for part in parts) for name in counted},
    )


def run_load(send: Callable[[int], object], schedule: Schedule, lanes: int, clock: Any = time) -> Measurement:
    """`send` takes a sample's number. At most `lanes` requests are under way; the others wait their turn."""
    run = _Run(send, schedule, clock, spin=_SPIN_SECONDS if lanes == 1 else 0.0)
    helpers = [threading.Thread(target=run.lane, daemon=True) for _ in range(lanes - 1)]
    for helper in helpers:
        helper.start()
    cpu_before = time.process_time()
    run.begin()
    run.lane()
    for helper in helpers:
        helper.join()
    if run.crash:
        raise run.crash
    result = run.result
    result.elapsed = max(schedule.seconds, clock.perf_counter() - run.start)
    result.cpu_seconds = max(0.0, time.process_time() - cpu_before - run.spun)
    result.latencies = [latency for _, latency in sorted(run.timed)]
    return result


class _Run:
    def __init__(self, send: Callable[[int], object], schedule: Schedule, clock: Any, spin: float) -> None:
        self._send, self._schedule, self._clock, self._spin = send, schedule, clock, spin
        self._order = schedule.order.tolist()
        self._due = deque(
            [0.0] * (schedule.concurrency or 1) if schedule.arrivals is None else schedule.arrivals.tolist()
        )
        self._give_up_at = schedule.seconds + max(schedule.seconds, _LEAST_GRACE_SECONDS)
        self._sent = 0
        self._lock, self._begun = threading.Lock(), threading.Event()
        self.start = self.spun = 0.0
        self.timed: list[tuple[int, float]] = []
        self.result = Measurement(window=schedule.seconds)
        self.crash: Exception | None = None

    def begin(self) -> None:
        self.start = self._clock.perf_counter()
        self._begun.set()

    def lane(self) -> None:
        self._begun.wait()
        try:
            while True:
                with self._lock:
                    if not self._due or self.crash:
                        return
                    number, due = self._sent, self._due.popleft()
                    self._sent += 1
                self._request(number, due)
        except Exception as error:
            self.crash = error

    def _now(self) -> float:
        return self._clock.perf_counter() - self.start

    def _request(self, number: int, due: float) -> None:
        self._wait_until(due)
        problem: Exception | None = None
        try:
            if self._now() > self._give_up_at:
                raise TimeoutError("The backlog outlasted the run.")
            self._send(self._order[number % len(self._order)])
        except (RequestFailed, TimeoutError) as error:
            problem = error
        finished = self._now()
        with self._lock:
            if problem is None:
                self.result.answered += 1
            elif isinstance(problem, TimeoutError):
                self.result.unanswered += 1
            else:
                self.result.refused += 1
            if not isinstance(problem, RequestFailed):  # a quick refusal must not improve the percentiles
                self.timed.append((number, finished - due))
            if problem and not self.result.first_error:
                self.result.first_error = str(problem)
            if self._schedule.arrivals is None and finished < self._schedule.seconds:
                self._due.append(finished)

    def _wait_until(self, due: float) -> None:
        if (left := due - self._now()) <= 0:
            return
        if left > self._spin:
            self._clock.sleep(left - self._spin)
        spin_began = time.thread_time()
        while self._now() < due:
            pass
        self.spun += time.thread_time() - spin_began
