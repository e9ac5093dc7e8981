"""Self-contained HTML reports: a page is a list of blocks, and every string in a block is plain text."""

from clinfer.assess.report.charts import Bars, Chart, Rule, Series
from clinfer.assess.report.page import (
    Badge,
    Block,
    Bullets,
    Code,
    Figure,
    Figures,
    Heading,
    Note,
    Paragraph,
    Table,
    page_kind,
    render_page,
)
from clinfer.readable import duration, money, percent, significant

__all__ = [
    "Badge",
    "Bars",
    "Block",
    "Bullets",
    "Chart",
    "Code",
    "Figure",
    "Figures",
    "Heading",
    "Note",
    "Paragraph",
    "Rule",
    "Series",
    "Table",
    "duration",
    "money",
    "page_kind",
    "percent",
    "render_page",
    "significant",
]
