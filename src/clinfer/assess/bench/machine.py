"""The machine that a benchmark runs on."""

import platform
import re
import socket
import time
from pathlib import Path
from typing import Any

from clinfer.device.energy import nvidia_cards
from clinfer.host import core_seconds, read_text, usable_cores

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
    time.sleep(_REST_SECONDS)
    before = core_seconds(statistics_file)
    time.sleep(_REST_SECONDS)
    total, idle = (new - old for old, new in zip(before, core_seconds(statistics_file), strict=True))
    return 1 - idle / total if total else 0.0


def nvidia_device() -> dict[str, str | None] | None:
    """The NVIDIA device, if all of them are alike."""
    nvml, handles = nvidia_cards()
    names = {nvml.nvmlDeviceGetName(handle) for handle in handles}
    if len(names) != 1:
        return None
    return {"name": names.pop(), "kind": "gpu", "driver": nvml.nvmlSystemGetDriverVersion()}
