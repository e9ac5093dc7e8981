"""One side of a comparison, seen from the benchmark's own process."""

import time
from typing import Any

from clinfer.assess.bench.backends.base import Configuration
from clinfer.assess.bench.load import Measurement, Schedule
from clinfer.assess.bench.meters import Meter
from clinfer.child import Child

_SAMPLE_SECONDS = 0.1
_SETUP_SECONDS = 3600  # TensorRT can build for a long time
_OVERRUN_SECONDS = 120
_SETTLE_SECONDS = 0.05  # thread pools spin for a while after their last run


class Side:
    """A side that fails keeps the reason and ends its process. Later calls to it return None."""

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration
        self.status, self.reason = "ok", None
        self.facts: dict[str, Any] = dict.fromkeys(("api", "device", "version"))
        self._child = Child("clinfer.assess.bench.side_process")

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def close(self) -> None:
        self._child.close()

    def disqualify(self, status: str, reason: Any) -> None:
        self.status, self.reason = status, reason
        self.close()

    def call(
        self, method: str, *arguments: object, seconds: float = _SETUP_SECONDS, meter: Meter | None = None
    ) -> Any:
        if not self.ok:
            return None
        status, reply = self.ask(method, *arguments, seconds=seconds, meter=meter)
        if status == "ok":
            return reply
        self.disqualify(status, reply)
        return None

    def ask(
        self, method: str, *arguments: object, seconds: float = _SETUP_SECONDS, meter: Meter | None = None
    ) -> tuple[str, Any]:
        """The status, with the answer or the reason. Unlike `call`, a failure doesn't disqualify."""
        channel, deadline = self._child.channel, time.monotonic() + seconds
        try:
            channel.send((method, arguments))
            while not channel.poll(_SAMPLE_SECONDS):
                if time.monotonic() > deadline:
                    return "failed", f"It gave no answer in {seconds:.0f} s."
                if meter:
                    meter.sample()
            return channel.receive()
        except (EOFError, OSError):
            return "failed", f"Its process crashed ({self._child.close()})."

    def measure(self, schedule: Schedule, meter: Meter | None = None) -> Measurement | None:
        if not self.ok:
            return None
        time.sleep(_SETTLE_SECONDS)
        if meter:
            meter.begin()
        measured = self.call("load", schedule, seconds=2 * schedule.seconds + _OVERRUN_SECONDS, meter=meter)
        if meter:
            meter.end()
        return measured
