from pathlib import Path
from typing import Annotated

import typer

from clinfer import progress
from clinfer.cli import options
from clinfer.cli.printing import print_json, print_table, print_text
from clinfer.outputs import check_output, write_json


def command(
    device: options.Device = "auto",
    report: Annotated[Path, typer.Option(help="Where to write the report.")] = Path("clinfer-selftest.json"),
    choices: Annotated[int, typer.Option(min=1, help="Tile sizes to try, for each variant and case.")] = 2,
    as_json: options.Json = False,
) -> None:
    """Check every kernel variant on a device against numpy, and avoid those that fail from then on."""
    from clinfer.assess.selftest import selftest
    from clinfer.assess.selftest.run import REPORT

    progress.show_without_terminal = True
    kind = REPORT.kind
    check_output(report, kind)
    result = selftest(device, per_variant=choices)
    write_json(report, kind, result.to_json())
    if as_json:
        print_json(result.to_json())
    else:
        rows = [
            (variant, len(outcomes), sum(bool(item.failure) for item in outcomes))
            for variant, outcomes in result.by_variant().items()
        ]
        print_table(("variant", ">checks", ">failed"), rows)
        for item in result.outcomes:
            if item.failure:
                print_text(f"{item.choice}, on {item.case} in {item.precision}: {item.failure:.300}")
        print_text(f"{result.device.name} ({result.device.platform}), {result.seconds:.0f} s.", end=" ")
        if not result.is_remembered:
            print(f"Failed, and still in use, since that can't be stored: {', '.join(result.avoided)}.")
        elif result.avoided:
            print(f"Avoided from now on, wherever another variant can serve: {', '.join(result.avoided)}.")
        else:
            print("Every check passed.")
        print_text(f"The report, to attach to a bug, is {report}.")
    raise typer.Exit(1 if result.avoided else 0)
