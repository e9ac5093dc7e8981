from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clinfer import progress
from clinfer.cli import options
from clinfer.cli.printing import print_json, print_table, print_text
from clinfer.outputs import check_output, write_json

if TYPE_CHECKING:
    from clinfer.assess.selftest import SelfTest


def command(
    device: options.Device = "auto",
    report: Annotated[Path, typer.Option(help="Where to write the report.")] = Path("clinfer-selftest.json"),
    choices: Annotated[int, typer.Option(min=1, help="Tile sizes to try, for each variant and case.")] = 2,
    seconds: Annotated[float, typer.Option(help="The most time to take.")] = 300,
    as_json: options.Json = False,
) -> None:
    """Check and time every way in which a device computes, and avoid those that fail from then on."""
    from clinfer.assess.selftest import selftest
    from clinfer.assess.selftest.report import REPORT

    progress.show_without_terminal = True
    kind = REPORT.kind
    check_output(report, kind)
    result = selftest(device, per_variant=choices, seconds=seconds)
    write_json(report, kind, result.to_json())
    if as_json:
        print_json(result.to_json())
    else:
        _print_checks(result)
        _print_speeds(result)
        _print_conclusion(result)
        print_text(f"The report is {report}. It has no path, name or serial number: attach it to a bug.")
    raise typer.Exit(1 if result.avoided else 0)


def _print_checks(result: "SelfTest") -> None:
    failed = defaultdict(list)
    for variant, outcomes in result.by_variant().items():
        for item in outcomes:
            failed[variant, item.path].append(bool(item.failure))
    rows = [(*names, len(each), sum(each)) for names, each in failed.items()]
    print_table(("variant", "path", ">checks", ">failed"), rows)
    for item in result.outcomes:
        if item.failure:
            print_text(
                f"{item.choice} ({item.path}), on {item.case} in {item.precision}: {item.failure:.300}"
            )


def _print_speeds(result: "SelfTest") -> None:
    rows = [
        (item.path, item.layer, f"{item.gflops:,.1f}", f"{item.share:.0%}" if item.share else "")
        for item in result.speeds
        if item.gflops
    ]
    if rows:
        print_table(("path", "layer", ">GFLOP/s", ">of the measured peak"), rows)
    if any((item.share or 0) > 1 and "convolution" in item.layer for item in result.speeds):
        print_text(
            "A convolution can pass 100%: its sums count in full, though Winograd's method saves most."
        )
    for item in result.speeds:
        if item.failure:
            print_text(f"{item.path} could not be timed: {item.failure:.300}")
    for found in result.device.verdict:
        figures = [f"{found.share:.2f} of the time without it"] if found.share else []
        figures += [f"{family} {cost:g}" for family, cost in found.costs]
        words = ", ".join(filter(None, [found.outcome, *figures, found.detail[:300]]))
        print_text(f"Trial of {found.step}: {words}")


def _print_conclusion(result: "SelfTest") -> None:
    print_text(f"{result.device.name} ({result.device.platform}), {result.seconds:.0f} s.", end=" ")
    if not result.is_remembered:
        print(f"Failed, and still in use, since that can't be stored: {', '.join(result.avoided)}.")
    elif result.avoided:
        print(f"Avoided from now on, wherever something else can serve: {', '.join(result.avoided)}.")
    elif result.outcomes:
        print("Every check that ran passed." if result.unreached else "Every check passed.")
    else:
        print("No check ran.")
    if result.unreached:
        print(
            f"Time ran out with {len(result.unreached)} parts left, from '{result.unreached[0]}' on. "
            "The report lists them. Run it again, with its kernels now cached, or raise --seconds."
        )
