"""How clinfer compares with each other side, and how much of that the rounds establish."""

import math
import statistics
from collections.abc import Sequence

from clinfer.assess.bench.record import Record

# Student's t at 97.5%, by degrees of freedom. Between two entries the wider is taken.
_STUDENT_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 19: 2.093}


def uncertainty(rates: Sequence[float], against: Sequence[float] | None = None) -> float | None:
    """The factor either way of a 95% interval for a rate, or for a ratio of two. None if it is unbounded.

    Rates of one round are divided by each other first, since a drift in the machine falls on both.
    """
    against = against or [1.0] * len(rates)
    if len(rates) < 2 or not all((*rates, *against)):
        return None
    logarithms = [math.log(ours / theirs) for ours, theirs in zip(rates, against, strict=True)]
    student = min(value for freedom, value in _STUDENT_T.items() if freedom < len(rates))
    return math.exp(student * statistics.stdev(logarithms) / math.sqrt(len(rates)))


def compare_sides(sides: Sequence[Record], item: Record | None, *, noisy: bool) -> list[Record]:
    """The first side's capacity, cost a request and cost a month, as multiples of each other side's."""
    ours, *others = sides
    months = {month["name"]: month["monthly_cost"] for month in item["sides"]} if item else {}
    ratios = []
    for other in others:
        if not (ours["capacity"] and other["capacity"]):
            continue
        factor = uncertainty(ours["capacity_by_round"], other["capacity_by_round"])
        pairs = {
            "capacity": [side["capacity"] for side in (ours, other)],
            "cost": [side["cost"] and side["cost"]["per_request_at_capacity"] for side in (ours, other)],
            "monthly_cost": [months.get(side["name"]) for side in (ours, other)],
        }
        ratios.append(
            {"against": other["name"]}
            | {
                name: _ratio(pair[0] / pair[1], factor, noisy) if all(pair) else None
                for name, pair in pairs.items()
            }
        )
    return ratios


def established_savings(ratios: Sequence[Record]) -> set[str]:
    """The sides whose month is known to cost more than the first side's, or known to cost less."""
    return {
        each["against"] for each in ratios if each["monthly_cost"] and each["monthly_cost"]["established"]
    }


def _ratio(ratio: float, factor: float | None, noisy: bool) -> Record:
    if factor is None:
        return {"ratio": ratio, "low": None, "high": None, "established": False}
    low, high = ratio / factor, ratio * factor
    return {"ratio": ratio, "low": low, "high": high, "established": not (noisy or low <= 1 <= high)}
