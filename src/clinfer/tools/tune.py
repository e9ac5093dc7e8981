"""Tunes a model within a time budget. Every kernel runs in a child process, which may crash or be killed."""

import contextlib
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer import host, progress
from clinfer.child import Crashed, Isolated, TimedOut
from clinfer.compiler.tuning import results
from clinfer.compiler.tuning.candidates import Bench, Job, next_candidates, winner_of
from clinfer.compiler.tuning.journal import Journal, Verdict
from clinfer.device.cache import compiler_digest
from clinfer.device.discovery import Device
from clinfer.engine.plans import Plans, Recipe
from clinfer.engine.runs import Engine
from clinfer.engine.trial.run import after_trial
from clinfer.errors import ClinferError
from clinfer.models.sources import ModelSource, resolve_source
from clinfer.runtime import signature as signatures
from clinfer.runtime.description import Precision, as_precision
from clinfer.tools.feeds import Given, complete_inputs, read_inputs
from clinfer.tools.workbench import groups_of, open_engine

_PATIENCE = 30.0  # seconds for one candidate, on top of a hundred times its default's time
_PATIENCE_WITH_MODEL = 3600.0
_SECONDS_OF_MODEL_RUNS = 1.0
_LARGEST_BATCH = 60


@dataclass(frozen=True)
class TunedKernel:
    nodes: tuple[str, ...]
    uses: int
    default: str
    default_seconds: float
    choice: str
    seconds: float


@dataclass(frozen=True)
class Tuning:
    kernels: tuple[TunedKernel, ...]  # the costliest first
    tried: int
    recalled: int  # tried by earlier runs
    untried: int
    rejected: tuple[str, ...]
    default_seconds: float  # of the whole model
    seconds: float


def tune(
    model: Any,
    *,
    device: Any = "auto",
    precision: str | None = None,
    budget: float = 120.0,
    inputs: Sequence[str | os.PathLike[str]] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Tuning:
    """The budget is the search's. Opening the model before it, and timing it afterwards, come on top."""
    permitted = as_precision(precision)
    if not 0 <= budget < math.inf:
        raise ClinferError(f"The budget is {budget}. Give a number of seconds.")
    given = read_inputs(inputs)
    source = resolve_source(model)
    chosen = after_trial(device, source)
    open_model = functools.partial(_Model, source, chosen, permitted, given, shapes or {}, sizes or {})
    try:
        return _Search(open_model, chosen, budget).run()
    except Crashed as error:
        raise ClinferError(f"The model, with no candidate in it, {error}. Run `clinfer selftest`.") from None


class _Search:
    def __init__(self, open_model: Callable[[bool], "_Model"], device: Device, budget: float) -> None:
        self._open_model, self._device, self._budget = open_model, device, budget
        self._journal = Journal(device.fingerprint, compiler_digest())
        self._show: Callable[[], None] = lambda: None
        self._child = Isolated(lambda: self._show())
        self._ready = False
        self._deadline = math.inf
        self._pace = 2 / host.usable_cores()  # seconds a candidate, so that the last batch fits the budget
        self._jobs: list[Job] = []
        self._seconds: list[float] = []

    def run(self) -> Tuning:
        with self._child:
            self._prepare()
            self._seconds = self._child.call("time_defaults", seconds=_PATIENCE_WITH_MODEL)
            recalled = self._count_tried()
            with progress.build_progress("Tuning, seconds") as report:
                self._deadline = time.monotonic() + self._budget
                self._show = lambda: report(int(self._budget - self._left()), int(self._budget))
                while self._left() and self._try_a_batch():
                    pass
                self._show = lambda: None
            for number in range(len(self._jobs)):
                self._record(number)
            self._prepare()
            times = self._child.call("time", seconds=_PATIENCE_WITH_MODEL)
        return self._summary(recalled, *times)

    def _prepare(self) -> None:
        if not self._ready:
            shown = progress.show_without_terminal
            self._child.call(self._open_model, shown, seconds=_PATIENCE_WITH_MODEL, keep=True)
            self._jobs = self._child.call("jobs", seconds=_PATIENCE)
            self._ready = True

    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _verdicts(self, number: int) -> dict[str, Verdict]:
        job = self._jobs[number]
        known = self._journal.verdicts(job.key)
        return {choice: known[choice] for choice, _ in job.candidates if choice in known}

    def _count_tried(self) -> int:
        return sum(len(self._verdicts(number)) for number in range(len(self._jobs)))

    def _try_a_batch(self) -> bool:
        tried = [*map(self._verdicts, range(len(self._jobs)))]
        most = min(max(4 * host.usable_cores(), 12), _LARGEST_BATCH, math.ceil(self._left() / self._pace))
        batch, started = next_candidates(self._jobs, self._seconds, tried, most), time.monotonic()
        with contextlib.suppress(ClinferError):  # the guilty candidate will meet it again, alone
            self._call("build", batch, seconds=4 * _PATIENCE)
        for place, (number, choice) in enumerate(batch):
            # A batch's first is tried even when time is up, so that short runs get on too.
            if place and not self._left():
                break
            verdict: Verdict
            try:
                verdict = self._call("judge", number, choice, seconds=_PATIENCE + 100 * self._seconds[number])
            except TimedOut as error:
                verdict = f"hung: it {error}"
            except ClinferError as error:
                verdict = str(error)
            self._journal.note(self._jobs[number].key, choice, verdict)
            self._record(number)
            self._show()
        self._pace = (time.monotonic() - started) / max(len(batch), 1)
        return bool(batch)

    def _call(self, method: str, *arguments: Any, seconds: float) -> Any:
        self._prepare()
        self._ready = False  # a failure ends the child
        result = self._child.call(method, *arguments, seconds=seconds)
        self._ready = True
        return result

    def _record(self, number: int) -> None:
        """An older or imported winner stays until it has been measured against the new one."""
        job, verdicts, device = self._jobs[number], self._verdicts(number), self._device
        winner, _ = winner_of(job, verdicts)
        stored = results.load(device).get(job.description, {}).get(str(job.work), job.default)
        if winner != stored and (stored in (job.default, *verdicts) or len(verdicts) == len(job.candidates)):
            results.store(device, {job.description: {str(job.work): winner}})

    def _summary(self, recalled: int, default_seconds: float, seconds: float) -> Tuning:
        kernels, rejected = [], []
        for number, (job, taken) in enumerate(zip(self._jobs, self._seconds, strict=True)):
            verdicts = self._verdicts(number)
            winner, share = winner_of(job, verdicts)
            kernels.append(TunedKernel(job.nodes, job.uses, job.default, taken, winner, taken * share))
            rejected += [f"{choice}: {why}" for choice, why in verdicts.items() if isinstance(why, str)]
        kernels.sort(key=lambda kernel: -kernel.uses * kernel.default_seconds)
        tried, candidates = self._count_tried(), sum(len(job.candidates) for job in self._jobs)
        counts = tried - recalled, recalled, candidates - tried
        return Tuning(tuple(kernels), *counts, tuple(rejected), default_seconds, seconds)


class _Model:
    """The child's side."""

    def __init__(
        self,
        source: ModelSource,
        device: Device,
        precision: Precision | None,
        given: Sequence[Given],
        shapes: Mapping[str, Sequence[int]],
        sizes: Mapping[str, int],
        show_progress: bool,
    ) -> None:
        progress.show_without_terminal = show_progress
        self._plans = functools.partial(Plans, source, device, Recipe(precision, fallback=True))
        plans = self._plans({})
        self._ports = signatures.with_shapes(plans.description.inputs, {**plans.shapes, **shapes})
        self._feeds = complete_inputs(self._ports, given, sizes, plans.model).arrays
        self._untuned = open_engine(plans, device, self._ports)
        self._untuned.run(self._feeds)  # checks the inputs, and finds the plan that serves them
        fed = [getattr(self._feeds.get(port.name), "shape", ()) for port in self._ports]
        signature, taken = self._untuned.loader.signatures()[-1], plans.precautions
        assert isinstance(signature, tuple)
        groups = groups_of(
            plans.model(), signature, fed, plans.capabilities(taken), precision=plans.precision, taken=taken
        )
        self._bench = Bench(device, groups)
        self.build, self.judge = self._bench.build, self._bench.judge

    def jobs(self) -> list[Job]:
        return self._bench.jobs

    def time_defaults(self) -> list[float]:
        self.build((number, job.default) for number, job in enumerate(self.jobs()))
        return [*map(self._bench.default_seconds, range(len(self.jobs())))]

    def time(self) -> tuple[float, float]:
        """Untuned and tuned, by turns."""
        engines = self._untuned, open_engine(self._plans(None), self._untuned.device, self._ports)
        timers = [self._timer(engine) for engine in engines]
        rounds: list[list[float]] = []
        deadline = time.monotonic() + _SECONDS_OF_MODEL_RUNS
        while len(rounds) < 5 or time.monotonic() < deadline:
            rounds.append([timer() for timer in timers])
        untuned, tuned = map(statistics.median, zip(*rounds, strict=True))
        return untuned, tuned

    def _timer(self, engine: Engine) -> Callable[[], float]:
        engine.run(self._feeds)
        resident = {
            port.name: item if port.dtype == "object" else engine.link.upload(item)
            for port, item in zip(*engine.check_inputs(self._feeds), strict=True)
        }

        def timer() -> float:
            started = time.perf_counter()
            engine.start(resident)
            engine.link.wait()
            return time.perf_counter() - started

        return timer
