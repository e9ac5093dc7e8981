"""What a device's sensors say of its energy and clock. Nothing is estimated."""

import contextlib
import functools
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.device.discovery import Device
from clinfer.device.host import read_text

_SAMPLE_SECONDS = 0.1
_SHORTEST = 0.5  # seconds; counters move in steps, up to a tenth of a second apart
_GPU_SENSORS = {"AMD|Radeon|gfx": "amdgpu", "Intel": "i915|xe"}
_BOARD_SENSORS = r"ina\d+"  # shunt monitors, whose first channel is by custom the board's supply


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
        energy = (
            "not measured"
            if self.joules_per_frame is None
            else f"{self.joules_per_frame:.3g} J a frame ({self.sensor})"
        )
        clock = "not measured" if self.clock_mhz is None else f"{self.clock_mhz:.0f} MHz"
        return f"{self.device}: energy {energy}, clock {clock}, governor {self.governor or 'not measured'}"


class PowerMeter:
    """Adds up one device's energy over the spells between `resume` and `pause`."""

    def __init__(self, device: Device, system: Path = Path("/sys")) -> None:
        self._device, self._system = device, system
        self._nvml: Any
        self._handle: Any
        self._nvml, self._handle = _nvidia(device.name) if device.kind == "gpu" else (None, None)
        self._sensor, self._files = ("NVML", []) if self._nvml else _find_sensor(device, system)
        self._lock = threading.Lock()
        self._frames, self._joules, self._seconds = 0, 0.0, 0.0
        self._last: tuple[float, list[float] | None] | None = None  # None while paused
        # NVML's counter neither wraps nor needs integrating, and a reading can take milliseconds.
        self._sample_every = float("inf") if self._nvml else _SAMPLE_SECONDS

    def resume(self) -> None:
        with self._lock:
            self._last = self._last or (time.monotonic(), self._read())

    def pause(self) -> None:
        with self._lock:
            self._sample()
            self._last = None

    def count_frame(self) -> None:
        with self._lock:
            self._frames += 1
            if self._last and time.monotonic() - self._last[0] > self._sample_every:
                self._sample()

    def report(self) -> Power:
        with self._lock:
            self._sample()
            known = self._frames and self._joules > 0 and self._seconds >= _SHORTEST
            each = self._joules / self._frames if known else None
        return Power(self._device.name, self._frames, self._sensor if known else None, each, *self._clock())

    def _sample(self) -> None:
        if self._last is None:
            return
        (then, before), self._last = self._last, (time.monotonic(), self._read())
        now, after = self._last
        if not before or not after:
            return
        self._seconds += now - then
        if self._files and self._files[0].name.startswith(("power", "curr")):
            self._joules += (before[0] + after[0]) / 2 * (now - then)
            return
        for place, (old, new) in enumerate(zip(before, after, strict=True)):
            if new < old and self._files:
                new += (_number(self._files[place].with_name("max_energy_range_uj")) or 1e6 * old) / 1e6
            self._joules += max(new - old, 0)

    def _read(self) -> list[float] | None:
        """Joules from counters, or watts from a gauge."""
        if self._nvml:
            with contextlib.suppress(self._nvml.NVMLError):
                return [self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1e3]
            return None
        values = [value for file in self._files if (value := _number(file)) is not None]
        if len(values) < len(self._files):
            return None
        if self._files and self._files[0].name.startswith("curr"):  # milliamps and millivolts
            return [values[0] * values[1] / 1e6]
        return [value / 1e6 for value in values]

    def _clock(self) -> tuple[float | None, str | None]:
        if self._nvml:
            with contextlib.suppress(self._nvml.NVMLError):
                clock = self._nvml.nvmlDeviceGetClockInfo(self._handle, self._nvml.NVML_CLOCK_SM)
                return clock, f"P{self._nvml.nvmlDeviceGetPerformanceState(self._handle)}"
            return None, None
        if self._device.kind == "cpu":
            folders = sorted(self._system.glob("devices/system/cpu/cpufreq/policy*"))
            clock_file, governor_file, per_mhz = "scaling_cur_freq", "scaling_governor", 1e3
        else:
            everything = sorted(self._system.glob("class/devfreq/*"))
            folders = [folder for folder in everything if re.search("gpu|mali|kgsl", folder.name)]
            clock_file, governor_file, per_mhz = "cur_freq", "governor", 1e6
        clocks = [clock / per_mhz for folder in folders if (clock := _number(folder / clock_file))]
        governors = {read_text(folder / governor_file).strip() for folder in folders} - {""}
        return max(clocks, default=None), ", ".join(sorted(governors)) or None


@functools.cache
def _nvidia(name: str) -> tuple[Any, Any]:
    """NVML and the card of this name, unless there are several and so no telling which is ours."""
    with contextlib.suppress(Exception):  # no package, no driver, or no right to it
        import pynvml

        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        (handle,) = (handle for handle in handles if pynvml.nvmlDeviceGetName(handle) == name)
        return pynvml, handle
    return None, None


def _find_sensor(device: Device, system: Path) -> tuple[str | None, list[Path]]:
    is_on_chip = device.kind == "cpu" or device.capabilities.shares_host_memory
    packages = [
        zone / "energy_uj"
        for zone in sorted(system.glob("class/powercap/intel-rapl:*"))
        if read_text(zone / "name").startswith("package") and _number(zone / "energy_uj") is not None
    ]
    if is_on_chip and packages:
        return "RAPL", packages
    wanted = [_BOARD_SENSORS] * is_on_chip
    wanted += [
        names
        for maker, names in _GPU_SENSORS.items()
        if device.kind == "gpu" and re.search(maker, device.name)
    ]
    for folder in sorted(system.glob("class/hwmon/hwmon*")):
        name = read_text(folder / "name").strip()
        if not any(re.fullmatch(names, name) for names in wanted):
            continue
        for files in ["energy1_input"], ["power1_input"], ["power1_average"], ["curr1_input", "in1_input"]:
            if all(_number(folder / file) is not None for file in files):
                return f"hwmon {name}", [folder / file for file in files]
    return None, []


def _number(file: Path) -> float | None:
    try:
        return float(read_text(file))
    except ValueError:
        return None
