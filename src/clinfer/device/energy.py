"""What a device's sensors say of its energy, load and clock. Nothing is estimated."""

import contextlib
import functools
import re
import statistics
import time
from pathlib import Path
from typing import Any

from clinfer.host import read_text

_SAMPLE_SECONDS = 0.1
_AMD = "AMD|Radeon|gfx|MIGraphX|ROCM"
_GPU_SENSORS = {_AMD: "amdgpu", "Intel": "i915|xe"}
_BOARD_SENSORS = r"ina\d+"  # shunt monitors, whose first channel is by custom the board's supply


class EnergyMeter:
    """Adds up what a sensor sees between `resume` and `pause`, idling and other programs included.

    There is no telling which of several like cards is ours, so the figures are those of the busiest.
    """

    def __init__(
        self, name: str, kind: str | None, *, shares_host_memory: bool = False, system: Path = Path("/sys")
    ) -> None:
        self._kind, self._system = kind, system
        self._nvml: Any
        self._nvml, cards = nvidia_cards() if kind == "gpu" else (None, [])
        self.cards = [card for card in cards if self._nvml.nvmlDeviceGetName(card) == name]
        is_on_chip = kind == "cpu" or shares_host_memory
        gpu_name = name if kind == "gpu" else ""
        self.sensor, self._files = ("NVML", []) if self.cards else _find_sensor(gpu_name, is_on_chip, system)
        is_amd = re.search(_AMD, gpu_name)
        self._busy_files = sorted(system.glob("class/drm/card*/device/gpu_busy_percent")) if is_amd else []
        self.seconds = 0.0  # that the sensor was read over
        self._joules: dict[int, float] = {}  # of each card, or of each package of a CPU
        self._busy: list[list[float]] = []
        self._last: tuple[float, list[float]] | None = None  # None while paused

    def resume(self) -> None:
        self._last = self._last or (time.monotonic(), self._read())

    def pause(self) -> None:
        self.sample()
        self._last = None

    def keep_up(self) -> None:
        """Call it often: a gauge must be integrated, and a counter may wrap. NVML's, a slow one, doesn't."""
        if self._files and self._last and time.monotonic() - self._last[0] > _SAMPLE_SECONDS:
            self.sample()

    def sample(self) -> None:
        if self._last is None:
            return
        (then, before), self._last = self._last, (time.monotonic(), self._read())
        now, after = self._last
        if not before or not after:
            return
        self.seconds += now - then
        for place, (old, new) in enumerate(zip(before, after, strict=True)):
            spent = new - old
            if self._files and self._files[0].name.startswith(("power", "curr")):
                spent = (old + new) / 2 * (now - then)
            elif spent < 0 and self._files:  # the counter has wrapped
                spent += (_number(self._files[place].with_name("max_energy_range_uj")) or 1e6 * old) / 1e6
            self._joules[place] = self._joules.get(place, 0) + max(spent, 0)

    def sample_load(self) -> None:
        self.keep_up()
        with contextlib.suppress(Exception):  # many devices and containers don't tell
            busy = [self._nvml.nvmlDeviceGetUtilizationRates(card).gpu for card in self.cards]
            if busy := busy + [float(read_text(file)) for file in self._busy_files]:
                self._busy.append(busy)

    def joules(self) -> float | None:
        spent = self._joules.values()
        return (max(spent, default=0) if self.cards else sum(spent)) or None

    def utilisation(self) -> float | None:
        return max(map(statistics.fmean, zip(*self._busy, strict=True))) / 100 if self._busy else None

    def clock(self) -> tuple[float | None, str | None]:
        """In MHz, and the governor."""
        if len(self.cards) == 1:
            with contextlib.suppress(self._nvml.NVMLError):
                clock = self._nvml.nvmlDeviceGetClockInfo(self.cards[0], self._nvml.NVML_CLOCK_SM)
                return clock, f"P{self._nvml.nvmlDeviceGetPerformanceState(self.cards[0])}"
        if self._kind == "cpu":
            folders = sorted(self._system.glob("devices/system/cpu/cpufreq/policy*"))
            clock_file, governor_file, per_mhz = "scaling_cur_freq", "scaling_governor", 1e3
        else:
            everything = sorted(self._system.glob("class/devfreq/*"))
            folders = [folder for folder in everything if re.search("gpu|mali|kgsl", folder.name)]
            clock_file, governor_file, per_mhz = "cur_freq", "governor", 1e6
        clocks = [clock / per_mhz for folder in folders if (clock := _number(folder / clock_file))]
        governors = {read_text(folder / governor_file) for folder in folders} - {""}
        return max(clocks, default=None), ", ".join(sorted(governors)) or None

    def _read(self) -> list[float]:
        """Joules from counters, or watts from a gauge. Nothing, if one can't be read."""
        if self.cards:
            with contextlib.suppress(self._nvml.NVMLError):
                return [self._nvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3 for card in self.cards]
        values = [value for file in self._files if (value := _number(file)) is not None]
        if len(values) < len(self._files):
            return []
        if self._files and self._files[0].name.startswith("curr"):  # milliamps and millivolts
            return [values[0] * values[1] / 1e6]
        return [value / 1e6 for value in values]


@functools.cache
def nvidia_cards() -> tuple[Any, list[Any]]:
    """NVIDIA's management library and its devices, if there are any."""
    with contextlib.suppress(Exception):  # no package, no driver, or no right to it
        import pynvml

        pynvml.nvmlInit()
        return pynvml, list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    return None, []


def _find_sensor(gpu_name: str, is_on_chip: bool, system: Path) -> tuple[str | None, list[Path]]:
    packages = [
        zone / "energy_uj"
        for zone in sorted(system.glob("class/powercap/intel-rapl:*"))
        if read_text(zone / "name").startswith("package") and _number(zone / "energy_uj") is not None
    ]
    if is_on_chip and packages:
        return "RAPL", packages
    wanted = [_BOARD_SENSORS] * is_on_chip
    wanted += [names for maker, names in _GPU_SENSORS.items() if re.search(maker, gpu_name)]
    for folder in sorted(system.glob("class/hwmon/hwmon*")):
        name = read_text(folder / "name")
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
