"""Charts as data, drawn to inline SVG whose labels stay text."""

import colorsys
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from clinfer.errors import import_extra
from clinfer.readable import printable

# No green, amber or red: on a page those say good, doubtful and bad.
_COLOURS = ("#0072b2", "#cc79a7", "#332288", "#56b4e9", "#882255", "#44aa99", "#a68a78", "#111111")
_QUIET = "#5b6575"
_WIDTH_INCHES = 6.2  # its text is still legible on a phone
_LEGEND_CHARACTERS = 72
_LONGEST_LABEL = 48
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "clinfer",
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2bf",
    "axes.labelcolor": _QUIET,
    "axes.axisbelow": True,
    "xtick.color": _QUIET,
    "ytick.color": _QUIET,
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: Literal["line", "points", "line+points"] = "line+points"
    low: Sequence[float] | None = None  # with `high`, a shaded interval around `y`
    high: Sequence[float] | None = None
    weights: Sequence[float] | None = None  # for points: each one's area, from 0 to 1
    is_limit: bool = False  # drawn in the grey of the rules


@dataclass(frozen=True)
class Rule:
    """A labelled horizontal line, such as a latency goal."""

    label: str
    at: float


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    rules: Sequence[Rule] = ()
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Bars:
    """Horizontal bars. `parts` maps each legend entry to one value a label; None leaves a gap."""

    title: str
    labels: Sequence[str]
    parts: Mapping[str, Sequence[float | None]]
    axis_label: str = ""
    stacked: bool = False
    currency: str = ""


class Colours(dict[str, str]):
    """A label keeps one colour on all the charts of a page, and no other label has it."""

    def __missing__(self, label: str) -> str:
        if len(self) < len(_COLOURS):
            return self.setdefault(label, _COLOURS[len(self)])
        hue, lightness = 0.5 + 0.4 * (len(self) * 0.618 % 1), 0.35 + 0.15 * (len(self) % 3)
        channels = bytes(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, lightness, 0.7))
        return self.setdefault(label, f"#{channels.hex()}")


def draw(chart: Chart | Bars, colours: Colours) -> str:
    matplotlib = import_extra("matplotlib", "assess")
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure = Figure(figsize=(_WIDTH_INCHES, _height_inches(chart)), layout="constrained")
        axes = figure.add_subplot()
        legend = (
            _draw_bars(axes, chart, colours)
            if isinstance(chart, Bars)
            else _draw_series(axes, chart, colours)
        )
        if legend:
            labels = [_short(label) for label, _ in legend]
            columns = max(1, min(len(legend), _LEGEND_CHARACTERS // (max(map(len, labels)) + 6)))
            figure.legend([mark for _, mark in legend], labels, loc="outside lower center", ncols=columns)
        document = io.StringIO()
        figure.savefig(
            document, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"), None)
        )
    svg = document.getvalue()
    return svg[svg.index("<svg") :]


def _height_inches(chart: Chart | Bars) -> float:
    if isinstance(chart, Chart):
        return 2.9 + 0.15 * len(chart.series)
    return (
        0.8
        + 0.1 * len(chart.parts)
        + len(chart.labels) * (0.3 if chart.stacked else 0.12 + 0.24 * len(chart.parts))
    )


def _short(label: str) -> str:
    text = printable(label)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _tick(value: float, _position: object = None) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _draw_series(axes: Any, chart: Chart, colours: Colours) -> list[tuple[str, Any]]:
    from matplotlib import ticker

    legend = []
    for series in chart.series:
        colour = _QUIET if series.is_limit else colours[series.label]
        (mark,) = axes.plot(
            *(([], []) if series.weights is not None else (series.x, series.y)),
            color=colour,
            linestyle="none" if series.style == "points" else "-",
            marker="o" if "points" in series.style else None,
            markersize=5,
        )
        if series.weights is not None:
            areas = [14 + 400 * weight for weight in series.weights]
            axes.scatter(series.x, series.y, s=areas, color=colour, alpha=0.6, linewidths=0)
        if series.low is not None and series.high is not None:
            axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.15, linewidth=0)
        legend.append((series.label, mark))
    for rule in chart.rules:
        axes.axhline(rule.at, color=_QUIET, linestyle=":")
        placing = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points", "va": "bottom"}
        axes.annotate(_short(rule.label), (0, rule.at), (4, 2), color=_QUIET, **placing)
    axes.set(xlabel=printable(chart.x_label), ylabel=printable(chart.y_label))
    axes.grid(True)
    for name, axis, logarithmic in (("x", axes.xaxis, chart.log_x), ("y", axes.yaxis, chart.log_y)):
        if logarithmic:
            axes.set(**{f"{name}scale": "log"})
            lowest, highest = axis.get_view_interval()
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if highest < 300 * lowest else (1,)))
            axis.set_minor_formatter(ticker.NullFormatter())
        elif axis.get_data_interval()[0] >= 0:
            axes.set(**{f"{name}lim": (0, None)})
        axis.set_major_formatter(_tick)
    return legend


def _draw_bars(axes: Any, chart: Bars, colours: Colours) -> list[tuple[str, Any]]:
    def show(value: float, _position: object = None) -> str:
        return chart.currency + _tick(value)

    legend = []
    thickness = 0.65 if chart.stacked else 0.8 / max(1, len(chart.parts))
    starts = [0.0] * len(chart.labels)
    for index, (name, values) in enumerate(chart.parts.items()):
        shift = 0.0 if chart.stacked else (index - (len(chart.parts) - 1) / 2) * thickness
        widths = [value or 0.0 for value in values]
        places = [row + shift for row in range(len(widths))]
        bars = axes.barh(places, widths, thickness, left=starts, color=colours[name])
        if chart.stacked:
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        else:
            axes.bar_label(bars, ["" if value is None else show(value) for value in values], padding=4)
        legend.append((name, bars))
    axes.set_yticks(range(len(chart.labels)), [_short(label) for label in chart.labels])
    axes.set_xlabel(printable(chart.axis_label))
    axes.xaxis.set_major_formatter(show)
    axes.invert_yaxis()
    axes.margins(x=0 if chart.stacked else 0.15)
    axes.grid(True, axis="x")
    return legend
