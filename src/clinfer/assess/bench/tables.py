"""A record's figures as tables, which the terminal and the page both show."""

from collections.abc import Collection, Sequence

from clinfer.assess.bench.record import Record
from clinfer.assess.report import Badge, Table
from clinfer.readable import duration, money, percent, significant

Named = Sequence[tuple[str, Record]]  # sides, each under the name to show

MILLION = 1_000_000
_SHOWN_KERNELS = 12


def measured_sides(record: Record) -> list[tuple[str, Record]]:
    return [(side["name"], side) for side in record["sides"] if side["status"] == "ok" and side["load"]]


def sides_table(sides: Named) -> Table:
    rows = []
    for name, side in sides:
        device = side["device"] or {}
        status = Badge(side["status"], {"ok": "good", "missing": "warning"}.get(side["status"], "bad"))  # type: ignore[arg-type]
        cells = (device.get("name"), device.get("driver"), side["version"], side["precision"])
        rows.append([name, status, *(cell or "–" for cell in cells)])
    return Table(["Side", "Status", "Device", "Driver", "Version", "Precision"], rows)


def latency_table(sides: Named) -> Table:
    with_goal = any(side["slo_rate"] is not None for _, side in sides)
    rows = [
        [
            name,
            *(_interval(side["load"][rank]) for rank in ("p50", "p95", "p99")),
            f"{side['load']['errors']:,} of {side['load']['requests']:,}",
            significant(side["service_ms"]),
            significant(side["capacity"]),
            *([significant(side["slo_rate"])] if with_goal else []),
        ]
        for name, side in sides
    ]
    columns = ["Side", ">p50", ">p95", ">p99", ">Errors", ">Alone", ">Capacity /s"]
    return Table(
        columns + [">Holds goal /s"] * with_goal, rows, "Latency in ms, with 95% confidence intervals"
    )


def cost_table(sides: Named) -> Table | None:
    priced = [(name, side["cost"]) for name, side in sides if side["cost"]]
    if not priced:
        return None
    units = ["request", "token"] if any(cost["per_token_at_load"] for _, cost in priced) else ["request"]
    parts = [(unit, state) for unit in units for state in ("load", "capacity")]
    rows = [
        [
            name,
            money(cost["price_per_hour"]),
            *(money(a_million(cost[f"per_{unit}_at_{state}"])) for unit, state in parts),
        ]
        for name, cost in priced
    ]
    return Table(
        ["Side", ">An hour", *(f">1M {unit}s at {state}" for unit, state in parts)],
        rows,
        "Each side at its own price",
    )


def a_million(cost: float | None) -> float | None:
    return None if cost is None else cost * MILLION


def usage_table(sides: Named) -> Table:
    rows = [
        [
            name,
            percent(side["usage"]["utilisation"]),
            significant(side["usage"]["cpu_ms_per_request"]),
            significant(side["usage"]["joules_per_request"]),
            "–" if side["agreement"]["error"] is None else f"{side['agreement']['error']:.1e}",
            percent(side["agreement"]["top_answer"], 1),
        ]
        for name, side in sides
    ]
    columns = [
        "Side",
        ">Device busy",
        ">CPU ms a request",
        ">Joules a request",
        ">Output error",
        ">Same top answer",
    ]
    return Table(columns, rows, "Use of the machine under the load, and agreement with the reference")


def month_table(item: Record, established: Collection[str]) -> Table:
    rows = []
    for side in item["sides"]:
        margin = side["margin_change"]
        points = "–" if margin is None else f"{margin * 100:+.2f} points".replace("-", "−")
        saved: list[object] = [money(side["saving"]), points, money(side["saving_always_on"])]
        if side["saving"] is not None and side["name"] not in established:
            saved = [Badge("not established", "warning"), "–", "–"]
        costs = money(side["monthly_cost"]), money(side["monthly_cost_always_on"])
        rows.append([side["name"], costs[0], *saved[:2], f"{side['machines']:,}", costs[1], saved[2]])
    columns = [
        "Side",
        ">Paid by use",
        ">Saved by clinfer",
        ">Gross margin",
        ">Machines",
        ">Always on",
        ">Saved",
    ]
    return Table(columns, rows, f"A month of {item['monthly_requests']:,.0f} requests")


def kernel_table(name: str, causes: Record) -> Table:
    total = sum(causes["seconds_by_bound"].values())
    kernels = sorted(causes["kernels"], key=lambda kernel: -kernel["seconds"])
    rows = [
        [
            kernel["name"],
            _nodes(kernel["nodes"]),
            duration(kernel["seconds"]),
            percent(kernel["seconds"] / total),
            percent(kernel["occupancy"]),
            percent(kernel["share_of_roof"]),
            Badge(kernel["bound"]),
        ]
        for kernel in kernels[:_SHOWN_KERNELS]
    ]
    columns = ["Kernel", "Nodes", ">Time", ">Share", ">Occupancy", ">Of its roof", "Limit"]
    return Table(columns, rows, f"{name}: the slowest {len(rows)} of {len(kernels)} kernels")


def criteria_table(record: Record) -> Table:
    rows = [
        [
            entry["name"].capitalize(),
            Badge(entry["result"], "good" if entry["met"] else "warning"),
            entry["why"],
        ]
        for entry in record["criteria"]
    ]
    met = sum(entry["met"] for entry in record["criteria"])
    return Table(["Criterion", "Result", "Why"], rows, f"This result meets {met} of the {len(rows)} criteria")


def _interval(percentile: Record) -> str:
    if percentile["ms"] is None:
        return "–"
    high = "?" if percentile["high"] is None else significant(percentile["high"])
    return f"{significant(percentile['ms'])} ({significant(percentile['low'])}–{high})"


def _nodes(names: Sequence[str]) -> str:
    return "".join(names[:1]) + (f" +{len(names) - 1}" if len(names) > 1 else "")
