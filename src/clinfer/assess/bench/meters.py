"""The machine, and what its devices report of their utilisation and energy."""

import contextlib
import functools
import os
import platform
import re
import socket
import statistics
import time
from pathlib import Path
from typing import Any

_REST_SECONDS = 0.15


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "system": platform.platform(),
    }


def background_load(statistics_file: Path = Path("/proc/stat")) -> float:
    """The share of our cores that other programs use while we rest; 0 where the system doesn't tell."""

    def ticks() -> list[int]:
        rows = {name: counts for name, *counts in map(str.split, _read(statistics_file).splitlines())}
        ours = (
            [rows[name][:8] for core in os.sched_getaffinity(0) if (name := f"cpu{core}") in rows]
            if rows
            else []
        )
        # A container may number the cores in that file afresh.
        return [sum(map(int, column)) for column in zip(*(ours or [rows.get("cpu", [])[:8]]), strict=True)]

    time.sleep(_REST_SECONDS)
    before = ticks()
    time.sleep(_REST_SECONDS)
    spent = [new - old for old, new in zip(before, ticks(), strict=True)]
    idle = sum(spent[3:5])
    return 1 - idle / sum(spent) if sum(spent) else 0.0


@functools.cache
def _nvidia() -> tuple[Any, list[Any]]:
    """NVIDIA's management library and its devices, if there are any."""
    try:
        import pynvml

        pynvml.nvmlInit()
        return pynvml, [
            pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())
        ]
    except Exception:  # no package, no driver, or no right to it
        return None, []


def nvidia_device() -> dict[str, str | None] | None:
    """The NVIDIA device, if all of them are alike."""
    nvml, handles = _nvidia()
    names = {nvml.nvmlDeviceGetName(handle) for handle in handles}
    if len(names) != 1:
        return None
    return {"name": names.pop(), "kind": "gpu", "driver": nvml.nvmlSystemGetDriverVersion()}


class Meter:
    """Reads one device for as long as it is sampled. The figures include other programs' use of it."""

    def __init__(self, device: dict[str, str | None], system: Path = Path("/sys")) -> None:
        self._nvml: Any
        self._nvml, handles = _nvidia() if device["kind"] == "gpu" else (None, [])
        self._handles = [
            handle for handle in handles if self._nvml.nvmlDeviceGetName(handle) == device["name"]
        ]
        self._busy_files, self._energy_files = [], []
        if device["kind"] == "cpu":
            zones = system.glob("class/powercap/intel-rapl:*/energy_uj")
            self._energy_files = [
                file
                for file in zones
                if file.parent.name.count(":") == 1 and _read(file.with_name("name")).startswith("package")
            ]
        elif device["kind"] == "gpu" and re.search(r"AMD|Radeon|gfx|MIGraphX|ROCM", device["name"] or ""):
            self._busy_files = sorted(system.glob("class/drm/card*/device/gpu_busy_percent"))
        self._busy: list[list[float]] = []
        self._counters: list[float] | None = None
        self._joules: list[float] = []

    def begin(self) -> None:
        self._counters = self._read_joules()

    def sample(self) -> None:
        with contextlib.suppress(Exception):  # many devices and containers don't tell
            busy = [self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in self._handles]
            if busy := busy + [float(_read(file)) for file in self._busy_files]:
                self._busy.append(busy)

    def end(self) -> None:
        if (before := self._counters) and (after := self._read_joules()):
            for place, (old, new) in enumerate(zip(before, after, strict=True)):
                if new < old and self._energy_files:  # the counter has wrapped
                    new += float(_read(self._energy_files[place].with_name("max_energy_range_uj")) or 0) / 1e6
                self._joules += [0.0] * (place + 1 - len(self._joules))
                self._joules[place] += new - old

    def utilisation(self) -> float | None:
        """Of the busiest among like devices, which is taken to be ours."""
        return max(map(statistics.fmean, zip(*self._busy, strict=True))) / 100 if self._busy else None

    def joules(self) -> float | None:
        return (max if self._handles else sum)(self._joules) if self._joules else None  # type: ignore[operator]

    def _read_joules(self) -> list[float] | None:
        with contextlib.suppress(Exception):
            gpus = [self._nvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3 for handle in self._handles]
            return gpus + [float(_read(file)) / 1e6 for file in self._energy_files]
        return None


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
