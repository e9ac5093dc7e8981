import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json, print_text
from clinfer.errors import ClinferError
from clinfer.outputs import check_outputs, write_text

_TITLE = "Should you port?"


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILES...",
            help="In any order: a profile, a scan or a folder to scan, benchmark records, and a .toml file.",
        ),
    ] = None,
    init: Annotated[
        bool, typer.Option("--init", help="Write a commented TOML file (fleet.toml) and stop.")
    ] = False,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Decide whether and how to port, from a profile, a scan, benchmark records and your fleet."""
    from clinfer.assess.advice import advise_files, write_template
    from clinfer.assess.advice.blocks import advice_blocks
    from clinfer.assess.report import page_kind, render_page
    from clinfer.cli.blocks import print_blocks

    if init:
        path, *others = files or [Path("fleet.toml")]
        if others or path.suffix.lower() != ".toml":
            raise ClinferError("--init takes at most one name, which ends in .toml.")
        write_template(path)
        if as_json:
            print_json({"written": str(path)})
        else:
            print_text(f"Wrote {path}. Edit it, then run: clinfer advise profile.json {path}")
        return
    check_outputs({"--html": (html, page_kind(_TITLE))}, files or ())
    advice = advise_files(files or ())
    if as_json:
        print_json(dataclasses.asdict(advice))
    else:
        print_blocks(advice_blocks(advice, for_page=False))
    if html:
        page = render_page(_TITLE, advice_blocks(advice, for_page=True), subtitle=", ".join(advice.targets))
        write_text(html, page_kind(_TITLE), page)
