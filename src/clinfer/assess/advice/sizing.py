"""How many devices a load needs, if its p95 is to stay within a budget."""

import math

from clinfer.assess.advice.evidence import Measurement
from clinfer.assess.advice.result import Basis

_TAIL = 0.05


def p95_ms(service_ms: float, utilisation: float) -> float:
    """For random arrivals and a constant service time (M/D/1), taking the wait's tail as exponential."""
    if utilisation <= _TAIL:
        return service_ms
    return service_ms * (1 + math.log(utilisation / _TAIL) / (2 * (1 - utilisation)))


def safe_utilisation(service_ms: float, budget_ms: float, highest: float) -> float:
    if p95_ms(service_ms, highest) <= budget_ms:
        return highest
    low, high = 0.0, highest
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if p95_ms(service_ms, middle) <= budget_ms else (low, middle)
    return low


def safe_rate(measurement: Measurement, budget_ms: float, highest_utilisation: float) -> tuple[float, Basis]:
    """Model runs a second on one device; 0 if even a lone request is too slow."""
    capacity = measurement.capacity or 1000 / measurement.service_ms
    highest = capacity * highest_utilisation
    broke_at = min((rate for rate, p95 in measurement.curve if p95 > budget_ms), default=math.inf)
    held = max((rate for rate, _ in measurement.curve if rate < broke_at), default=0.0)
    if held and broke_at < math.inf:
        return min(held, highest), Basis.MEASURED
    modelled = capacity * safe_utilisation(measurement.service_ms, budget_ms, highest_utilisation)
    # A rate at which the goal was seen to break caps what the model may promise.
    return min(max(held, modelled), highest, broke_at / 2), Basis.ESTIMATED
