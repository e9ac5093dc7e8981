"""A profile as the blocks of a report, for the terminal and for the HTML page."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from clinfer.assess import report
from clinfer.assess.profile import amdahl
from clinfer.assess.profile.result import Hotspot, ModelRun, Offload, Profile, Range, Shares
from clinfer.readable import duration, percent, significant

_SHOWN_HOTSPOTS = 8
_SMALLEST_SHOWN = 0.005
_FACTORS = [2 ** (step / 4) for step in range(29)]
_NOTICEABLE_GAIN = 1.05


def profile_blocks(profile: Profile, *, for_page: bool) -> Iterator[report.Block]:
    title = f"Verdict: {profile.verdict}" if profile.verdict else "No verdict"
    yield report.Note(profile.reason, "plain" if profile.verdict else "warning", title)
    yield from (report.Note(note, "warning") for note in profile.notes)
    if not profile.seconds:
        return
    figures = share_figures(profile.shares, lambda name: f"ceiling {significant(profile.ceilings[name])}×")
    yield headline(figures, for_page=for_page)
    yield report.Paragraph(_coverage(profile), quiet=True)
    yield time_split(profile.shares)
    yield _hotspot_table(profile.functions, "By function", with_line=False)
    yield _hotspot_table(profile.lines, "By line", with_line=True)
    if profile.verdict is None:
        return
    if profile.verdict == "cython":
        yield compile_table(profile.compile)
    yield amdahl_chart(profile.offloadable * profile.host_fraction, profile.shares)
    rows = [
        (route, *_range(gain), "estimated")
        for route, gain in profile.predictions.items()
        if gain.high > _NOTICEABLE_GAIN
    ]
    if profile.offload:
        rows.append(("offload", *_range(profile.offload.speedup), profile.offload.basis))
    if rows:
        yield report.Table(("route", ">speed-up", ">range", "basis"), rows, "What each route would gain")
    if profile.offload:
        yield report.Paragraph(_describe_offload(profile.offload))
    if profile.models:
        yield from _models(profile.models)


def share_figures(shares: Shares, detail: Callable[[str], str]) -> list[report.Figure]:
    names = {"numeric": "Numeric", "interpreter": "Interpreter", "io": "IO and waiting"}
    return [report.Figure(names[name], percent(getattr(shares, name)), detail(name)) for name in names]


def headline(figures: Sequence[report.Figure], *, for_page: bool) -> report.Block:
    if for_page:
        return report.Figures(figures)
    return report.Table(("time", ">", ""), [(each.label, each.value, each.detail) for each in figures])


def time_split(shares: Shares) -> report.Bars:
    parts = {"numeric": shares.numeric, "interpreter": shares.interpreter, "IO and waiting": shares.io}
    percentages = {name: [100 * share] for name, share in parts.items()}
    return report.Bars("Where the time goes", [""], percentages, "% of the time on the host", stacked=True)


def amdahl_chart(offloadable: float, shares: Shares) -> report.Chart:
    parts = {
        "work that a device can take": offloadable,
        "interpreter": shares.interpreter,
        "IO and waiting": shares.io,
    }
    series = [
        report.Series(name, _FACTORS, [amdahl.speedup([(share, factor)]) for factor in _FACTORS], "line")
        for name, share in parts.items()
    ]
    ceiling = amdahl.ceiling(offloadable)
    rules = (
        [report.Rule(f"no device can pass {significant(ceiling)}×", ceiling)]
        if ceiling <= _FACTORS[-1]
        else []
    )
    return report.Chart(
        "Amdahl's law", "how much faster one part is made", "speed-up of the whole", series, rules, log_x=True
    )


def compile_table(functions: Sequence[Hotspot]) -> report.Table:
    rows = [(spot.function, f"{_file(spot)}:{spot.line}", percent(spot.interpreter)) for spot in functions]
    return report.Table(("function", "hottest line", ">of the time"), rows, "Compile these")


def _coverage(profile: Profile) -> str:
    text = f"These divide {duration(profile.seconds)}{' inside requests' if profile.server else ''}"
    if profile.margin is not None:
        text += (
            f", give or take {100 * profile.margin:.1f} points ({profile.samples} samples, {profile.sampler})"
        )
    apart = {
        "start-up and imports": profile.startup_seconds,
        "idle between requests": profile.idle_seconds,
        "waiting for a GPU": profile.gpu_wait_seconds,
    }
    listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in apart.items() if seconds)
    text += f". Counted apart: {listed}." if listed else "."
    if requests := profile.requests:
        median, p95 = duration(requests.median_ms / 1000), duration(requests.p95_ms / 1000)
        text += f" {requests.count} requests took {median} at the median and {p95} at p95."
    return text


def _file(spot: Hotspot) -> str:
    path = Path(spot.file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else "/".join(path.parts[-2:])


def _hotspot_table(spots: Sequence[Hotspot], caption: str, *, with_line: bool) -> report.Table:
    rows = [
        (
            f"{_file(spot)}:{spot.line}" if with_line else _file(spot),
            spot.function,
            duration(spot.seconds),
            *(
                percent(share) if share >= _SMALLEST_SHOWN else ""
                for share in (spot.numeric, spot.interpreter, spot.io)
            ),
        )
        for spot in spots[:_SHOWN_HOTSPOTS]
        if spot.numeric + spot.interpreter + spot.io >= _SMALLEST_SHOWN
    ]
    return report.Table(("where", "function", ">time", ">numeric", ">interpreter", ">io"), rows, caption)


def _range(gain: Range) -> tuple[str, str]:
    return f"{gain.expected:.2f}×", f"{gain.low:.2f} to {gain.high:.2f}"


def _describe_offload(offload: Offload) -> str:
    device = offload.device
    text = (
        f"On {device.name} a round trip takes {duration(device.round_trip_seconds)}, and data goes up at "
        f"{significant(device.upload_bytes_per_second / 1e9)} GB/s and down at "
        f"{significant(device.download_bytes_per_second / 1e9)}. {offload.explanation}"
    )
    if offload.break_even_call_seconds:
        text += (
            f" Offloading breaks even on calls of {duration(offload.break_even_call_seconds)} that "
            "move no data"
        )
        size = offload.break_even_bytes
        text += f", and for the hottest call at operands of {significant(size / 1000)} kB." if size else "."
    return text


def _models(models: Sequence[ModelRun]) -> Iterator[report.Block]:
    rows = [
        (
            model.name,
            model.calls,
            f"{duration(model.program_ms / 1000)} ({model.provider.removesuffix('ExecutionProvider')})",
            duration(model.clinfer_ms and model.clinfer_ms / 1000),
            f"{model.speedup:.2f}×" if model.speedup else "–",
            percent(model.covered),
        )
        for model in models
    ]
    columns = ("model", ">calls", ">ONNX Runtime", ">clinfer", ">speed-up", ">of its time captured")
    yield report.Table(
        columns, rows, "ONNX models: a call on the program's own inputs, warm where there is a speed-up"
    )
    yield from (report.Note(f"{model.name}: {model.problem}", "warning") for model in models if model.problem)
