"""`clinfer compare`"""

from pathlib import Path
from typing import Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json
from clinfer.outputs import check_outputs, write_text

_TITLE = "Benchmarks side by side"


def command(
    records: Annotated[list[Path], typer.Argument(help="Records from `clinfer bench --output`.")],
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Lay benchmark records side by side, and point out those that are not comparable."""
    from clinfer.assess import report
    from clinfer.assess.bench.compare import compare
    from clinfer.assess.bench.pages import comparison_blocks
    from clinfer.cli.blocks import print_blocks

    check_outputs({"--html": (html, report.page_kind(_TITLE))}, records)
    comparison = compare(records)
    if html:
        write_text(html, report.page_kind(_TITLE), report.render_page(_TITLE, comparison_blocks(comparison)))
    if as_json:
        print_json(comparison)
    else:
        print_blocks(comparison_blocks(comparison))
