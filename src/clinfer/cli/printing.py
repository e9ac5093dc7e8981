"""The look that all commands share. Users' text is never read as markup."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from clinfer.readable import printable


def print_text(text: object, **options: Any) -> None:
    print(printable(text), **options)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str = "") -> None:
    """A column whose name starts with '>' is aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(printable(title)) if title else None, title_justify="left", box=box.SIMPLE_HEAD)
    for column in columns:
        justify = "right" if column.startswith(">") else "left"
        table.add_column(Text(column.lstrip(">")), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table)
