"""One model on two devices, and a latency budget."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.engine.session import InferenceSession, WarmSession
from clinfer.errors import ClinferError
from clinfer.host import core_seconds
from clinfer.models.sources import resolve_source
from clinfer.vision.checks import check_number
from clinfer.vision.power.meter import Power, PowerMeter
from clinfer.vision.power.switching import Policy, Switch

_log = logging.getLogger("clinfer.vision")
_TRIAL_RUNS = 3
_LOAD_SECONDS = 1.0


class AdaptiveSession:
    """Runs on the frugal device while it keeps to the budget and the CPU is free, and on the fast one if not.

    While on the fast one it now and then tries the frugal one with a copy of a real input, on another thread,
    so that no run is late for the sake of finding out.
    """

    def __init__(
        self,
        model: Any,
        *,
        budget_ms: float,
        frugal: Any = "cpu",
        fast: Any = "gpu",
        cpu_limit: float = 0.75,
        hold_seconds: float = 5.0,
        on_switch: Callable[[Switch], object] | None = None,
        **options: Any,
    ) -> None:
        """
        frugal, fast: devices, named as for InferenceSession, which also takes `options`.
        cpu_limit: leave a frugal CPU when other programs use more than this share of it.
        hold_seconds: the least time on the fast device. It doubles each time the frugal one disappoints.
        on_switch: called with each Switch. They are also logged, and the latest kept in `switches`.
        """
        check_number("budget_ms", budget_ms, 1e-3)
        check_number("cpu_limit", cpu_limit, 0, 1)
        check_number("hold_seconds", hold_seconds, 0)
        source = resolve_source(model)  # once, so that both devices get the same content
        self.fast = WarmSession(source, device=fast, **options)
        self.frugal = WarmSession(source, device=frugal, **options)
        self.get_inputs, self.get_outputs = self.frugal.get_inputs, self.frugal.get_outputs
        self.get_modelmeta = self.frugal.get_modelmeta
        self.switches: deque[Switch] = deque(maxlen=1000)
        self._policy = Policy(budget_ms / 1e3, cpu_limit, hold_seconds)
        self._on_switch = on_switch
        self._load: Callable[[], float] = _OthersLoad() if self.frugal.device.kind == "cpu" else lambda: 0.0
        both: list[InferenceSession] = [self.frugal, self.fast]
        self._meters = {session: PowerMeter(session.device) for session in both}
        self._lock = threading.RLock()
        self._trial: threading.Thread | None = None

    @property
    def active(self) -> InferenceSession:
        return self.frugal if self._policy.is_frugal else self.fast

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As `InferenceSession.run`, with inputs on the host."""
        session, started = self.active, time.perf_counter()
        outputs = session.run(output_names, input_feed)
        self.record(session, time.perf_counter() - started, input_feed)
        return outputs

    def power(self) -> tuple[Power, ...]:
        """The frugal device's and the fast one's, each over the time that it was in use."""
        return tuple(meter.report() for meter in self._meters.values())

    def record(self, session: InferenceSession, seconds: float, feeds: Mapping[str, Any]) -> None:
        with self._lock:
            now, load = time.monotonic(), self._load()
            self._meters[session].count_frame()
            if session is not self.active:  # it was under way at the switch
                return
            self._meters[session].resume()
            if self._policy.is_frugal:
                self._switch(self._policy.after_frugal_run(now, seconds, load))
            elif self._trial is None and self._policy.wants_trial(now, load):
                # The caller may reuse its arrays. Those on the device never change.
                kept = {
                    name: item if isinstance(item, DeviceArray) else np.array(item)
                    for name, item in feeds.items()
                }
                self._trial = threading.Thread(target=self._try_frugal, args=(kept,), name="clinfer-trial")
                self._trial.start()

    def _try_frugal(self, feeds: Mapping[str, Any]) -> None:
        slowest = 0.0
        try:
            on_host = {name: np.asarray(item) for name, item in feeds.items()}
            self.frugal.run(None, on_host)  # an idle device's first run is slow
            for _ in range(_TRIAL_RUNS):
                started = time.perf_counter()
                self.frugal.run(None, on_host)
                if not self._policy.passes(slowest := max(slowest, time.perf_counter() - started)):
                    break
        except ClinferError as error:
            _log.warning("A trial of the frugal device failed: %s", error)
            slowest = math.inf
        with self._lock:
            self._trial = None
            self._switch(self._policy.after_trial(time.monotonic(), slowest))

    def _switch(self, reason: str | None) -> None:
        if reason is None:
            return
        for session, meter in self._meters.items():
            (meter.resume if session is self.active else meter.pause)()
        switch = Switch("frugal" if self._policy.is_frugal else "fast", self.active.device.name, reason)
        self.switches.append(switch)
        _log.info("%s", switch)
        if self._on_switch:
            self._on_switch(switch)


class _OthersLoad:
    """The share of the CPU that other processes used lately. Our own work is no reason to move."""

    def __init__(self) -> None:
        self._then, self._before, self._share = time.monotonic(), self._seconds(), 0.0

    def __call__(self) -> float:
        if time.monotonic() - self._then >= _LOAD_SECONDS:
            after = self._seconds()
            total, idle, ours = after - self._before
            self._share = max((total - idle - ours) / total, 0.0) if total > 0 else 0.0
            self._then, self._before = time.monotonic(), after
        return self._share

    @staticmethod
    def _seconds() -> np.ndarray:
        """All time and idle time on the cores that we may use, and our own time."""
        return np.array([*core_seconds(), time.process_time()])
