"""A pipeline's running figures."""

import threading
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np

from clinfer.vision.power.meter import Power

STAGES = ("decode", "upload", "queue", "preprocess", "model", "postprocess")
_REMEMBERED = 100_000


@dataclass(frozen=True)
class Report:
    frames: int
    seconds: float
    fps: float
    latency_ms: dict[str, float]  # p50, p95 and p99, from a decoded frame to its decision on the host
    stage_ms: dict[str, float]  # medians
    dropped: int  # by live sources, so as not to lag
    thinned: int  # left out to keep to the frame rate that was asked for
    corrupt: int
    undecided: int  # frames for which the model gave NaN or infinity
    disconnected: int
    cpu_cores: float  # this process's use: 1.0 is one core, fully
    power: tuple[Power, ...]


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._times: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._began = _clocks()
        self._ended: tuple[float, float] | None = None

    def count(self, what: str) -> None:
        with self._lock:
            self._counts[what] += 1

    def time(self, what: str, seconds: float) -> None:
        with self._lock:
            self._counts[what] += 1
            self._times[what].append(seconds)

    def end(self) -> None:
        self._ended = _clocks()

    def report(self, power: tuple[Power, ...]) -> Report:
        with self._lock:
            counts = self._counts.copy()
            times = {what: list(values) for what, values in self._times.items()}
        seconds, cpu_seconds = np.subtract(self._ended or _clocks(), self._began).tolist()
        ranks = (50, 95, 99) if "latency" in times else ()
        return Report(
            frames=counts["latency"],
            seconds=seconds,
            fps=counts["latency"] / seconds,
            latency_ms={f"p{rank}": 1e3 * float(np.percentile(times["latency"], rank)) for rank in ranks},
            stage_ms={stage: 1e3 * float(np.median(times[stage])) for stage in STAGES if stage in times},
            dropped=counts["dropped"],
            thinned=counts["thinned"],
            corrupt=counts["corrupt"],
            undecided=counts["undecided"],
            disconnected=counts["disconnected"],
            cpu_cores=cpu_seconds / seconds,
            power=power,
        )


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()
