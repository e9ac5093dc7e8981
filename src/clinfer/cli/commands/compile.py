from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json, print_text
from clinfer.readable import size_text


def command(
    model: options.Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The bundle to write, such as model.clinfer.")
    ],
    device: options.Device = "auto",
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    shapes: options.Shapes = None,
    as_json: options.Json = False,
) -> None:
    """Write a bundle that starts without compiling on a like device."""
    from clinfer.tools.bundles import compile_bundle

    made = compile_bundle(
        model,
        output,
        device=device,
        precision=precision,
        fallback=fallback,
        shapes=options.parse_shapes(shapes),
    )
    if as_json:
        print_json(asdict(made))
    else:
        contents = f"{size_text(made.bytes)}, {made.kernels} kernels in {made.precision}"
        print_text(f"Wrote {made.path}: {contents}, for {made.device} with driver {made.driver}.")
