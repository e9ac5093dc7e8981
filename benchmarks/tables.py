"""A suite's table: its rows, its columns and its targets, and how they are printed."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.contenders import Contender, Measurement

Results = dict[str, Measurement]  # by the contenders' names in a row
Column = Callable[[Results], float | None]


@dataclass(frozen=True)
class Row:
    label: str
    contenders: dict[str, Contender]


@dataclass(frozen=True)
class Target:
    """A bound on a column: on its worst row, or on the geometric mean of its rows."""

    column: str
    bound: float
    at_most: bool = True
    mean: bool = False
    rows: tuple[str, ...] = ()  # all, unless some are named


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    columns: dict[str, Column]
    targets: list[Target] = field(default_factory=list)
    worst_first: str = ""  # the column that orders the rows, if one does


@dataclass(frozen=True)
class Verdict:
    target: str
    value: float | None
    met: bool | None  # None where a row or a peer is missing


def ms(name: str) -> Column:
    return lambda results: results[name].ms if name in results else None


def fact(name: str, key: str, scale: float = 1) -> Column:
    return lambda results: (
        results[name].facts[key] * scale if key in results.get(name, Measurement()).facts else None
    )


def derived(formula: Callable[..., float], *columns: Column) -> Column:
    def column(results: Results) -> float | None:
        values = [source(results) for source in columns]
        return None if None in values else formula(*values)

    return column


def ratio(numerator: str, denominator: str) -> Column:
    return derived(lambda top, bottom: top / bottom, ms(numerator), ms(denominator))


def paired_ratio(numerator: str, denominator: str, quantile: float) -> Column:
    """A quantile of the median ratio of neighbouring turns, by resampling the pairs."""

    def column(results: Results) -> float | None:
        top, bottom = results[numerator].turns_ms, results[denominator].turns_ms
        if not top or len(top) != len(bottom):
            return None
        draws = np.random.default_rng(0).choice(np.divide(top, bottom), (2000, len(top)))
        return float(np.quantile(np.median(draws, 1), quantile))

    return column


def judge(table: Table, measured: dict[str, Results]) -> list[Verdict]:
    verdicts = []
    for target in table.targets:
        labels = target.rows or [row.label for row in table.rows]
        if not labels or not set(labels) <= set(measured):
            continue
        values = [table.columns[target.column](measured[label]) for label in labels]
        known = [value for value in values if value is not None]
        summary = statistics.geometric_mean if target.mean else max if target.at_most else min
        value = summary(known) if known else None
        met = None
        if value is not None and len(known) == len(values):
            met = value <= target.bound if target.at_most else value >= target.bound
            # A fast wrong answer meets nothing.
            met = met and all(is_sound(table, label, measured[label]) for label in labels)
        scope = ("geometric mean" if target.mean else "worst") + f" of {len(labels)}"
        scope = labels[0] if len(target.rows) == 1 else scope
        relation = "at most" if target.at_most else "at least"
        verdicts.append(Verdict(f"{target.column}, {scope}, {relation} {target.bound:.3g}", value, met))
    return verdicts


def is_sound(table: Table, label: str, results: Results) -> bool:
    """Whether every clinfer contender of the row ran and gave ONNX Runtime's answer."""
    (row,) = [row for row in table.rows if row.label == label]
    return all(
        results[name].correct for name, one in row.contenders.items() if one.engine.startswith("clinfer")
    )


def render(table: Table, measured: dict[str, Results]) -> str:
    """Markdown, so that it reads in a terminal and pastes into the docs."""
    columns = {
        name: column
        for name, column in table.columns.items()
        if any(column(results) is not None for results in measured.values())
    }
    lines = [["", *columns, "outputs"]]
    notes = []
    badness = table.columns.get(table.worst_first, lambda _: 1)
    for row in sorted(table.rows, key=lambda row: -(badness(measured[row.label]) or math.inf)):
        results = measured[row.label]
        cells = [number(column(results)) for column in columns.values()]
        lines.append([row.label, *cells, _describe_outputs(row, results)])
        notes += [f"- {row.label}, {name}: {note}" for name in results if (note := _note(results[name]))]
    for verdict in judge(table, measured):
        outcome = {True: "met", False: "MISSED", None: "not judged"}[verdict.met]
        notes.append(f"- Target: {verdict.target}: {number(verdict.value)}, **{outcome}**")
    return "\n".join([f"## {table.title}", "", *_aligned(lines), "", *notes, ""])


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:#.3g}"


def _describe_outputs(row: Row, results: Results) -> str:
    parts = []
    for name, contender in row.contenders.items():
        result = results[name]
        if contender.engine.startswith("clinfer") and result.correct is not None:
            figure = f"cosine {result.cosine:.5f}" if contender.rounds_values else f"error {result.error:.0e}"
            if "float_cosine" in result.facts:
                figure += " (to float {float_cosine:.4f}, theirs {reference_float_cosine:.4f})".format(
                    **result.facts
                )
            parts.append(figure if result.correct else f"WRONG: {figure}")
    random = any(result.facts.get("trained") is False for result in results.values())
    return ", ".join(dict.fromkeys(parts)) + (" (random weights)" if random and parts else "")


def _note(result: Measurement) -> str:
    if result.failure:
        return "failed: " + result.failure.splitlines()[-1][:300]
    if "unchecked" in result.facts:
        return "not checked, for ONNX Runtime failed: " + result.facts["unchecked"].splitlines()[-1][:300]
    if result.correct is False:
        return f"differs from the reference (error {result.error:.1e}, cosine {result.cosine:.5f})"
    return ""


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(line[place]) for line in lines) for place in range(len(lines[0]))]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled]
