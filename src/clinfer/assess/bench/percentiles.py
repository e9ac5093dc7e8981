"""Percentiles of latency with 95% confidence intervals."""

import math
from typing import Any

import numpy as np

from clinfer.assess.bench.load import Measurement

_BLOCKS = 10
_STUDENT_T = 2.262  # 97.5%, for _BLOCKS - 1 degrees of freedom
_NORMAL = 1.96


def percentile(latencies: np.ndarray, fraction: float) -> dict[str, float | None]:
    """In ms. `high` is None if there are too few requests to bound the percentile from above.

    Requests that queue behind each other are slow together, so they say less than their number suggests.
    The share under the percentile is therefore taken in consecutive blocks, and the interval of its mean
    is mapped back to latencies (Woodruff's method).
    """
    count = len(latencies)
    if not count:
        return dict.fromkeys(("ms", "low", "high"))
    estimate = np.quantile(latencies, fraction, method="inverted_cdf")
    margin = _NORMAL * math.sqrt(fraction * (1 - fraction) / count)
    if count >= _BLOCKS:
        shares = [block.mean() for block in np.array_split(latencies <= estimate, _BLOCKS)]
        margin = max(margin, _STUDENT_T * float(np.std(shares, ddof=1)) / math.sqrt(_BLOCKS))
    low = np.quantile(latencies, max(0.0, fraction - margin), method="lower")
    high = np.quantile(latencies, min(1.0, fraction + margin), method="higher")
    bounded = fraction**count <= 0.025  # the chance that even the slowest request lies below the percentile
    return {
        "ms": float(estimate) * 1e3,
        "low": float(low) * 1e3,
        "high": float(high) * 1e3 if bounded else None,
    }


def summarise(measured: Measurement, *, open_loop: bool = True) -> dict[str, Any]:
    latencies = np.array(measured.latencies)
    return {
        "rate": measured.requests / (measured.window if open_loop else measured.elapsed),
        "throughput": measured.answered / measured.elapsed,
        "requests": measured.requests,
        "errors": measured.refused + measured.unanswered,
        "first_error": measured.first_error,
        **{f"p{rank}": percentile(latencies, rank / 100) for rank in (50, 95, 99)},
    }


def holds_goal(measured: Measurement, goal_ms: float) -> bool:
    """Whether 95% of all requests were answered in time. A refused one was not."""
    in_time = min(measured.answered, sum(latency * 1e3 <= goal_ms for latency in measured.latencies))
    return in_time >= 0.95 * measured.requests
