"""The blocks of a page, and its HTML. The page loads nothing and runs no script."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

import jinja2
from markupsafe import Markup

from clinfer.assess.report.charts import Bars, Chart, Colours, draw
from clinfer.files import read_at_most
from clinfer.outputs import Kind
from clinfer.readable import printable
from clinfer.version import __version__

_LARGEST_PAGE = 64 << 20

Tone = Literal["plain", "good", "warning", "bad"]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    quiet: bool = False


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Note:
    """A boxed statement: a verdict, or a warning."""

    text: str
    tone: Tone = "plain"
    title: str = ""


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Figures:
    """A row of headline numbers."""

    figures: Sequence[Figure]


@dataclass(frozen=True)
class Badge:
    """A table cell shown as a small coloured label."""

    text: str
    tone: Tone = "plain"

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    """A column whose name starts with '>' is aligned to the right."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""


Block = Heading | Paragraph | Code | Note | Figures | Table | Chart | Bars


def render_page(title: str, blocks: Iterable[Block], *, subtitle: str = "") -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, _Drawing) else printable(value),
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    colours = Colours()
    environment.filters["draw"] = lambda chart: _Drawing(draw(chart, colours))
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        title=title, subtitle=subtitle, blocks=list(blocks), version=__version__
    )


def page_kind(title: str) -> Kind:
    """The pages of ours whose title starts so."""

    def recognises(path: Path) -> bool:
        page = read_at_most(path, _LARGEST_PAGE, "")
        return f"<title>{title}".encode() in page and b"<footer>Made by clinfer " in page

    return Kind(f"an earlier page '{title}'", recognises)


class _Drawing(Markup):
    """SVG that we drew: the only markup that the template lets through."""
