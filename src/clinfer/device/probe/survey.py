"""Which devices each driver lists and which of them work, remembered until the driver or machine changes."""

import contextlib
import glob
import json
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from clinfer import host
from clinfer.device import cache
from clinfer.device.drivers import Driver, find_drivers, find_system_loader
from clinfer.device.probe.listing import Listing
from clinfer.device.spare import Spare
from clinfer.errors import ClinferError

if TYPE_CHECKING:
    from clinfer.device.probe.process import Nursery

# Variables through which drivers are told what to list and how to compile.
COMPILER_VARIABLES = (
    *("CL_CONFIG_", "POCL_", "OCLGRIND_BUILD", "IGC_"),
    *("AMD_OCL_", "AMD_DEBUG", "HSA_OVERRIDE", "GPU_ENABLE_W", "RUSTICL_FEATURES"),
)
_DRIVER_VARIABLES = (
    *COMPILER_VARIABLES,
    *("OCL", "OPENCL_", "RUSTICL_", "LP_", "MESA_", "GALLIUM_", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("CUDA_VISIBLE", "CUDA_DEVICE", "NVIDIA_VISIBLE", "ROCR_", "HSA_", "GPU_", "ZE_", "NEO"),
)
_DEVICE_NODES = ("/dev/dri/renderD*", "/dev/nvidia*", "/dev/kfd", "/dev/mali*", "/dev/kgsl*", "/dev/dxg")
_RETRY_FAILURES_AFTER_S = 600
LIST_DEVICES = "clinfer.device.probe.child:list_devices"
_TRY_DEVICE = "clinfer.device.probe.child:try_device"


@dataclass(frozen=True)
class Failure:
    stage: str  # load, context, build, run, crash or hang
    detail: str


@dataclass(frozen=True)
class Listed:
    driver: Driver
    listings: tuple[Listing, ...]
    failure: Failure | None


@dataclass(frozen=True)
class Tried:
    failure: Failure | None
    features: dict[str, int] = field(default_factory=dict)  # by field of Capabilities
    refused: dict[str, str] = field(default_factory=dict)  # why a feature's trial failed


def time_limit(default: float = 15.0) -> float:
    text = os.environ.get("CLINFER_PROBE_TIMEOUT")
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or default)) <= 3600:
            return seconds
    raise ClinferError(f"CLINFER_PROBE_TIMEOUT is {text!r}. Give a number of seconds, at most 3600.")


def variables(prefixes: tuple[str, ...]) -> str:
    ignored = ("OCLGRIND_LOG", "POCL_CACHE_DIR")
    chosen = (item for item in os.environ.items() if item[0].startswith(prefixes) and item[0] not in ignored)
    return repr(sorted(chosen))


def is_gpu(listing: Listing) -> bool:
    return listing.kind == "gpu"


class Survey:
    """One look at the machine. With `fresh`, nothing remembered is believed."""

    def __init__(self, *, fresh: bool = False, seconds: float | None = None) -> None:
        self._fresh = fresh
        self.seconds = seconds or time_limit()  # for each probe
        self._nursery: Nursery | None = None
        self.recalled = False  # whether any answer came from the cache
        nodes = sorted(node for pattern in _DEVICE_NODES for node in glob.glob(pattern))
        self._circumstances = cache.cache_key(
            *(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))),
            host.read_text("/proc/sys/kernel/random/boot_id"),  # hardware changes between boots
            host.read_text("/proc/driver/nvidia/version"),
            Driver("/etc/ld.so.cache", "").identity,  # changes when any library is installed
            repr([(node, os.access(node, os.R_OK | os.W_OK)) for node in nodes]),
            repr((host.usable_cores(), host.instruction_sets())),
            variables(_DRIVER_VARIABLES),
        )

    def list_drivers(self, suffices: Callable[[Listing], bool] = is_gpu) -> list[Listed]:
        listed = self._list(find_drivers())
        sound = not any(entry.failure and entry.failure.stage == "hang" for entry in listed)
        known = {listing.platform for entry in listed for listing in entry.listings}
        is_enough = any(suffices(listing) for entry in listed for listing in entry.listings)
        # The loader loads every driver again, so it is asked only when something may have been missed.
        if sound and not is_enough and (loader := find_system_loader()):
            (seen,) = self._list([loader], beside=[entry.driver.identity for entry in listed])
            others = tuple(listing for listing in seen.listings if listing.platform not in known)
            if others:
                listed.append(Listed(loader, others, None))
        return listed

    def try_devices(
        self, candidates: Sequence[tuple[Driver, Listing]], spare: Spare | None = None
    ) -> list[Tried]:
        """`spare` gets the process that a lone candidate has worked in."""
        calls = [(driver.library, found.platform_index, found.device_index) for driver, found in candidates]
        subjects = [repr((driver.identity, listing)) for driver, listing in candidates]
        return [
            Tried(
                None if report.get("works") else failure_of(report),
                dict(_with_prefix(report, "feature.")),
                dict(_with_prefix(report, "refused.")),
            )
            for report in self._ask(_TRY_DEVICE, calls, subjects, spare)
        ]

    def _list(self, drivers: Sequence[Driver], beside: Sequence[str] = ()) -> list[Listed]:
        calls = [(driver.library,) for driver in drivers]
        subjects = [repr((driver.identity, beside)) for driver in drivers]
        reports = self._ask(LIST_DEVICES, calls, subjects)
        return [
            Listed(
                driver, tuple(Listing(**found) for found in report.get("listings", ())), failure_of(report)
            )
            for driver, report in zip(drivers, reports, strict=True)
        ]

    def _ask(
        self,
        task: str,
        calls: Sequence[Sequence[object]],
        subjects: Sequence[str],
        spare: Spare | None = None,
    ) -> list[dict]:
        keys = [cache.cache_key(self._circumstances, task, subject) for subject in subjects]
        reports = [{} if self._fresh else _recall(key, self.seconds) for key in keys]
        self.recalled |= any(reports)
        if missing := [index for index, report in enumerate(reports) if not report]:
            if self._nursery is None:
                from clinfer.device.probe.process import Nursery  # a warm start needs no process

                self._nursery = Nursery()
                weakref.finalize(self, self._nursery.__exit__)
            if spare and len(calls) == 1:
                answers = [self._nursery.run_and_give_up(task, calls[0], self.seconds, spare.put)]
            else:
                answers = self._nursery.run(task, [calls[index] for index in missing], self.seconds)
            for index, answer in zip(missing, answers, strict=True):
                reports[index] = answer
                stored = answer | {"time": time.time(), "limit": self.seconds}
                cache.write("probes", keys[index], [json.dumps(stored).encode()])
        return reports


def _recall(key: str, seconds: float) -> dict:
    stored = cache.read("probes", key)
    report = json.loads(bytes(stored)) if stored else {}
    if report.get("failure") == "hang" and report["limit"] < seconds:
        return {}
    # A failure may pass: the GPU was full, or a missing library has been copied in.
    stale = "failure" in report and abs(time.time() - report["time"]) > _RETRY_FAILURES_AFTER_S
    return {} if stale else report


def failure_of(report: dict) -> Failure | None:
    return Failure(report["failure"], report["detail"]) if "failure" in report else None


def _with_prefix(report: dict, prefix: str) -> Iterator[tuple]:
    return ((name.removeprefix(prefix), value) for name, value in report.items() if name.startswith(prefix))
