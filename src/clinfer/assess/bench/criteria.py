"""Which of the five marks of a decision-grade benchmark a record meets, and what would meet the others."""

import math
from collections.abc import Mapping
from typing import Any

from clinfer.assess.bench.ratios import established_savings, uncertainty
from clinfer.assess.bench.record import Record

Verdict = tuple[bool | None, str]  # None: it was all given, but the measurements can't carry it

_RESULTS = {True: "met", False: "not met", None: "not established"}
_BUSY = 0.25
_LEAST_SECONDS = 30  # a shorter run flatters a nearly full queue
_WIDEST_INTERVAL = 1.25
_MORE_DATA = "Raise --seconds and --rounds."


def judge(record: Record) -> list[dict[str, Any]]:
    measured = [side for side in record["sides"] if side["status"] == "ok"]
    checks = {
        "representative load": _load,
        "identical conditions": _conditions,
        "cost, computed": _cost,
        "a cause": _cause,
        "a line item": _line_item,
    }
    verdicts = {
        name: check(record, measured) if measured else (False, "No side could be measured.")
        for name, check in checks.items()
    }
    return [
        {"name": name, "met": bool(met), "result": _RESULTS[met], "why": why}
        for name, (met, why) in verdicts.items()
    ]


def describe_load(workload: Record) -> str:
    if workload["kind"] == "concurrency":
        load = f"A concurrency of {workload['concurrency']}"
    else:
        source = "Poisson arrivals" if workload["kind"] == "poisson" else "A replayed trace"
        load = f"{source} at {workload['rate'] or 0:,.4g} a second"
    inputs = "real" if workload["real_inputs"] else "made-up"
    return f"{load} for {workload['seconds']:.4g} s, with {inputs} inputs"


def describe_noise(record: Mapping[str, Any]) -> str | None:
    load = record["machine"].get("background_load") or 0
    return f"Other programs used {load:.0%} of the cores, so the timings are noisy." if load > _BUSY else None


def is_overloaded(side: Record) -> bool:
    return side["load"]["rate"] > side["capacity"] * 1.001


def _load(record: Record, measured: list[Record]) -> Verdict:
    if not record["workload"]["load_was_chosen"]:
        return False, "No load was given. Give --rate, --concurrency or --trace."
    remedy = "Use a longer trace" if record["workload"]["kind"] == "trace" else "Raise --seconds"
    if (seconds := record["workload"]["seconds"]) < _LEAST_SECONDS:
        return None, f"The load lasted {seconds:.3g} s, and a decision takes {_LEAST_SECONDS}. {remedy}."
    if any(side["load"]["p95"]["high"] is None for side in measured):
        return None, f"Too few requests to bound p95. {remedy}."
    if overloaded := [side["name"] for side in measured if is_overloaded(side)]:
        return (
            None,
            f"The load is more than {overloaded[0]} can answer, so its latency has no bound. Lower --rate.",
        )
    return True, describe_load(record["workload"]) + "."


def _conditions(record: Record, measured: list[Record]) -> Verdict:
    absent = "".join(
        f" {side['name']} {'has' if side['status'] == 'failed' else 'is'} {side['status']}."
        for side in record["sides"]
        if side not in measured
    )
    if len(measured) < 2 or measured[0] is not record["sides"][0]:
        return False, f"clinfer was not measured beside another side.{absent or ' Give --against.'}"
    if record["unchecked_outputs"]:
        return (
            False,
            f"The outputs {record['unchecked_outputs']} vary from run to run, so they went unchecked.",
        )
    if record["rounds"] < 2:
        return False, "The sides ran one after the other. Use two or more --rounds."
    if noise := describe_noise(record):
        return None, noise
    return True, (
        f"The same requests and warm-up, in {record['rounds']} interleaved rounds, each side in its own "
        f"process. Outputs match those of {record['reference']}.{absent}"
    )


def _cost(record: Record, measured: list[Record]) -> Verdict:
    if unpriced := [side["name"] for side in measured if not side["cost"]]:
        return False, f"No price for {', '.join(unpriced)}. Give --price-per-hour."
    if noise := describe_noise(record):
        return None, noise
    for side in measured:
        if (uncertainty(side["capacity_by_round"]) or math.inf) > _WIDEST_INTERVAL:
            wanted = f"{_WIDEST_INTERVAL - 1:.0%}"
            return None, f"The capacity of {side['name']} is not known within {wanted}. {_MORE_DATA}"
    return True, "From the given prices and the measured rates."


def _cause(record: Record, measured: list[Record]) -> Verdict:
    ours = record["sides"][0]
    if not ours["causes"]:
        return False, f"No kernels were profiled. {ours['why_no_causes'] or ''}".strip()
    if noise := describe_noise(record):
        return None, noise
    return True, f"The largest share of clinfer's time is {ours['causes']['verdict']}."


def _line_item(record: Record, measured: list[Record]) -> Verdict:
    item = record["line_item"]
    compared = [side["name"] for side in item["sides"] if side["margin_change"] is not None] if item else []
    if not compared:
        return False, (
            "It takes --monthly-requests, --monthly-revenue, and prices for clinfer and another side "
            "that both hold the latency goal, if there is one."
        )
    if _cost(record, measured)[0] is None or _load(record, measured)[0] is None:
        return None, "It rests on the load and the cost, and one of those is not established."
    if doubtful := sorted(set(compared) - established_savings(record["ratios"])):
        return None, f"The rounds don't show whether clinfer or {doubtful[0]} costs less. {_MORE_DATA}"
    return True, "From the given volume and revenue."
