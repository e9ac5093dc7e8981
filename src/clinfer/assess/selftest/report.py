"""What a self-test found, and the file that a stranger can send."""

import os
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from clinfer.assess.doctor.speed import Ceilings
from clinfer.assess.selftest.paths import PLAIN, Speed
from clinfer.assess.selftest.privacy import scrubbed
from clinfer.device.discovery import Device
from clinfer.engine.trial.terms import TOLERANCES
from clinfer.formats import Format
from clinfer.version import __version__

REPORT = Format("clinfer-selftest", 1, "a self-test's report", "clinfer selftest")


@dataclass(frozen=True)
class Outcome:
    case: str
    precision: str
    variant: str
    choice: str
    error: float | None
    failure: str | None
    path: str = PLAIN
    blames: str = ""  # its variant; but its path, if the variant exists without that


def to_avoid(outcomes: Iterable[Outcome]) -> list[str]:
    """A path is not to blame for a variant that fails anyway."""
    failed = [item for item in outcomes if item.failure]
    variants = {item.variant for item in failed if item.blames == item.variant}
    return sorted(variants | {item.blames for item in failed if item.variant not in variants})


@dataclass(frozen=True)
class SelfTest:
    device: Device
    outcomes: tuple[Outcome, ...]
    seconds: float
    is_remembered: bool = True  # if not, the variants that failed are still used
    ceilings: Ceilings | None = None
    speeds: tuple[Speed, ...] = ()
    unreached: tuple[str, ...] = ()  # what there was no time for

    @property
    def avoided(self) -> list[str]:
        return to_avoid(self.outcomes)

    def by_variant(self) -> dict[str, list[Outcome]]:
        variants = sorted({item.variant for item in self.outcomes})
        return {variant: [item for item in self.outcomes if item.variant == variant] for variant in variants}

    def to_json(self) -> dict[str, Any]:
        """Whatever a driver or the system has worded is scrubbed."""
        device = self.device
        answers = {name: value for name, value in asdict(device.listing).items() if name != "uuid"}
        names = {name: getattr(device, name) for name in ("name", "platform", "driver")}
        return {
            **REPORT.header,
            "clinfer": __version__,
            "system": scrubbed(f"{platform.platform()}, Python {platform.python_version()}"),
            "device": device.to_json() | scrubbed(names | {"library": os.path.basename(device.library)}),
            "answers": scrubbed(answers),
            "offered": asdict(device.offered or device.capabilities),
            "trial": [_scrubbing(item, "detail", "time") for item in device.verdict],
            "ceilings": self.ceilings and asdict(self.ceilings),
            "speeds": [_scrubbing(item, "failure") for item in self.speeds],
            "seconds": self.seconds,
            "tolerances": TOLERANCES,
            "avoided": self.avoided,
            "remembered": self.is_remembered,
            "unreached": self.unreached,
            "checks": [_scrubbing(item, "failure") for item in self.outcomes],
        }


def _scrubbing(item: Any, text: str, *left_out: str) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(item).items() if name not in left_out}
    return fields | {text: scrubbed(fields[text])}
