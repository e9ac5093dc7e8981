"""The machine that a benchmark runs on."""

import os
import platform
import re
import socket
import time
from pathlib import Path
from typing import Any

from clinfer.device.energy import nvidia_cards
from clinfer.device.host import read_text, usable_cores

_REST_SECONDS = 0.15


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)", read_text("/proc/cpuinfo"), re.MULTILINE)
    return found[1].strip() if found else platform.processor() or platform.machine()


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
        rows = {name: counts for name, *counts in map(str.split, read_text(statistics_file).splitlines())}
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


def nvidia_device() -> dict[str, str | None] | None:
    """The NVIDIA device, if all of them are alike."""
    nvml, handles = nvidia_cards()
    names = {nvml.nvmlDeviceGetName(handle) for handle in handles}
    if len(names) != 1:
        return None
    return {"name": names.pop(), "kind": "gpu", "driver": nvml.nvmlSystemGetDriverVersion()}
