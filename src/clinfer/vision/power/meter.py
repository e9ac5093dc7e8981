"""A device's energy a frame, and its clock."""

import threading
from dataclasses import dataclass
from pathlib import Path

from clinfer.device.discovery import Device
from clinfer.device.energy import EnergyMeter

_SHORTEST = 0.5  # seconds; counters move in steps, up to a tenth of a second apart


@dataclass(frozen=True)
class Power:
    """The energy is all that the sensor saw, idling and other programs included. None is "not measured"."""

    device: str
    frames: int
    sensor: str | None
    joules_per_frame: float | None
    clock_mhz: float | None
    governor: str | None

    def __str__(self) -> str:
        energy = clock = "not measured"
        if self.joules_per_frame is not None:
            energy = f"{self.joules_per_frame:.3g} J a frame ({self.sensor})"
        if self.clock_mhz is not None:
            clock = f"{self.clock_mhz:.0f} MHz"
        return f"{self.device}: energy {energy}, clock {clock}, governor {self.governor or 'not measured'}"


class PowerMeter:
    """Adds up one device's energy over the spells between `resume` and `pause`."""

    def __init__(self, device: Device, system: Path = Path("/sys")) -> None:
        shared = device.kind != "cpu" and device.capabilities.shares_host_memory
        self._meter = EnergyMeter(device.name, device.kind, shares_host_memory=shared, system=system)
        self._name, self._frames, self._lock = device.name, 0, threading.Lock()

    def resume(self) -> None:
        with self._lock:
            self._meter.resume()

    def pause(self) -> None:
        with self._lock:
            self._meter.pause()

    def count_frame(self) -> None:
        with self._lock:
            self._frames += 1
            self._meter.keep_up()

    def report(self) -> Power:
        meter = self._meter
        with self._lock:
            meter.sample()
            known = self._frames and meter.seconds >= _SHORTEST and len(meter.cards) <= 1
            each = joules / self._frames if known and (joules := meter.joules()) else None
        return Power(self._name, self._frames, meter.sensor if each else None, each, *meter.clock())
