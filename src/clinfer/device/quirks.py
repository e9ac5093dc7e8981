"""Every workaround for a device or driver, each with its reason. Kernels never look at vendors' names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from clinfer.device.probe.listing import Listing


@dataclass(frozen=True)
class Quirk:
    pattern: str  # searched, ignoring case, in "platform | vendor | device name"
    reason: str
    only_kind: str = ""  # applies only to devices that are listed as this kind
    only_integrated: bool = False  # applies only to devices that share the host's memory
    sets: Mapping[str, Any] = field(default_factory=dict)  # fields of Capabilities
    caps: Mapping[str, int] = field(default_factory=dict)  # upper bounds on fields of Capabilities
    reserved_local_memory: int = 0  # bytes of what the driver lists
    usual_kernel_limit: int = 0  # on a kernel's work-group, which the driver gives whatever would launch
    kind: str = ""  # what the device really is
    preference: int = 0  # among devices of one kind, higher ranks first
    builds_in: Literal["", "turn", "processes"] = ""  # where threads can't build side by side
    joins_sources: bool = False  # several kernels go into one program
    relays: bool = False  # one launch runs several kernels of a program
    builds_roughly: bool = False  # programs that are not optimised give the first results
    preloads: bool = False  # programs are loaded before pyopencl and its loader are
    throttles: bool = False  # the queue gets the low throttle hint, if the driver takes hints


QUIRKS = (
    Quirk(
        r"^Intel\(R\) OpenCL \|",
        "Intel's CPU runtime multiplies matrices about 1.6 times as fast as PoCL, on AMD's CPUs too.",
        only_kind="cpu",
        preference=1,
    ),
    Quirk(
        r"^Intel\(R\) OpenCL \|",
        "Here a buffer is one block of host memory, and a queued copy or map costs as much as a launch.",
        only_kind="cpu",
        sets={"maps_in_place": True},
    ),
    Quirk(
        r"^Intel\(R\) OpenCL \||^Portable Computing Language",
        "These runtimes hold one lock for most of a build, so more threads gain little.",
        only_kind="cpu",
        builds_in="processes",
    ),
    Quirk(
        r"^Intel\(R\) OpenCL \||^Portable Computing Language",
        "A third to a half of a kernel's build goes on setting the compiler up.",
        only_kind="cpu",
        joins_sources=True,
    ),
    Quirk(
        r"^Intel\(R\) OpenCL \|",
        "Without optimising, a kernel builds in a quarter of the time, and runs about six times as long.",
        only_kind="cpu",
        builds_roughly=True,
    ),
    Quirk(
        r"^Intel\(R\) OpenCL \|",
        "A launch costs as much as a small layer, and x86 cores see each other's stores in order.",
        only_kind="cpu",
        relays=True,
    ),
    Quirk(
        r"^Intel\(R\) OpenCL \|",
        "Loading a binary parses its whole source's bitcode twice, which takes longer than our imports.",
        only_kind="cpu",
        preloads=True,
    ),
    Quirk(r"^NVIDIA CUDA", "NVIDIA's driver builds one program at a time.", builds_in="processes"),
    Quirk(
        r"^NVIDIA CUDA",
        "NVIDIA's compiler adds local memory of its own to a kernel's, and pads that to the next alignment.",
        reserved_local_memory=1024,
    ),
    Quirk(
        r"^NVIDIA CUDA",
        "NVIDIA's driver limits every kernel to 256 work-items, and launches larger work-groups that fit.",
        usual_kernel_limit=256,
    ),
    Quirk(
        r"^rusticl",
        "rusticl calls all local memory global, whatever the hardware has.",
        only_kind="gpu",
        sets={"fast_local_memory": True},
    ),
    Quirk(
        r"^rusticl",
        "Mesa ignores #pragma unroll, and spills hundreds of registers. It keeps unions in memory.",
        sets={"unrolls_all": True, "slow_unions": True},
    ),
    Quirk(
        r"llvmpipe|softpipe|SwiftShader|Microsoft Basic Render",
        "A software renderer is no GPU, though like one it runs neighbouring work-items in vector lanes.",
        kind="cpu",
        sets={"family": "gpu", "fast_local_memory": False},
        preference=-2,
    ),
    Quirk(
        r"^Oclgrind|FPGA Emulation",
        "A simulator is for finding faults, and is the last choice for running a model.",
        kind="cpu",
        preference=-3,
    ),
    Quirk(r"^Oclgrind", "Oclgrind crashes when two threads compile at once.", builds_in="turn"),
    Quirk(r"^Clover", "Mesa has dropped Clover, which miscompiles or aborts on many kernels.", preference=-2),
    Quirk(
        r"^rusticl|^Portable Computing Language",
        "Where a GPU has two drivers, its vendor's is usually the faster.",
        only_kind="gpu",
        preference=-1,
    ),
    Quirk(
        r"Mali|Immortalis|V3D",
        "Their local memory is cached global memory, so staging tiles there only adds copies.",
        sets={"fast_local_memory": False},
    ),
    Quirk(r"Mali|Immortalis", "Mali starts no work until the queue is flushed.", sets={"flush_every": 24}),
    Quirk(
        r"Mali|Immortalis",
        "USE_HOST_PTR is unreliable on Mali: share memory by mapping an ALLOC_HOST_PTR buffer.",
        sets={"wraps_host_pointers": False},
    ),
    Quirk(
        r"Mali|Immortalis",
        "Mali lists the largest work-group of its smallest kernel. One with many registers may get only 64.",
        caps={"max_work_group": 64},
    ),
    Quirk(
        r"Adreno|\| FD\d{3}|\| (Advanced Micro Devices|AMD)",
        "The 1,024 work-items that Adreno and rusticl list fit only a kernel with few registers.",
        only_kind="gpu",
        caps={"max_work_group": 256},
    ),
    Quirk(r"\| FD\d{3}", "freedreno lists 9,999 compute units for any chip.", caps={"compute_units": 4}),
    Quirk(
        r"Adreno|\| FD\d{3}",
        "Adreno stalls on long unflushed queues, and may refuse one allocation above 900 MB.",
        sets={"flush_every": 16, "wraps_host_pointers": False},
        caps={"max_allocation": 896 << 20},
    ),
    Quirk(r"PowerVR", "PowerVR stalls unless it is flushed every few launches.", sets={"flush_every": 8}),
    Quirk(
        r"\| Intel",
        "A watchdog resets an Intel GPU that is handed many seconds of work in one batch.",
        only_kind="gpu",
        sets={"flush_every": 64},
    ),
    Quirk(
        r"\| Intel",
        "Intel's compiler may choose subgroups of 8 or 32. Those of 16 fill the lanes and don't spill.",
        only_kind="gpu",
        sets={"subgroup_size": 16},
    ),
    Quirk(
        r"\| Intel",
        "Intel's driver spins while it waits, on a core that shares the GPU's power budget.",
        only_kind="gpu",
        throttles=True,
    ),
    Quirk(
        r"\| (Advanced Micro Devices|AMD)",
        "On AMD's GPUs, rows a multiple of 1,024 elements apart land in one cache channel.",
        only_kind="gpu",
        sets={"slow_stride": 1024},
    ),
    # Each limit is at most half the watchdog's time for the row's weakest GPU, at a quarter of its peak.
    Quirk(
        r"Mali|Immortalis|PowerVR|V3D|Adreno|\| FD\d{3}",
        "Linux's own drivers reset these GPUs after 500 ms in one job, and the weakest peak at 10 GFLOP/s.",
        only_kind="gpu",
        sets={"launch_flops": 1 << 29},
    ),
    Quirk(
        r"\| Intel",
        "A job that can't be preempted within 640 ms is reset, and 12 execution units peak at 110 GFLOP/s.",
        only_kind="gpu",
        only_integrated=True,
        sets={"launch_flops": 1 << 33},
    ),
    Quirk(
        r"\| (Advanced Micro Devices|AMD)",
        "Recent kernels reset an AMD GPU after 2 s in one job, and the weakest APUs peak at 80 GFLOP/s.",
        only_kind="gpu",
        only_integrated=True,
        sets={"launch_flops": 1 << 34},
    ),
)


def quirks_of(listing: Listing) -> list[Quirk]:
    label = f"{listing.platform} | {listing.vendor} | {listing.name}"
    return [
        quirk
        for quirk in QUIRKS
        if quirk.only_kind in ("", listing.kind) and re.search(quirk.pattern, label, re.IGNORECASE)
        if listing.shares_host_memory or not quirk.only_integrated
    ]


def builds_roughly(listing: Listing) -> bool:
    return any(quirk.builds_roughly for quirk in quirks_of(listing))
