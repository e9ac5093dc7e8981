"""Amdahl's law, and the speed-up it predicts for each route that needs no device."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from clinfer.assess.profile.result import Range
from clinfer.assess.profile.spans import Cause

_LEAST_REMAINDER = 0.001  # no sampled profile can vouch for less


class Gains(NamedTuple):
    """How much faster a route makes the part it applies to. All are assumptions."""

    io_overlap: Range = Range(8, 2, 32)
    cython_arithmetic: Range = Range(40, 8, 150)
    cython_objects: Range = Range(1.8, 1.2, 4)
    native_objects: Range = Range(8, 3, 25)
    batching: Range = Range(20, 4, 100)
    replacing_calls: Range = Range(2, 1.2, 5)
    gpu_kernels: Range = Range(10, 3, 40)


def speedup(parts: Iterable[tuple[float, float]]) -> float:
    """The whole's speed-up when each (share, factor) part is made that much faster."""
    return 1 / max(1 - sum(share * (1 - 1 / factor) for share, factor in parts), _LEAST_REMAINDER)


def ceiling(share: float) -> float:
    return speedup([(share, float("inf"))])


def speedup_range(parts: list[tuple[float, Range]], samples: int | None) -> Range:
    """After a large gain, what is left is a small share that few samples saw, so their error counts too."""
    moved = min(1.0, sum(share for share, _ in parts))
    error = 1.96 * math.sqrt(moved * (1 - moved) / samples) / moved if samples and moved else 0.0
    scales = max(0.0, 1 - error), min(1 + error, 1 / (moved or 1))
    return Range(
        speedup((share, gain.expected) for share, gain in parts),
        min(speedup((share * scale, gain.low) for share, gain in parts) for scale in scales),
        max(speedup((share * scale, gain.high) for share, gain in parts) for scale in scales),
    )


def predict(
    io: float, causes: Mapping[str, float], host_fraction: float, gains: Gains, samples: int | None
) -> dict[str, Range]:
    share = {cause: causes.get(cause, 0.0) * host_fraction for cause in Cause}
    arithmetic = (share[Cause.ARITHMETIC], gains.cython_arithmetic)
    rewritten = share[Cause.OBJECTS] + share[Cause.OTHERS]
    tiny_calls = (share[Cause.TINY_CALLS], gains.batching)
    return {
        "fix-io": speedup_range([(io * host_fraction, gains.io_overlap)], samples),
        "restructure": speedup_range([tiny_calls, (share[Cause.OTHERS], gains.replacing_calls)], samples),
        "cython": speedup_range([arithmetic, (share[Cause.OBJECTS], gains.cython_objects)], samples),
        "native": speedup_range([arithmetic, tiny_calls, (rewritten, gains.native_objects)], samples),
    }
