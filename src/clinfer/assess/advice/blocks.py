"""Advice as the blocks of a report, for the terminal and for the HTML page."""

from collections.abc import Callable, Iterator

from clinfer.assess import report
from clinfer.assess.advice.result import DEVICE_ROUTES, Advice, Basis, Figure, Route
from clinfer.assess.advice.settings import Assumptions
from clinfer.assess.profile.blocks import amdahl_chart, compile_table, headline, share_figures, time_split
from clinfer.readable import duration, money, significant

_MARKS = {Basis.MEASURED: "m", Basis.ESTIMATED: "e", Basis.ASSUMED: "a"}
_LEGEND = "(m) measured, (e) estimated from measurements and assumptions, (a) assumed, – unknown."
_GOAL = {True: report.Badge("holds", "good"), False: report.Badge("missed", "bad"), None: "–"}


def advice_blocks(advice: Advice, *, for_page: bool) -> Iterator[report.Block]:
    yield report.Note(advice.reason, "plain", f"Verdict: {advice.verdict}")
    yield from (report.Note(note, "warning") for note in advice.notes)
    shares = advice.shares
    now = advice.latency_now_ms
    today = report.Figure("A request today", _cell(now, _milliseconds), now.note)
    yield headline([*share_figures(shares, lambda _: "measured"), today], for_page=for_page)
    yield time_split(shares)
    yield amdahl_chart(advice.offloadable, shares)
    if advice.verdict == "cython":
        yield compile_table(advice.compile)
    yield report.Table(("what would change the verdict",), [(flip.text,) for flip in advice.flips])
    yield report.Heading("The routes")
    yield _gains_table(advice)
    yield _hours_table(advice)
    yield report.Paragraph(_LEGEND, quiet=True)
    if advice.targets:
        yield from _targets(advice)
    if for_page:
        yield report.Heading("Assumptions")
        yield report.Paragraph("Each can be set under [assumptions] in the TOML file.", quiet=True)
        meanings = {
            name: field.metadata["meaning"] for name, field in Assumptions.__dataclass_fields__.items()
        }
        rows = [(name, f"{value:g}", meanings[name]) for name, value in advice.assumptions.items()]
        yield report.Table(("key", ">value", "meaning"), rows)


def _gains_table(advice: Advice) -> report.Table:
    rows = [
        (
            _name(route, advice),
            f"{route.targets_served} of {len(advice.targets)}" if advice.targets else "–",
            _speedup(route.speedup),
            _GOAL[route.meets_goal],
            _cell(route.devices),
            _cell(route.hardware_cost, money),
            _cell(route.engineering_cost, money),
            _cell(route.break_even_month) if route.break_even_month.value else _never(route.break_even_month),
        )
        for route in advice.routes
    ]
    columns = (
        "route",
        ">targets",
        ">speed-up",
        "latency goal",
        ">devices",
        ">hardware",
        ">engineering",
        ">break-even month",
    )
    return report.Table(
        columns, rows, f"What each gives, and what it costs over {advice.horizon_months} months"
    )


def _hours_table(advice: Advice) -> report.Table:
    libraries = list(advice.routes[0].replacement_hours)
    rows = [
        (
            _name(route, advice),
            _cell(route.port_hours),
            *(_cell(route.replacement_hours[library]) for library in libraries),
            _cell(route.retune_and_revalidate_hours),
            _cell(route.upkeep_hours_per_year),
            _cell(route.rewrite_hours_avoided),
        )
        for route in advice.routes
    ]
    replacing = [f">replace {library}" for library in libraries]
    columns = ("route", ">port", *replacing, ">re-tune, re-validate", ">upkeep a year", ">rewrite avoided")
    return report.Table(columns, rows, "Hours, over all targets served")


def _targets(advice: Advice) -> Iterator[report.Block]:
    yield report.Heading("Each target")
    shown = [route for route in advice.routes if route.name in (advice.verdict, *DEVICE_ROUTES)]
    rows = []
    commands: dict[str, list[str]] = {}
    for index, target in enumerate(advice.targets):
        by_api = {
            each.api: (route.name, each)
            for route in reversed(shown)
            if (each := route.deployments[index]).api
        }
        for api, (name, each) in reversed(by_api.items()):
            figures = (each.devices, each.retune_hours, each.revalidate_hours, each.upkeep_hours_per_year)
            label = name if api == "host" else api
            rows.append(
                (
                    target,
                    label,
                    _speedup(each.speedup),
                    _cell(each.latency_ms, _milliseconds),
                    *map(_cell, figures),
                )
            )
            if each.measure_with:
                commands.setdefault(target, []).extend(each.measure_with.splitlines())
    hours = (">re-tune, h", ">re-validate, h", ">upkeep a year, h")
    yield report.Table(("target", "through", ">speed-up", ">latency", ">devices", *hours), rows)
    if advice.verdict in (*DEVICE_ROUTES, "stay"):
        for target, lines in commands.items():
            yield report.Paragraph(
                f"'{target}' is unmeasured, and no other device's speed stands in for it. Run there:"
            )
            yield from map(report.Code, dict.fromkeys(lines))


def _name(route: Route, advice: Advice) -> object:
    return report.Badge(f"{route.name} ✓") if route.name == advice.verdict else route.name


def _amount(value: float) -> str:
    return f"{value:,.0f}"


def _milliseconds(value: float) -> str:
    return duration(value / 1000)


def _cell(figure: Figure, show: Callable[[float], str] = _amount) -> str:
    return "–" if figure.value is None else f"{show(figure.value)} ({_MARKS[figure.basis]})"


def _never(figure: Figure) -> str:
    return "–" if figure.basis is Basis.UNKNOWN else "never (e)"


def _speedup(figure: Figure) -> str:
    if figure.value is None:
        return f"unmeasured, at most {significant(figure.high, 2)}×" if figure.high else "–"
    low, high = (significant(end, 2) for end in (figure.low, figure.high))
    spread = f", {low} to {high}" if low != high else ""
    return _cell(figure, lambda value: f"{significant(value, 2)}×{spread}")
