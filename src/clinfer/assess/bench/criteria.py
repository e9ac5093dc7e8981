"""Which of the five marks of a decision-grade benchmark a record meets, and what would meet the others."""

from typing import Any

Record = dict[str, Any]
Verdict = tuple[bool, str]

_BUSY = 0.25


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
    return [{"name": name, "met": met, "why": why} for name, (met, why) in verdicts.items()]


def describe_load(workload: Record) -> str:
    if workload["kind"] == "concurrency":
        load = f"A concurrency of {workload['concurrency']}"
    else:
        source = "Poisson arrivals" if workload["kind"] == "poisson" else "A replayed trace"
        load = f"{source} at {workload['rate'] or 0:,.4g} a second"
    inputs = "real" if workload["real_inputs"] else "made-up"
    return f"{load} for {workload['seconds']:.4g} s, with {inputs} inputs"


def describe_noise(record: Record) -> str | None:
    load = record["machine"]["background_load"] or 0
    return f"Other programs used {load:.0%} of the cores, so the timings are noisy." if load > _BUSY else None


def _load(record: Record, measured: list[Record]) -> Verdict:
    if not record["workload"]["load_was_chosen"]:
        return False, "No load was given. Give --rate, --concurrency or --trace."
    if any(side["load"]["p95"]["high"] is None for side in measured):
        remedy = "Use a longer trace" if record["workload"]["kind"] == "trace" else "Raise --seconds"
        return False, f"Too few requests to bound p95. {remedy}."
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
    return True, (
        f"The same requests and warm-up, in {record['rounds']} interleaved rounds, each side in its own "
        f"process. Outputs match those of {record['reference']}.{absent}"
    )


def _cost(record: Record, measured: list[Record]) -> Verdict:
    if unpriced := [side["name"] for side in measured if not side["cost"]]:
        return False, f"No price for {', '.join(unpriced)}. Give --price-per-hour."
    return True, "From the given prices and the measured rates."


def _cause(record: Record, measured: list[Record]) -> Verdict:
    ours = record["sides"][0]
    if not ours["causes"]:
        return False, f"No kernels were profiled. {ours['why_no_causes'] or ''}".strip()
    return True, f"The largest share of clinfer's time is {ours['causes']['verdict']}."


def _line_item(record: Record, measured: list[Record]) -> Verdict:
    item = record["line_item"]
    if item and any(side["margin_change"] is not None for side in item["sides"]):
        return True, "From the given volume and revenue."
    return False, (
        "It takes --monthly-requests, --monthly-revenue, and prices for clinfer and another side "
        "that both hold the latency goal, if there is one."
    )
