import dataclasses
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json, print_table, print_text
from clinfer.outputs import check_outputs, write_json


def command(
    path: Annotated[Path, typer.Argument(help="A folder or a file.")],
    output: options.ForAdvice = None,
    as_json: options.Json = False,
) -> None:
    """List what ties a code base to one vendor, with the OpenCL and HIP way out of each tie."""
    from clinfer.assess.scan import scan
    from clinfer.assess.scan.kinds import KINDS
    from clinfer.assess.scan.result import SCAN

    check_outputs({"--output": (output, SCAN.kind)}, [path])
    result = scan(path)
    if output:
        write_json(output, SCAN.kind, dataclasses.asdict(result))
    if as_json:
        print_json(dataclasses.asdict(result))
        return

    for found in sorted(result.findings, key=lambda finding: finding.guarded):
        cell = f" cell {found.cell}" if found.cell else ""
        use = "guarded" if found.guarded else "hard"
        print_text(f"{found.file}{cell}:{found.line}: {use} {found.kind}: {found.text}")
    counts = Counter((found.kind, found.guarded) for found in result.findings)
    rows = [
        (name, kind.title, counts[name, False], counts[name, True], kind.opencl, kind.hip)
        for name, kind in KINDS.items()
        if counts[name, False] or counts[name, True]
    ]
    if rows:
        print_table(("kind", "", ">hard", ">guarded", "with OpenCL", "with HIP"), rows)
    for problem in result.problems:
        print_text(f"{problem.file}: {problem.message}")
    print(f"Files: {result.files}. Hard ties: {result.hard}. Guarded ties: {result.guarded}.")
