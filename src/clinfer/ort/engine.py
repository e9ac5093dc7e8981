"""The engine behind a session. The first run in each process opens it, so a session survives a fork."""

import functools
import logging
import os
import statistics
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from clinfer.device.discovery import select_device
from clinfer.device.loading import check_process
from clinfer.engine.plans import Plans, Recipe
from clinfer.engine.reading import Reading
from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.models.sources import ModelSource
from clinfer.ort import real
from clinfer.ort.helper import HelperSession
from clinfer.ort.rules import VARIABLE, Placement
from clinfer.runtime.description import as_precision

_TRIAL_RUNS = 3, 30  # at least, at most
_TRIAL_SECONDS = 0.3

log = logging.getLogger("clinfer.ort")
if VARIABLE in os.environ:  # the launcher's user wants to see it, whatever the program does about logging
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("clinfer.ort: %(message)s"))
    log.addHandler(_handler)
    log.setLevel(logging.INFO)
    log.propagate = False

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
_inherited: list[Any] = []  # releasing a parent's OpenCL objects would call its dead driver


def _after_fork() -> None:
    for engine in _engines:
        engine._lock = threading.Lock()
        if not engine.is_onnxruntime:
            _inherited.append(engine._session)
            engine._session = None


os.register_at_fork(after_in_child=_after_fork)


class Engine:
    def __init__(
        self,
        source: ModelSource,
        placement: Placement,
        fixed_sizes: Mapping[Any, int],
        open_onnxruntime: Callable[[Any], Any],
        threads: int | None,
    ) -> None:
        self._source, self._threads = source, threads
        self._placement = placement
        self._open_onnxruntime = open_onnxruntime
        self._lock = threading.Lock()
        self._session: Any = None
        self._undecided = placement.engine == "fastest" and real.IS_INSTALLED
        self.is_onnxruntime = False
        reading = Reading(source)
        ahead = reading.ahead({}, fallback=placement.fallback != "error")
        self.device = select_device(placement.device, ahead)  # loads no driver
        self._reading: Reading | None = (
            reading  # a new model has been parsed, which the session needn't repeat
        )
        recipe = Recipe(as_precision(placement.precision or None), fallback=placement.fallback != "error")
        plans = Plans(reading, self.device, recipe)
        self.description, self.precision = plans.description, plans.precision
        self._shapes: dict[str, Any] = {}
        for port in self.description.inputs:
            shape = tuple(fixed_sizes.get(size, size) for size in port.shape or ())
            if port.shape and shape != port.shape and all(isinstance(size, int) for size in shape):
                self._shapes[port.name] = shape
        # A program may delete the file as soon as it has its session.
        self._file = source.open()
        source.digest()  # what the file is held to; a bundle's has not been taken yet
        weakref.finalize(self, self._file.close)
        _engines.add(self)
        device = self.device
        log.info(f"{source.label}: {device.name} ({device.kind}, {device.platform}), {self.precision}")

    def session(self, feeds: Callable[[], Mapping[str, Any]]) -> Any:
        """Something with ONNX Runtime's `run`. The inputs are asked for only if two engines are to race."""
        session = self._session
        if session is not None and not self._undecided:
            return session
        with self._lock:
            if self._session is None:
                self._session = self._open()
            if self._undecided and not self.is_onnxruntime:
                self._keep_faster(feeds())
            self._undecided = False
            return self._session

    def warm_up(self) -> None:
        with self._lock:
            session = self._session = self._open() if self._session is None else self._session
        if not self.is_onnxruntime:
            session.warm_up()

    def _open(self) -> Any:
        source, placement = self._current_source(), self._placement
        reading, self._reading = self._reading, None
        open_session = functools.partial(
            InferenceSession,
            device=self.device,
            precision=self.precision,
            fallback=placement.fallback,
            shapes=self._shapes or None,
            threads=self._threads,
        )
        try:
            if _can_load_a_driver():
                return open_session(reading if reading and source is self._source else source)
            log.info(f"{source.label}: runs in a helper process, since a device was opened before the fork")
            return HelperSession(source.label, functools.partial(open_session, source))
        except ClinferError as error:
            if not may_hand_over(placement):
                raise
            return self.hand_over(str(error))

    def hand_over(self, reason: str) -> Any:
        """From now on the session is ONNX Runtime's."""
        self._session, self.is_onnxruntime = self._on_onnxruntime(), True
        log.warning(f"{self._source.label}: left to ONNX Runtime. {reason}")
        return self._session

    def _on_onnxruntime(self) -> Any:
        source = self._current_source()
        source.check_files()  # before, since ONNX Runtime's complaint about another file would mislead
        session = self._open_onnxruntime(source.path or source.data)
        source.check_files()
        return session

    def _current_source(self) -> ModelSource:
        try:
            self._source.open().close()
        except ClinferError:
            if self.description.external_weights:  # a model in memory can't have them
                raise
            return self._source.in_memory(self._file)
        return self._source

    def _keep_faster(self, feeds: Mapping[str, Any]) -> None:
        # ONNX Runtime goes second: its threads spin on after a run, and would slow a CPU device.
        self._session.warm_up()
        ours = _time_runs(self._session, feeds)
        source = self._source
        try:
            rival = self._on_onnxruntime()
            theirs = _time_runs(rival, feeds)
        except Exception as error:  # its errors have no common base
            log.info(f"{source.label}: keeping clinfer, for ONNX Runtime can't run it: {error}")
            return
        if theirs < ours:
            self._session, self.is_onnxruntime = rival, True
        winner = "ONNX Runtime" if self.is_onnxruntime else "clinfer"
        log.info(
            f"{source.label}: clinfer {ours * 1e3:.3g} ms, ONNX Runtime {theirs * 1e3:.3g} ms; "
            f"keeping {winner}"
        )


def may_hand_over(placement: Placement) -> bool:
    """Whether a model that clinfer refuses goes to ONNX Runtime, so that the program still works."""
    return real.IS_INSTALLED and placement.engine != "clinfer" and placement.fallback != "error"


def _can_load_a_driver() -> bool:
    try:
        check_process()
    except ClinferError:
        return False
    return True


def _time_runs(session: Any, feeds: Mapping[str, Any]) -> float:
    session.run(None, feeds)  # the first run builds and allocates
    least, most = _TRIAL_RUNS
    times: list[float] = []
    while len(times) < least or (len(times) < most and sum(times) < _TRIAL_SECONDS):
        began = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - began)
    return statistics.median(times)
