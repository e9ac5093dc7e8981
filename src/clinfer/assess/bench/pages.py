"""What is shown of a record, or of several: blocks for the HTML page. The terminal shows those it can."""

from collections.abc import Iterator

from clinfer.assess import report
from clinfer.assess.bench import tables
from clinfer.assess.bench.criteria import describe_load, describe_noise, is_overloaded
from clinfer.assess.bench.ratios import established_savings
from clinfer.assess.bench.record import Record
from clinfer.assess.report import Block, Heading, Note, Paragraph, Series
from clinfer.readable import duration, money, significant

TITLE = "Benchmark of"

_OVER_THE_ROOF = 1.1


def record_title(record: Record) -> tuple[str, str]:
    machine = record["machine"]
    facts = (
        describe_load(record["workload"]),
        f"{machine['cpu']}, {machine['cores']} cores",
        record["created"],
    )
    return f"{TITLE} {record['model']['name']}", " · ".join(facts)


def record_blocks(record: Record) -> Iterator[Block]:
    sides = tables.measured_sides(record)
    yield from _verdict(record)
    yield from _strained(sides)
    if noise := describe_noise(record):
        yield Note(noise, "warning", "The machine was busy")
    yield from _absent([(side["name"], side) for side in record["sides"]])
    if sides:
        yield _headline_figures(*sides[0], record)
    yield tables.criteria_table(record)
    if sides:
        yield from _latency(sides, record["slo_ms"], drawn=sides)
        yield from _cost(sides, drawn=sides)
        if record["line_item"]:
            yield tables.month_table(record["line_item"], established_savings(record["ratios"]))
        yield from _causes(sides, record)
    yield Heading("What was measured")
    yield tables.sides_table([(side["name"], side) for side in record["sides"]])
    yield Paragraph(
        f"Model SHA-256 {record['model']['sha256']}. Workload {record['workload']['sha256'][:16]}. "
        f"Machine {record['machine']['host']}, {record['machine']['system']}.",
        quiet=True,
    )


def comparison_blocks(comparison: Record) -> Iterator[Block]:
    entries = comparison["records"]
    first = entries[0]["label"]
    if comparison["comparable"]:
        yield Note("The records are of the same model and workload.", "good", "Comparable")
    for entry in entries:
        if entry["not_comparable"]:
            yield Note(
                " ".join(entry["not_comparable"]), "bad", f"{entry['label']} is not comparable with {first}"
            )
        if entry["caveats"]:
            yield Note(" ".join(entry["caveats"]), "warning", entry["label"])
    every = [
        (f"{entry['label']}: {side['name']}" + (" (not comparable)" if entry["not_comparable"] else ""), side)
        for entry in entries
        for side in entry["record"]["sides"]
    ]
    drawn = [
        (f"{entry['label']}: {name}", side)
        for entry in entries
        if not entry["not_comparable"]
        for name, side in tables.measured_sides(entry["record"])
    ]
    yield from _absent(every)
    measured = [(name, side) for name, side in every if side["status"] == "ok" and side["load"]]
    yield from _latency(measured, entries[0]["record"]["slo_ms"], drawn)
    yield from _cost(measured, drawn)
    yield Heading("What was measured")
    yield tables.sides_table(every)
    rows = [
        [
            entry["label"],
            record["machine"]["host"] or "–",
            f"{record['model']['name']} ({record['model']['sha256'][:12]})",
            describe_load(record["workload"]),
            record["created"],
        ]
        for entry in entries
        for record in [entry["record"]]
    ]
    yield report.Table(["Record", "Machine", "Model", "Workload", "Made"], rows)


def _verdict(record: Record) -> Iterator[Note]:
    for each in record["ratios"]:
        capacity, cost = each["capacity"], each["cost"]
        text = f"clinfer measured {_ratio(capacity)} the capacity of {each['against']}"
        text += f", at {_ratio(cost)} its cost a request." if cost else "."
        if not capacity["established"]:
            why = (
                describe_noise(record) or "The rounds don't tell the two apart. Raise --seconds and --rounds."
            )
            yield Note(f"{text} {why}", "warning", "Which is faster is not established")
            continue
        if cost and not cost["established"]:
            text += " Which costs less is not established."
        yield Note(text, title=f"clinfer is {'faster' if capacity['ratio'] > 1 else 'slower'}")


def _ratio(ratio: Record) -> str:
    low, high = significant(ratio["low"]), significant(ratio["high"])
    interval = f"95% interval {low} to {high}" if ratio["low"] else "no interval"
    return f"{significant(ratio['ratio'])}× ({interval})"


def _strained(sides: tables.Named) -> Iterator[Note]:
    for name, side in sides:
        if side["load"]["errors"]:
            count = f"{side['load']['errors']:,} of {side['load']['requests']:,}"
            yield Note(side["load"]["first_error"], "warning", f"{name} failed {count} requests")
        elif is_overloaded(side):
            yield Note(
                "Its queue, and so its latency, grows for as long as the run lasts.",
                "warning",
                f"{name} is overloaded",
            )


def _absent(sides: tables.Named) -> Iterator[Note]:
    for name, side in sides:
        if side["status"] == "missing":
            yield Note(side["reason"] or "", "warning", f"{name} is missing")
        elif side["status"] != "ok":
            state = "is wrong, so it gets no price" if side["status"] == "wrong" else "failed"
            yield Note(side["reason"] or "", "bad", f"{name} {state}")


def _headline_figures(name: str, side: Record, record: Record) -> report.Figures:
    p95 = side["load"]["p95"]["ms"]
    figures = [
        report.Figure("p95 under the load", duration(p95 and p95 / 1e3), name),
        report.Figure("Capacity", significant(side["capacity"]), "requests a second"),
    ]
    if record["slo_ms"]:
        figures.append(
            report.Figure(
                f"Holds p95 at {record['slo_ms']:g} ms", significant(side["slo_rate"]), "requests a second"
            )
        )
    if side["cost"]:
        cost = tables.a_million(side["cost"]["per_request_at_load"])
        figures.append(report.Figure("A million requests", money(cost), "at this load"))
    return report.Figures(figures)


def _latency(sides: tables.Named, goal_ms: float | None, drawn: tables.Named) -> Iterator[Block]:
    yield Heading("Latency against load")
    yield tables.latency_table(sides)
    series = []
    for name, side in drawn:
        if points := [point for point in side["curve"] or () if point["rate"] and point["p95"]["ms"]]:
            values = {
                key: [point["p95"][key] or point["p95"]["ms"] for point in points]
                for key in ("ms", "low", "high")
            }
            rates = [point["rate"] for point in points]
            series.append(Series(name, rates, values["ms"], low=values["low"], high=values["high"]))
    if series:
        rates = [rate for one in series for rate in one.x]
        rules = [report.Rule(f"goal, {goal_ms:g} ms", goal_ms)] if goal_ms else []
        title, wide = "p95 under Poisson arrivals, with its confidence interval", max(rates) > 20 * min(rates)
        yield report.Chart(title, "requests a second", "p95, ms", series, rules, log_x=wide, log_y=True)


def _cost(sides: tables.Named, drawn: tables.Named) -> Iterator[Block]:
    if not (table := tables.cost_table(sides)):
        return
    yield Heading("Cost")
    yield table
    if priced := [(name, side["cost"]) for name, side in drawn if side["cost"]]:
        parts = {
            name: [tables.a_million(cost[f"per_request_at_{state}"]) for state in ("load", "capacity")]
            for name, cost in priced
        }
        yield report.Bars("A million requests", ["at this load", "at capacity"], parts, currency="$")


def _causes(sides: tables.Named, record: Record) -> Iterator[Block]:
    yield Heading("Causes")
    yield tables.usage_table(sides)
    for finding in record["findings"] or ():
        tone = {"error": "bad", "warning": "warning"}.get(finding["severity"], "plain")
        yield Note(finding["summary"], tone, "clinfer doctor")  # type: ignore[arg-type]
        if finding["fix"]:
            yield report.Code("\n".join(finding["fix"]))
    for name, side in sides:
        if not (causes := side["causes"]):
            continue
        if nodes := causes["fallback_nodes"]:
            yield Note(", ".join(nodes[:10]), "warning", f"{name} runs {len(nodes)} nodes off the device")
        total = sum(causes["seconds_by_bound"].values())
        shares = (f"{seconds / total:.0%} {bound}" for bound, seconds in causes["seconds_by_bound"].items())
        yield Paragraph(f"The time of {name}: {', '.join(shares)}.")
        if any((kernel["share_of_roof"] or 0) > _OVER_THE_ROOF for kernel in causes["kernels"]):
            yield Paragraph(
                "Some kernels lie above the roof: their data stayed in a cache, they need fewer products "
                "than are counted, or the machine was busy while the roof was measured.",
                quiet=True,
            )
        yield from _roofline(name, causes, total)
        yield tables.kernel_table(name, causes)


def _roofline(name: str, causes: Record, total: float) -> Iterator[report.Chart]:
    kernels = [
        kernel for kernel in causes["kernels"] if kernel["flops"] and kernel["bytes"] and kernel["seconds"]
    ]
    if not kernels:
        return
    peak, bandwidth = causes["roofs"]["gflops"], causes["roofs"]["gbps"]
    ridge, intensities = peak / bandwidth, [kernel["flops"] / kernel["bytes"] for kernel in kernels]
    left, right = min(*intensities, ridge / 4) / 2, max(*intensities, ridge * 2) * 2
    label = f"roof: {significant(peak)} GFLOP/s, {significant(bandwidth)} GB/s"
    series = [Series(label, [left, ridge, right], [left * bandwidth, peak, peak], "line", is_limit=True)]
    for bound in sorted({kernel["bound"] for kernel in kernels}):
        group = [kernel for kernel in kernels if kernel["bound"] == bound]
        series.append(
            Series(
                bound,
                [kernel["flops"] / kernel["bytes"] for kernel in group],
                [kernel["flops"] / kernel["seconds"] / 1e9 for kernel in group],
                "points",
                weights=[kernel["seconds"] / total for kernel in group],
            )
        )
    title = f"{name}: the roofline. A larger point takes more of the time"
    yield report.Chart(title, "FLOP a byte", "GFLOP/s", series, log_x=True, log_y=True)
