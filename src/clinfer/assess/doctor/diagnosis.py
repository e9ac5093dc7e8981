"""The doctor's whole visit: gather evidence, draw findings, and measure what works."""

import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from clinfer.assess.doctor.container import missing_compose_lines
from clinfer.assess.doctor.driver_checks import check_drivers
from clinfer.assess.doctor.evidence import Evidence, Finding, gather_evidence
from clinfer.assess.doctor.hardware_checks import check_hardware
from clinfer.assess.doctor.speed import Ceilings, ceilings_of, check_speed
from clinfer.device import cache
from clinfer.device.discovery import Device, make_device, select_device
from clinfer.device.probe.survey import Listed, time_limit
from clinfer.errors import ClinferError

_MEASURE_UNTIL_S = 27.0
_ONE_MEASUREMENT_S = 6.0
_SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class DeviceReport:
    device: Device
    ceilings: Ceilings | None


@dataclass(frozen=True)
class Diagnosis:
    system: str
    drivers: tuple[Listed, ...]
    devices: tuple[DeviceReport, ...]  # those that work, best first
    findings: tuple[Finding, ...]  # worst first
    compose: str  # what a container's Compose service lacks

    def to_json(self) -> dict[str, object]:
        return {
            "version": 1,
            "system": self.system,
            "drivers": [
                {
                    **asdict(entry.driver),
                    "devices": [listing.name for listing in entry.listings],
                    "failure": entry.failure and entry.failure.stage,
                }
                for entry in self.drivers
            ],
            "devices": [
                {**report.device.to_json(), "ceilings": report.ceilings and asdict(report.ceilings)}
                for report in self.devices
            ],
            "findings": [asdict(finding) for finding in self.findings],
            "compose": self.compose,
        }


def diagnose(*, device: Device | str | int | None = None, measure: bool = True) -> Diagnosis:
    """Check every driver and device, and measure the working ones (or only `device`)."""
    deadline = time.monotonic() + max(_MEASURE_UNTIL_S, 2 * time_limit(1))
    evidence = gather_evidence()
    findings = explain(evidence)
    sound = (outcome for outcome in evidence.outcomes if outcome.tried.failure is None)
    working = [make_device(outcome.driver, outcome.listing, outcome.tried) for outcome in sound]
    findings += _check_settings(has_devices=bool(working))
    if device is not None:  # however long a slow machine took so far, the one that is asked for gets its time
        deadline = time.monotonic() + _MEASURE_UNTIL_S
    chosen = select_device(device).listing if device is not None and working else None
    reports: list[DeviceReport] = []
    for found in working:
        ceilings = None
        if measure and chosen in (None, found.listing):
            try:
                ceilings = _measure_before(deadline, found)
                findings += check_speed(found, ceilings)
            except ClinferError as error:
                fix = (f"clinfer doctor --device {len(reports)}",)
                findings.append(Finding("not-measured", "warning", str(error), fix))
        reports.append(DeviceReport(found, ceilings))
    system = evidence.system
    setting = " in a container" if system.in_container else " under WSL" if system.in_wsl else ""
    return Diagnosis(
        system.release.get("PRETTY_NAME", "An unknown system") + setting,
        evidence.listed,
        tuple(reports),
        tuple(sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))),
        missing_compose_lines(evidence, cache.cache_dir().resolve()),
    )


def explain(evidence: Evidence) -> list[Finding]:
    return list(
        dict.fromkeys([*check_drivers(evidence), *check_hardware(evidence), *_check_features(evidence)])
    )


def _check_settings(*, has_devices: bool) -> Iterator[Finding]:
    """What would stop or slow a model although the drivers are sound."""
    if has_devices and (chosen := os.environ.get("CLINFER_DEVICE", "").strip()):
        try:
            select_device(chosen)
        except ClinferError:
            summary = f"CLINFER_DEVICE is '{chosen}', which matches no working device, so no model will open."
            yield Finding("chosen-device-missing", "error", summary, ("unset CLINFER_DEVICE",))
    folder = cache.cache_dir().absolute()
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        summary = f"The cache {folder} can't be written ({error.strerror}), so every start compiles again."
        yield Finding(
            "cache-unwritable", "warning", summary, ("Set CLINFER_CACHE_DIR to a folder of yours.",)
        )


def _measure_before(deadline: float, device: Device) -> Ceilings:
    seconds = deadline - time.monotonic()
    if seconds < _ONE_MEASUREMENT_S:
        raise ClinferError(f"No time was left to measure {device.name} ({device.platform}).")
    return ceilings_of(device, fresh=True, seconds=seconds)


def _check_features(evidence: Evidence) -> Iterator[Finding]:
    for outcome in evidence.outcomes:
        for feature, reason in outcome.tried.refused.items():
            if outcome.listing.kind == "gpu" and feature not in outcome.tried.features:
                yield Finding(
                    "feature-refused",
                    "note",
                    f"{outcome.listing.name} failed the test of {feature}, so it goes unused: {reason}",
                    ("A newer driver may pass it.",),
                )
