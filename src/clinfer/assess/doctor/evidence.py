"""What the doctor observes, and the form of what it concludes."""

import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from clinfer.assess.doctor.system import System
from clinfer.device.describe import kind_of
from clinfer.device.discovery import candidates
from clinfer.device.drivers import Driver, find_system_loader, icd_files
from clinfer.device.probe.listing import Listing
from clinfer.device.probe.process import Report, run_probes
from clinfer.device.probe.survey import LIST_DEVICES, Listed, Survey, Tried, time_limit

_LISTING_LIMIT_S = 6.0
_TRIAL_LIMIT_S = 10.0
_LOADERS_LIMIT_S = 3.0

_DEVICE_NAMES = {
    "NVIDIA": r"NVIDIA",
    "AMD": r"AMD|Advanced Micro",
    "Intel": r"Intel",
    "Mali": r"Mali|Immortalis",
    "Adreno": r"Adreno|Qualcomm|\bFD\d",
    "VideoCore": r"V3D|Broadcom",
    "PowerVR": r"PowerVR|Imagination",
}


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["error", "warning", "note"]
    summary: str
    fix: tuple[str, ...] = ()  # commands to type, or sentences where no command will do


@dataclass(frozen=True)
class Outcome:
    driver: Driver
    listing: Listing
    tried: Tried


@dataclass(frozen=True)
class Evidence:
    system: System
    icds: tuple[Path, ...] = ()
    listed: tuple[Listed, ...] = ()  # each driver, loaded alone
    outcomes: tuple[Outcome, ...] = ()  # each device, best first
    conflict: tuple[Driver, ...] = ()  # drivers that are sound alone and fail together
    loader_platforms: dict[str, frozenset[str]] = field(default_factory=dict)  # for "system" and "pyopencl"
    python_prefix: str = "/"

    @property
    def working(self) -> list[Listing]:
        return [outcome.listing for outcome in self.outcomes if outcome.tried.failure is None]

    def drivers_named(self, pattern: str) -> list[Listed]:
        return [entry for entry in self.listed if re.search(pattern, os.path.basename(entry.driver.library))]

    def lists_gpu(self, vendor: str) -> bool:
        return any(is_gpu_of(outcome.listing, vendor) for outcome in self.outcomes)

    def gpu_works(self, vendor: str) -> bool:
        return any(is_gpu_of(listing, vendor) for listing in self.working)


def is_gpu_of(listing: Listing, vendor: str) -> bool:
    named = re.search(_DEVICE_NAMES[vendor], f"{listing.vendor} {listing.name}", re.IGNORECASE)
    return kind_of(listing) == "gpu" and named is not None


def gather_evidence() -> Evidence:
    """Probe everything afresh. The engine's next choice of device uses these results too."""
    listed = Survey(fresh=True, seconds=time_limit(_LISTING_LIMIT_S)).list_drivers()
    chosen = candidates(listed)
    tried = Survey(fresh=True, seconds=time_limit(_TRIAL_LIMIT_S)).try_devices(chosen)
    conflict = _conflict([entry.driver for entry in listed if entry.failure is None])
    # A loader loads every driver, so it would only fail again as the broken one did.
    broken = conflict or any(entry.failure and entry.failure.stage != "load" for entry in listed)
    return Evidence(
        System(),
        tuple(icd_files()),
        tuple(listed),
        tuple(Outcome(*candidate, result) for candidate, result in zip(chosen, tried, strict=True)),
        conflict,
        {} if broken else _loader_platforms(),
        sys.prefix,
    )


def list_through_pyopencl() -> Iterator[Report]:
    """Runs in a child process."""
    import pyopencl as cl

    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    yield {"platforms": [platform.name.strip() for platform in platforms]}


def _conflict(drivers: list[Driver]) -> tuple[Driver, ...]:
    def failing(groups: list[tuple[Driver, ...]]) -> tuple[Driver, ...]:
        calls = [[driver.library for driver in group] for group in groups]
        reports = run_probes(LIST_DEVICES, calls, time_limit(_LOADERS_LIMIT_S))
        return next((group for group, report in zip(groups, reports, strict=True) if "failure" in report), ())

    together = failing([tuple(drivers)]) if len(drivers) > 1 else ()
    return (failing(list(itertools.combinations(together, 2))) or together) if len(together) > 2 else together


def _loader_platforms() -> dict[str, frozenset[str]]:
    loader = find_system_loader()
    if loader is None:
        return {}
    (system,) = run_probes(LIST_DEVICES, [(loader.library,)], time_limit(_LOADERS_LIMIT_S))
    (own,) = run_probes(f"{__name__}:list_through_pyopencl", [()], time_limit(_LOADERS_LIMIT_S))
    if "failure" in system or "failure" in own:
        return {}
    with_devices = frozenset(listing["platform"] for listing in system["listings"])
    return {"system": with_devices, "pyopencl": frozenset(own["platforms"])}
