from pathlib import Path
from typing import Annotated, Any

import typer

from clinfer.cli import models, options
from clinfer.cli.printing import print_json, print_table, print_text
from clinfer.readable import duration, size_text


def command(
    model: options.Model,
    inputs: models.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save to an .npz or .npy file.")
    ] = None,
    repeat: Annotated[int, typer.Option(min=0, help="Timed runs after the first.")] = 3,
    device: options.Device = "auto",
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    shape: options.Shapes = None,
    size: models.Sizes = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on inputs from .npy and .npz files, or on made-up ones."""
    from clinfer.tools import running
    from clinfer.tools.feeds import name_and_path

    if output:
        running.check_destination(output, [model, *(name_and_path(text)[1] for text in inputs or ())])
    session, feeds = models.open_model(
        model,
        inputs,
        shape,
        size,
        all_or_none=bool(output),
        device=device,
        precision=precision,
        fallback=fallback,
    )
    run = running.timed_run(session, feeds.arrays, repeat)
    if output:
        running.save_outputs(run.outputs, output)
    summaries = [{"name": name, **running.summarise(item)} for name, item in run.outputs.items()]
    stats = session.stats
    if as_json:
        print_json(
            {
                **models.describe_session(session, feeds),
                "outputs": summaries,
                "first_seconds": run.first_seconds,
                "seconds": run.seconds,
                "launches": run.launches,
                "kernels_built": stats.kernels_built,
                "device_bytes": stats.device_bytes,
                "fallback_nodes": stats.fallback_nodes,
            }
        )
        return
    print_table(("output", "type", "shape", ">min", ">mean", ">max", "first values"), map(_row, summaries))
    for summary in summaries:
        if summary["not_finite"]:
            print_text(f"{summary['name']} has {summary['not_finite']:,} NaNs or infinities.")
    then = "" if run.seconds is None else f", then {duration(run.seconds)}"
    print(f"{models.where(session)}: {duration(run.first_seconds)} at first{then}.")
    print(f"Launches: {run.launches}. Device memory: {size_text(stats.device_bytes)}.")
    if output:
        print_text(f"Saved {output}.")


def _row(summary: dict[str, Any]) -> list[str]:
    cells = [_short(summary[field]) for field in ("name", "dtype", "shape", "min", "mean", "max")]
    return [*cells, " ".join(map(_short, summary["first"]))]


def _short(item: object) -> str:
    return "" if item is None else f"{item:.4g}" if isinstance(item, float) else str(item)
