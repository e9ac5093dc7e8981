"""Shows a report's blocks in the terminal. Charts and headline figures are for the page only."""

from collections.abc import Iterable

from clinfer.assess import report
from clinfer.cli.printing import print_table, print_text


def print_blocks(blocks: Iterable[report.Block]) -> None:
    for block in blocks:
        if isinstance(block, report.Table):
            print_table(block.columns, block.rows, title=block.caption)
        elif isinstance(block, report.Note):
            print_text(f"{block.title}: {block.text}" if block.title else block.text, end="\n\n")
        elif isinstance(block, report.Paragraph | report.Code):
            print_text(block.text, end="\n\n")
