"""From measured rates and the user's prices to the cost of a request, and of a month."""

import math
from collections.abc import Sequence
from typing import Any

HOURS_A_MONTH = 730


def request_costs(
    price_per_hour: float, rate: float | None, throughput: float, capacity: float, tokens: float | None
) -> dict[str, Any]:
    """An offered `rate` above the capacity takes more machines. A fixed concurrency has no offered rate."""
    per_second = price_per_hour / 3600
    machines = max(1, math.ceil(rate / capacity)) if rate else 1
    at_load, at_capacity = machines * per_second / (rate or throughput), per_second / capacity
    return {
        "price_per_hour": price_per_hour,
        "machines_at_load": machines,
        "per_request_at_load": at_load,
        "per_request_at_capacity": at_capacity,
        "per_token_at_load": at_load / tokens if tokens else None,
        "per_token_at_capacity": at_capacity / tokens if tokens else None,
    }


def line_item(
    sides: Sequence[dict[str, Any]], requests: float, revenue: float | None
) -> dict[str, Any] | None:
    """Each priced side's month, and what moving from it to the first side would save.

    A machine works at the highest rate that holds the latency goal, or without one at its capacity.
    """
    months: list[dict[str, Any]] = []
    for side in sides:
        usable = side["capacity"] if side["slo_rate"] is None else side["slo_rate"]
        if not side["cost"] or not usable:
            continue
        hours, price = requests / usable / 3600, side["cost"]["price_per_hour"]
        machines = math.ceil(hours / HOURS_A_MONTH)
        months.append(
            {
                "name": side["name"],
                "monthly_cost": hours * price,
                "machines": machines,
                "monthly_cost_always_on": machines * HOURS_A_MONTH * price,
                "saving": None,
                "saving_always_on": None,
                "margin_change": None,
            }
        )
    if not months:
        return None
    ours, *others = months
    for month in others if ours["name"] == sides[0]["name"] else ():
        month["saving"] = month["monthly_cost"] - ours["monthly_cost"]
        month["saving_always_on"] = month["monthly_cost_always_on"] - ours["monthly_cost_always_on"]
        month["margin_change"] = month["saving"] / revenue if revenue else None
    return {"monthly_requests": requests, "monthly_revenue": revenue, "sides": months}
