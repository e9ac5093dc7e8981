"""Prepare contenders many at a time, then time them in turns on an otherwise idle machine."""

import itertools
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.catalog import MODELS, Case
from benchmarks.contenders import Contender, Measurement, Settings
from benchmarks.files import is_trained, model_path
from benchmarks.worker import Worker, WorkerFailure

MAX_ERROR = 1e-4  # fp32, of the largest output
MIN_COSINE = 0.999
MIN_CHAT_COSINE = 0.995  # to the answer with unrounded activations
MIN_LITERT_COSINE = 0.997
MAX_LENGTH_ERROR = 0.02  # of a quantised model's output, since a cosine is blind to a wrong scale
DYNAMIC_COSINE_MARGIN = 0.002
STATIC_LOSS_FACTOR = 1.5

Outputs = list[tuple[tuple[int, ...], np.ndarray]]

_TORCH = (
    "compile",
    "eager",
    "cuda-graph",
    "cublas",
    "copy",
)  # need no ONNX file; the slowest to prepare first
_NO_OUTPUTS = ("copy", "bare-python", "bare-opencl")
_FEW_THREADS = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "3"}


class Harness:
    def __init__(self, settings: Settings, jobs: int, timeout: float) -> None:
        self._settings = settings
        self._jobs = jobs
        self._timeout = timeout
        self._began = time.monotonic()
        self._deadline = 0.0
        self._started: list[Worker] = []
        self._workers: dict[Contender, Worker] = {}
        self._failures: dict[Contender, str] = {}
        self._files: dict[Path, Future[None]] = {}
        self._references: dict[Contender, Future[Outputs]] = {}

    def make_files(self, cases: Iterable[Case]) -> list[Path]:
        self._deadline = float("inf")
        with ThreadPoolExecutor(self._jobs) as pool:
            self._submit_files(pool, cases)
        for future in self._files.values():
            future.result()
        return list(self._files)

    def prepare(self, contenders: Iterable[Contender]) -> None:
        """Export, compile and run once. What isn't ready in time is given up, and the rest goes on."""
        unique = list(dict.fromkeys(contenders))
        groups = defaultdict(list)
        for contender in unique:
            groups[contender.process].append(contender)
        checked = [contender.case for contender in unique if contender.engine not in _NO_OUTPUTS]
        self._deadline = time.monotonic() + self._timeout
        # A job waits only for jobs that were submitted before it, so the pool can't lock up.
        pool = ThreadPoolExecutor(self._jobs)
        try:
            jobs = [
                pool.submit(self._start, group) for group in groups.values() if group[0].engine == "compile"
            ]
            self._submit_files(pool, checked)
            others = [group for group in groups.values() if group[0].engine != "compile"]
            for group in sorted(others, key=lambda group: group[0].engine not in _TORCH):
                jobs.append(pool.submit(self._start, group))
            for judge in itertools.chain(*map(_judges, checked)):
                if judge not in self._references:
                    self._references[judge] = pool.submit(self._reference, judge)
            for job in jobs:
                job.result()
            pool.shutdown()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def measure(
        self, contenders: dict[str, Contender], rounds: int, seconds: float
    ) -> dict[str, Measurement]:
        results = {name: Measurement(failure=self._failures.get(one, "")) for name, one in contenders.items()}
        samples: dict[str, list[float]] = defaultdict(list)
        cpu_ms: dict[str, float] = defaultdict(float)
        # Alternating turns spread a drift in clocks or load over all sides.
        for round_number in range(1, rounds + 1):
            for name, contender in contenders.items():
                result = results[name]
                if result.failure:
                    continue
                try:
                    times, used = self._workers[contender].ask(self._timeout, "take_turn", contender, seconds)
                    samples[name] += times
                    result.turns_ms.append(statistics.median(times))
                    cpu_ms[name] += used
                    if round_number == rounds:
                        self._finish(contender, result)
                        result.calls = len(samples[name])
                        result.ms = statistics.median(samples[name])
                        result.cpu_ms = cpu_ms[name] / result.calls
                except WorkerFailure as failure:
                    result.failure = str(failure)
        return results

    def close(self) -> None:
        self._deadline = 0.0
        while self._started:
            self._started.pop().close()
        self._workers.clear()

    def _finish(self, contender: Contender, result: Measurement) -> None:
        worker = self._workers[contender]
        outputs = worker.ask(self._timeout, "outputs", contender)
        result.facts = worker.ask(self._timeout, "facts", contender)
        if contender.engine in _NO_OUTPUTS:
            return
        result.facts["trained"] = is_trained(model_path(contender.case, self._settings.folder))
        try:
            references = [self._references[judge].result() for judge in _judges(contender.case)]
        except WorkerFailure as failure:
            result.facts["unchecked"] = str(failure)
            return
        check(contender, result, outputs, *references)

    def _submit_files(self, pool: ThreadPoolExecutor, cases: Iterable[Case]) -> None:
        cases = list(cases)
        if sources := [case.source for case in cases if case.source]:
            self._submit_files(pool, sources)
        for case in cases:
            path = model_path(case, self._settings.folder)
            if path not in self._files:
                self._files[path] = pool.submit(self._make_file, case, path)

    def _make_file(self, case: Case, path: Path) -> None:
        if path.exists():
            return
        if case.source:
            self._files[model_path(case.source, self._settings.folder)].result()
        worker = self._new_worker(_FEW_THREADS)
        try:
            worker.ask(self._time_left(), "make_file", case, self._settings.folder, self._settings.offline)
        finally:
            worker.close()
        self._say(f"made {path.name}")

    def _reference(self, contender: Contender) -> Outputs:
        self._wait_for_file(contender)
        worker = self._new_worker({})
        try:
            worker.ask(self._time_left(), "prepare", contender, self._settings)
            return worker.ask(self._timeout, "outputs", contender)
        finally:
            worker.close()

    def _start(self, group: Sequence[Contender]) -> None:
        worker = None
        for contender in group:
            try:
                self._wait_for_file(contender)
                if contender.warm:
                    filler = self._new_worker({}, contender.cores)
                    filler.ask(self._time_left(), "prepare", contender, self._settings)
                    filler.close()
                on_cuda = contender.engine in _TORCH and self._settings.torch_device == "cuda"
                environment = _FEW_THREADS if on_cuda else {}
                if contender.source:
                    environment = {"PYTHONPATH": os.pathsep.join([contender.source, *sys.path])}
                worker = worker or self._new_worker(environment, contender.cores)
                worker.ask(self._time_left(), "prepare", contender, self._settings)
                self._workers[contender] = worker
                self._failures.pop(contender, None)
                self._say(f"ready: {contender.engine} {contender.precision} {contender.case}")
            except WorkerFailure as failure:
                self._failures[contender] = str(failure)
                self._say(f"FAILED: {contender.engine} {contender.precision} {contender.case}")

    def _wait_for_file(self, contender: Contender) -> None:
        if contender.engine not in (*_TORCH, *_NO_OUTPUTS):
            self._files[model_path(contender.case, self._settings.folder)].result()

    def _new_worker(self, environment: dict[str, str], cores: int = 0) -> Worker:
        if self._time_left() <= 0:
            raise WorkerFailure("there was no time left to prepare it (see --timeout)")
        self._started.append(worker := Worker(self._settings, environment, cores))
        return worker

    def _time_left(self) -> float:
        return min(self._deadline - time.monotonic(), 3600)

    def _say(self, text: str) -> None:
        sys.stderr.write(f"[{time.monotonic() - self._began:4.0f} s] {text}\n")


def _judges(case: Case) -> list[Contender]:
    """Those whose outputs `check` takes, in its order."""
    judges = [Contender("reference", case)]
    if case.source and case.scheme in ("dynamic", "qdq", "qoperator"):
        judges.append(Contender("reference", case.source))
    return judges + [Contender("onnxruntime", case)] * (case.scheme == "dynamic")


def check(
    contender: Contender,
    result: Measurement,
    outputs: Outputs,
    expected: Outputs,
    unquantised: Outputs | None = None,
    optimised: Outputs | None = None,
) -> None:
    """Fills in whether the outputs are right.

    In 8 bits one rounding that falls the other way leads to others, and ONNX Runtime differs from itself by
    more than the usual bound. There the measure is how much each side loses beside the float model.
    """
    case = contender.case
    result.error, result.cosine = compare(outputs, expected)
    if not case.scheme:
        result.correct = result.cosine >= MIN_COSINE if contender.rounds_values else result.error <= MAX_ERROR
        return
    if unquantised:
        ours, theirs = compare(outputs, unquantised)[1], compare(expected, unquantised)[1]
        if optimised:  # ONNX Runtime has two answers, which for MiniLM are further apart than the margin
            theirs = min(theirs, compare(optimised, unquantised)[1], key=lambda cosine: abs(cosine - ours))
        result.facts |= {"float_cosine": ours, "reference_float_cosine": theirs}
        if case.scheme == "dynamic":
            close = abs(ours - theirs) <= DYNAMIC_COSINE_MARGIN
        else:
            close = 1 - ours <= STATIC_LOSS_FACTOR * (1 - theirs)
    elif MODELS[case.model].origin == "builder":
        close = result.cosine >= MIN_CHAT_COSINE
    else:
        close = result.cosine >= (MIN_LITERT_COSINE if case.scheme == "tflite" else MIN_COSINE)
    result.correct = result.cosine > 0 and close and _length_error(outputs, expected) <= MAX_LENGTH_ERROR


def _length_error(outputs: Outputs, expected: Outputs) -> float:
    ours, theirs = (
        np.array([np.linalg.norm(values.astype(np.float64)) for _, values in side])
        for side in (outputs, expected)
    )
    return float(np.abs(ours / theirs - 1).max())


def compare(outputs: Outputs, expected: Outputs) -> tuple[float, float]:
    """The worst relative error and the worst cosine similarity. A wrong shape or a NaN fails both."""
    wrong = (sys.float_info.max, -1.0)
    if not outputs or [shape for shape, _ in outputs] != [shape for shape, _ in expected]:
        return wrong
    errors, cosines = [], []
    for (_, values), (_, reference) in zip(outputs, expected, strict=True):
        ours, theirs = values.astype(np.float64), reference.astype(np.float64)
        if not (np.isfinite(ours).all() and np.isfinite(theirs).all() and ours.any() and theirs.any()):
            return wrong
        errors.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
        cosines.append((ours * theirs).sum() / np.sqrt(np.square(ours).sum() * np.square(theirs).sum()))
    return float(max(errors)), float(min(cosines))
