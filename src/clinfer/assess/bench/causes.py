"""Why a model takes the time it does: each kernel's occupancy and its place on the roofline."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from clinfer.device.capabilities import Capabilities

if TYPE_CHECKING:
    from clinfer.tools.inspection import KernelReport

COMPUTE, MEMORY, LAUNCH = "compute-bound", "memory-bound", "launch-bound"
TRANSFER, TOO_SMALL, HOST = "transfer-bound", "too small to fill the device", "on the host"

# OpenCL doesn't say how many work-items a compute unit holds. Twice the largest group is right for most GPUs.
_RESIDENT_GROUPS_OF_THE_LARGEST = 2
_LAUNCHES_THAT_HIDE_WORK = 2


@dataclass(frozen=True)
class Profile:
    device: Any
    kernels: list["KernelReport"]
    transfer_seconds: float
    transfer_bytes: int
    host_seconds: float  # fallback, control flow, and reading sizes that depend on data
    fallback_nodes: list[str]


@dataclass(frozen=True)
class Roofs:
    gflops: float
    gbps: float
    launch_us: float


def occupancy(kernel: "KernelReport", device: Capabilities) -> float:
    """The share of the device that the kernel can keep busy. It is an estimate: registers are unknown."""
    groups = _groups(kernel)
    if device.family == "cpu":  # a core runs one group at a time, and the last wave may be short
        return groups / (math.ceil(groups / device.compute_units) * device.compute_units)
    room = _RESIDENT_GROUPS_OF_THE_LARGEST * device.max_work_group
    resident = max(1, room // kernel.work_group)
    if kernel.local_memory:
        resident = min(resident, max(1, device.local_memory // kernel.local_memory))
    return min(1.0, min(groups / device.compute_units, resident) * kernel.work_group / room)


def bound(kernel: "KernelReport", device: Capabilities, roofs: Roofs) -> str:
    computing, moving = _least_seconds(kernel, roofs)
    least, launch = max(computing, moving), roofs.launch_us / 1e6
    if least < launch and kernel.seconds <= _LAUNCHES_THAT_HIDE_WORK * launch:
        return LAUNCH
    if _groups(kernel) < device.compute_units and least < kernel.seconds / 2:
        return TOO_SMALL
    return COMPUTE if computing >= moving else MEMORY


def explain(profile: Profile, roofs: Roofs) -> dict[str, Any]:
    device = profile.device.capabilities
    kernels = [
        {
            **{key: value for key, value in asdict(kernel).items() if key != "source"},
            "nodes": list(kernel.nodes),
            "occupancy": occupancy(kernel, device),
            "bound": bound(kernel, device, roofs),
            "share_of_roof": max(_least_seconds(kernel, roofs)) / kernel.seconds if kernel.seconds else None,
        }
        for kernel in profile.kernels
    ]
    seconds = defaultdict(float, {TRANSFER: profile.transfer_seconds, HOST: profile.host_seconds})
    for kernel in kernels:  # however short on the device, a kernel costs the host a launch
        seconds[kernel["bound"]] += max(kernel["seconds"], roofs.launch_us / 1e6)
    ranked = sorted(seconds.items(), key=lambda entry: -entry[1])
    return {
        "verdict": ranked[0][0],
        "seconds_by_bound": {limit: spent for limit, spent in ranked if spent > 0},
        "roofs": asdict(roofs),
        "kernels": kernels,
        "transfer_bytes": profile.transfer_bytes,
        "fallback_nodes": profile.fallback_nodes,
    }


def _groups(kernel: "KernelReport") -> int:
    return max(1, math.ceil(kernel.work_items / kernel.work_group))


def _least_seconds(kernel: "KernelReport", roofs: Roofs) -> tuple[float, float]:
    return kernel.flops / (roofs.gflops * 1e9), kernel.bytes / (roofs.gbps * 1e9)
