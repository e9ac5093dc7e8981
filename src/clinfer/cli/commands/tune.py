from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clinfer import progress
from clinfer.cli import models, options
from clinfer.cli.printing import print_json, print_table, print_text
from clinfer.errors import ClinferError
from clinfer.outputs import check_output, json_kind, replacing
from clinfer.readable import duration

if TYPE_CHECKING:
    from clinfer.tools.tune import Tuning


def command(
    model: Annotated[
        str | None, typer.Argument(help="A model file, or hf://owner/repo/path/model.onnx.")
    ] = None,
    inputs: models.Inputs = None,
    budget: Annotated[float, typer.Option(help="Seconds to search. Another run goes on from there.")] = 120,
    export: Annotated[Path | None, typer.Option(help="Write this device's results to a file.")] = None,
    imported: Annotated[Path | None, typer.Option("--import", help="Take in an exported file.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    shape: options.Shapes = None,
    size: models.Sizes = None,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest kernels for a model on this device, or export and import the results."""
    from clinfer.compiler.tuning import results
    from clinfer.device.discovery import select_device

    if not (model or export or imported):
        raise ClinferError("Give a model to tune, or --export FILE, or --import FILE.")
    progress.show_without_terminal = True
    done: dict[str, Any] = {}
    say = (lambda _: None) if as_json else print_text
    if model or export:
        chosen = select_device(device)
        done["device"] = {"name": chosen.name, "platform": chosen.platform, "driver": chosen.driver}
    if export:
        kind = json_kind(
            "an export of this device's tuning results", format=results.FORMAT.tag, identity=chosen.identity
        )
        check_output(export, kind, [imported])
    if imported:
        done["imported"] = results.import_results(imported)
        say(f"Imported {done['imported']} results. They apply to the device and driver that they came from.")
    if model:
        from clinfer.tools.tune import tune

        shapes, sizes = options.parse_shapes(shape), options.parse_sizes(size)
        given: dict[str, Any] = {"inputs": inputs or (), "shapes": shapes, "sizes": sizes}
        tuning = tune(model, device=chosen, precision=precision, budget=budget, **given)
        done |= asdict(tuning)
        if not as_json:
            _print_tuning(tuning, ", ".join(filter(None, [f"{chosen.name} ({chosen.platform})", precision])))
    if export:
        with replacing(export, kind) as partial:
            done["exported"] = results.export_results(chosen, partial)
        say(f"Exported {done['exported']} results to {export}.")
    if as_json:
        print_json(done)


def _print_tuning(tuning: "Tuning", where: str) -> None:
    rows = [
        (
            models.some_of(item.nodes, 2),
            item.uses,
            *map(duration, (item.default_seconds, item.seconds)),
            item.choice,
        )
        for item in tuning.kernels
        if item.choice != item.default
    ]
    if rows:
        print_table(("nodes", ">uses", ">default", ">tuned", "choice"), rows)
    for rejected in tuning.rejected:
        print_text(f"Rejected {rejected:.300}")
    print(f"Tried {tuning.tried} candidates, after {tuning.recalled} in earlier runs.", end=" ")
    print(f"{tuning.untried} are left for another run." if tuning.untried else "None is left.")
    times = f"{duration(tuning.default_seconds)} untuned and {duration(tuning.seconds)} tuned"
    print_text(f"{where}: the model takes {times}, with its inputs on the device.")
