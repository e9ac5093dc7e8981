"""One side of a comparison, seen from the benchmark's own process."""

import time
from typing import Any

from clinfer.assess.bench.backends.base import Configuration, Missing
from clinfer.assess.bench.load import Measurement, Schedule
from clinfer.assess.bench.side_process import OpenSide
from clinfer.child import Child, Crashed
from clinfer.device.energy import EnergyMeter
from clinfer.errors import ClinferError

_SETUP_SECONDS = 3600  # TensorRT can build for a long time
_OVERRUN_SECONDS = 120
_SETTLE_SECONDS = 0.05  # thread pools spin for a while after their last run
_FIGURES = (
    "agreement",
    "service_ms",
    "load",
    "capacity",
    "capacity_by_round",
    "slo_rate",
    "curve",
    "usage",
    "cost",
    "causes",
    "why_no_causes",
)


class Side:
    """A side that fails keeps the reason and ends its process. Later calls to it return None."""

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration
        self.status, self.reason = "ok", None
        self.facts: dict[str, Any] = dict.fromkeys(("api", "device", "version"))
        self.figures: dict[str, Any] = dict.fromkeys(_FIGURES)
        self._child = Child()

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def close(self) -> None:
        self._child.close()

    def disqualify(self, status: str, reason: Any) -> None:
        self.status, self.reason = status, reason
        self.close()

    def open(self, *opening: object) -> None:
        self.call(OpenSide, self.configuration, *opening, keep=True)
        self.facts = self.call("facts") or self.facts

    def call(self, method: Any, *arguments: object, **options: Any) -> Any:
        if not self.ok:
            return None
        status, reply = self.ask(method, *arguments, **options)
        if status == "ok":
            return reply
        self.disqualify(status, reply)
        return None

    def ask(
        self, method: Any, *arguments: object, seconds: float = _SETUP_SECONDS, **options: Any
    ) -> tuple[str, Any]:
        """The status, with the answer or the reason. Unlike `call`, a failure doesn't disqualify."""
        try:
            return "ok", self._child.call(method, *arguments, seconds=seconds, **options)
        except Crashed as error:
            return "failed", f"Its process {error}"[:2000].rstrip(".") + "."
        except ClinferError as error:
            return "missing" if isinstance(error, Missing) else "failed", str(error)[:2000]

    def measure(self, schedule: Schedule, meter: EnergyMeter | None = None) -> Measurement | None:
        time.sleep(_SETTLE_SECONDS)
        seconds = 2 * schedule.seconds + _OVERRUN_SECONDS
        if not meter:
            return self.call("load", schedule, seconds=seconds)
        meter.resume()
        measured = self.call("load", schedule, seconds=seconds, while_waiting=meter.sample_load)
        meter.pause()
        return measured
