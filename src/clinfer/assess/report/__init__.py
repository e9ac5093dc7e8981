"""Self-contained HTML reports: a page is a list of blocks, and every string in a block is plain text."""

from clinfer.assess.report.charts import Bars, Chart, Rule, Series
from clinfer.assess.report.page import (
    Badge,
    Block,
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

__all__ = [
    "Badge",
    "Bars",
    "Block",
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
    "page_kind",
    "render_page",
]
