"""Runs the checks in a child process, and remembers which variants failed."""

import contextlib
import math
import platform
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from clinfer.assess.selftest.cases import CASES, Case
from clinfer.assess.selftest.checks import TOLERANCES, Check, build_checks, list_checks, measure
from clinfer.child import Isolated
from clinfer.device import verdicts
from clinfer.device.discovery import Device, select_device
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.formats import Format
from clinfer.progress import build_progress
from clinfer.version import __version__

REPORT = Format("clinfer-selftest", 1, "a self-test's report", "clinfer selftest")

_BATCH = 24  # checks whose kernels are built together
_PATIENCE = 90.0  # seconds for one check, with its build on a slow board


@dataclass(frozen=True)
class Outcome:
    case: str
    precision: str
    variant: str
    choice: str
    error: float | None
    failure: str | None


@dataclass(frozen=True)
class SelfTest:
    device: Device
    outcomes: tuple[Outcome, ...]
    seconds: float
    is_remembered: bool = True  # if not, the variants that failed are still used

    @property
    def avoided(self) -> list[str]:
        return _failed_variants(self.outcomes)

    def by_variant(self) -> dict[str, list[Outcome]]:
        variants = sorted({item.variant for item in self.outcomes})
        return {variant: [item for item in self.outcomes if item.variant == variant] for variant in variants}

    def to_json(self) -> dict[str, Any]:
        return {
            **REPORT.header,
            "clinfer": __version__,
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "device": self.device.to_json(),
            "seconds": self.seconds,
            "tolerances": TOLERANCES,
            "avoided": self.avoided,
            "remembered": self.is_remembered,
            "checks": [*map(asdict, self.outcomes)],
        }


def selftest(device: Any = "auto", *, per_variant: int = 2, cases: Sequence[Case] = CASES) -> SelfTest:
    """Variants that failed before are tried again, and are used again if they now pass."""
    started, chosen = time.monotonic(), _avoiding(select_device(device), [])
    outcomes: list[Outcome] = []
    with Isolated() as child:
        # Loops come first: the other cases use them to lay out their operands.
        for kind in ("loops", "product", "attention", "chain"):
            sound = _avoiding(chosen, _failed_variants(outcomes))
            checks = [
                check
                for case in cases
                for precision in TOLERANCES
                if case.kind == kind
                for check in list_checks(case, precision, sound, per_variant)
            ]
            outcomes += _run_checks(child, checks, sound, f"Checking {kind} kernels")
    result = SelfTest(chosen, tuple(outcomes), time.monotonic() - started)
    untested = set(verdicts.load(chosen.identity)) - set(result.by_variant())
    try:
        verdicts.store(chosen.identity, {*result.avoided, *untested})
    except ClinferError as error:  # the report is still worth having
        warnings.warn(str(error), ClinferWarning, stacklevel=2)
        return replace(result, is_remembered=False)
    return result


def _run_checks(child: Isolated, checks: Sequence[Check], device: Device, doing: str) -> list[Outcome]:
    outcomes = []
    with build_progress(doing) as progress:
        for number, check in enumerate(checks):
            progress(number, len(checks))
            if number % _BATCH == 0:
                with contextlib.suppress(ClinferError):  # the guilty check will meet it again, alone
                    child.call(build_checks, checks[number : number + _BATCH], device, seconds=4 * _PATIENCE)
            outcomes += _run_check(child, check, device)
    return outcomes


def _run_check(child: Isolated, check: Check, device: Device) -> list[Outcome]:
    """No outcome, if the device's limits keep the choice from ever being launched."""
    names = check.case, check.precision, check.variant, check.choice
    try:
        measured = child.call(measure, check, device, seconds=_PATIENCE)
    except ClinferError as error:
        return [Outcome(*names, None, str(error))]
    if not measured.launched:
        return []
    if not math.isfinite(measured.error):
        return [Outcome(*names, None, "gave NaNs or infinities")]
    wrong = measured.error > TOLERANCES[check.precision]
    return [Outcome(*names, measured.error, f"is off by {measured.error:.2g}" if wrong else None)]


def _failed_variants(outcomes: Iterable[Outcome]) -> list[str]:
    return sorted({item.variant for item in outcomes if item.failure})


def _avoiding(device: Device, variants: Sequence[str]) -> Device:
    return replace(device, capabilities=replace(device.capabilities, avoided_variants=tuple(variants)))
