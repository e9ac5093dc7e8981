"""A device's measured ceilings, and whether they are as high as they should be."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields

from clinfer.assess.doctor.evidence import Finding, is_gpu_of
from clinfer.device import cache
from clinfer.device.discovery import Device, select_device
from clinfer.device.probe.process import run_probes
from clinfer.device.probe.survey import time_limit
from clinfer.errors import ClinferError

_SLOW_SHARE = 0.25  # of what the units and clock imply
_REGRESSED_SHARE = 0.6  # of the record under another driver
_RECORD_VERSION = "1"
_COMPARED = {
    "fp32_gflops": ("fp32 arithmetic", "GFLOP/s"),
    "tensor_gflops": ("tensor-core arithmetic", "GFLOP/s"),
    "memory_gbps": ("memory bandwidth", "GB/s"),
    "pinned_upload_gbps": ("pinned upload", "GB/s"),
}


@dataclass(frozen=True)
class Ceilings:
    fp32_gflops: float
    fp16_gflops: float | None  # ordinary half arithmetic
    tensor_gflops: float | None  # half products on tensor cores
    memory_gbps: float  # bytes read plus bytes written
    upload_gbps: float
    download_gbps: float
    pinned_upload_gbps: float
    pinned_download_gbps: float
    launch_us: float  # one of many in the queue
    round_trip_us: float  # one launch, waited for
    build_ms: float  # a trivial kernel

    def peak_gflops(self, precision: str) -> float:
        in_half = (self.fp16_gflops or 0, self.tensor_gflops or 0) if precision == "fp16" else ()
        return max([self.fp32_gflops, *in_half])


def ceilings_of(device: Device | str | int, *, fresh: bool = False, seconds: float = 30) -> Ceilings:
    """Measured in a few seconds, in a child process, and then remembered."""
    device = select_device(device)
    history = read_history(device)
    if not fresh and device.driver in history:
        return history[device.driver]
    subject = (device.library, device.listing)
    (report,) = run_probes("clinfer.assess.doctor.meter:measure", [subject], time_limit(seconds))
    if "failure" in report:
        raise ClinferError(f"{device.name} ({device.platform}) could not be measured: {report['detail']}")
    figures = {figure.name: report[figure.name] for figure in fields(Ceilings)}
    measured = Ceilings(**{name: value and float(f"{value:.4g}") for name, value in figures.items()})
    remember(device, measured)
    return measured


def read_history(device: Device) -> dict[str, Ceilings]:
    """This hardware's last figures under each driver."""
    stored = cache.read(cache.KEPT_KIND, _history_key(device))
    return {label: Ceilings(**found) for label, found in json.loads(bytes(stored or b"{}")).items()}


def remember(device: Device, measured: Ceilings) -> None:
    history = read_history(device) | {device.driver: measured}
    text = json.dumps({label: asdict(ceilings) for label, ceilings in history.items()})
    cache.write(cache.KEPT_KIND, _history_key(device), [text.encode()])


def check_speed(device: Device, measured: Ceilings) -> Iterator[Finding]:
    named = f"{device.name} ({device.platform})"
    implied = implied_gflops(device)
    if measured.fp32_gflops < _SLOW_SHARE * implied:
        yield Finding(
            "slow",
            "warning",
            f"{named} works but is slow: {measured.fp32_gflops:,.1f} GFLOP/s in fp32, where "
            f"{device.capabilities.compute_units} units at {device.listing.clock_mhz} MHz imply at least "
            f"{implied:,.0f}.",
            ("Look for other programs that use it, a CPU quota, a power limit, or throttling from heat.",),
        )
    others = {label: old for label, old in read_history(device).items() if label != device.driver}
    for name, (quantity, unit) in _COMPARED.items():
        now = getattr(measured, name) or 0
        before, label = max(
            ((getattr(old, name) or 0, label) for label, old in others.items()), default=(0, "")
        )
        if now < _REGRESSED_SHARE * before:
            yield Finding(
                "slower-than-before",
                "warning",
                f"{named} works but is slow: {quantity} was {before:,.1f} {unit} under driver {label}, "
                f"and is {now:,.1f} under {device.driver}.",
                (f"Measure again on an idle machine. If it stays so, go back to driver {label}.",),
            )


def implied_gflops(device: Device) -> float:
    """The least that a sound device with these units and this clock can do. OpenCL doesn't count lanes."""
    listing = device.listing
    if device.kind == "cpu":
        lanes = device.capabilities.vector_width  # two pipelines shared by two threads, or one of its own
    elif listing.compute_capability:
        lanes = 64 if listing.compute_capability in (60, 70, 72, 75, 80) else 128
    else:
        lanes = 64 if is_gpu_of(listing, "AMD") or is_gpu_of(listing, "Intel") else 8
    return 2 * lanes * device.capabilities.compute_units * listing.clock_mhz / 1e3


def _history_key(device: Device) -> str:
    hardware = (device.platform, device.name, device.listing.uuid, device.listing.compute_units)
    return cache.cache_key("ceilings", _RECORD_VERSION, repr(hardware))
