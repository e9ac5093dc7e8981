"""Finished advice. `dataclasses.asdict` of it is the JSON that is printed and saved."""

from dataclasses import dataclass
from enum import StrEnum

from clinfer.assess.profile.result import Hotspot, Shares
from clinfer.formats import Format

ADVICE = Format("clinfer-advice", 1, "advice", "clinfer advise --json")
HOST_ROUTES = ("stay", "fix-io", "restructure", "cython", "native")
DEVICE_ROUTES = ("cuda", "hip", "opencl", "mixed")


class Basis(StrEnum):
    MEASURED = "measured"
    ESTIMATED = "estimated"  # worked out from measurements and assumptions
    ASSUMED = "assumed"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Figure:
    value: float | None
    basis: Basis
    note: str = ""
    low: float | None = None
    high: float | None = None


def assumed(value: float, note: str = "") -> Figure:
    return Figure(value, Basis.ASSUMED, note)


def unknown(why: str) -> Figure:
    return Figure(None, Basis.UNKNOWN, why)


_UNPRICED = unknown("It needs a measurement, a volume and a price.")


@dataclass(frozen=True)
class Deployment:
    """One route on one target."""

    target: str
    api: str | None  # cuda, hip, opencl or host; None if the route doesn't serve the target
    speedup: Figure
    latency_ms: Figure
    devices: Figure
    meets_goal: bool | None
    retune_hours: Figure
    revalidate_hours: Figure
    upkeep_hours_per_year: Figure
    hardware_cost: Figure = _UNPRICED  # over the horizon
    measure_with: str | None = None  # the commands to run there, one a line, if it is unmeasured


@dataclass(frozen=True)
class Route:
    name: str
    targets_served: int
    speedup: Figure  # on the slowest target it serves
    port_hours: Figure
    replacement_hours: dict[str, Figure]  # of cuDNN, TensorRT and NCCL, where the run needs them
    retune_and_revalidate_hours: Figure
    upkeep_hours_per_year: Figure
    rewrite_hours_avoided: Figure
    devices: Figure
    meets_goal: bool | None
    engineering_cost: Figure  # over the horizon, with the chance of a rewrite
    hardware_cost: Figure  # over the horizon
    break_even_month: Figure  # against staying as you are
    deployments: tuple[Deployment, ...]


@dataclass(frozen=True)
class Flip:
    """A change that would give another verdict."""

    assumption: str
    verdict: str
    text: str
    now: float | None = None
    flips_at: float | None = None


@dataclass(frozen=True)
class Advice:
    format: str
    version: int
    verdict: str
    reason: str
    flips: tuple[Flip, ...]  # nearest first
    routes: tuple[Route, ...]
    shares: Shares
    offloadable: float  # of the whole time, as Amdahl's curve needs it
    compile: tuple[Hotspot, ...]
    latency_now_ms: Figure
    horizon_months: int
    targets: tuple[str, ...]
    assumptions: dict[str, float]
    notes: tuple[str, ...]
