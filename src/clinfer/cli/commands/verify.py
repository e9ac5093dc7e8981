from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from clinfer.cli import models, options
from clinfer.cli.printing import print_json, print_table, print_text

if TYPE_CHECKING:
    from clinfer.tools.verification import Divergence

_DECIDING = ("TopK", "ArgMax", "ArgMin", "NonMaxSuppression")


def command(
    model: options.Model,
    inputs: models.Inputs = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The largest error, as a share of the largest value. Default: 1e-4; 2e-2 in fp16."),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    shape: options.Shapes = None,
    size: models.Sizes = None,
    as_json: options.Json = False,
) -> None:
    """Compare a model's outputs with ONNX Runtime's, and name the first node that diverges."""
    from clinfer.tools import verification

    verification.require_onnx_runtime()
    session, feeds = models.open_model(
        model, inputs, shape, size, device=device, precision=precision, fallback=fallback
    )
    result = verification.verify(session, feeds.arrays, tolerance=tolerance)
    if as_json:
        print_json({**models.describe_session(session, feeds), "agrees": result.agrees, **asdict(result)})
    else:
        rows = [
            (item.name, "" if item.error is None else f"{item.error:.2g}", item.problem or "agrees")
            for item in result.outputs
        ]
        print_table(("output", ">error", "verdict"), rows)
        verdict = "agrees with" if result.agrees else "differs from"
        print(f"{models.where(session)}: {verdict} ONNX Runtime, at a tolerance of {result.tolerance:g}.")
        if not result.agrees:
            print_text(_explain(result.divergence, models.precision_of(session)))
    raise typer.Exit(0 if result.agrees else 1)


def _explain(found: "Divergence | None", precision: str) -> str:
    if found is None:
        return "No node could be singled out: the weights are over 2 GB, or the results vary from run to run."
    lines = [
        f"The first node that diverges is {found.node!r} ({found.operator}).",
        f"{found.value.name!r} {found.value.problem}. Before it, the error is {found.error_before:.2g}.",
    ]
    if others := [name for name in found.kernel_nodes if name != found.node]:
        lines.append(f"It shares a kernel with {models.some_of(others, 8)}.")
    if found.operator.startswith("Random") or found.operator in ("Bernoulli", "Multinomial", "Dropout"):
        lines.append("This operator draws random numbers, which differ from engine to engine.")
    elif found.operator in _DECIDING and found.error_before:
        lines.append(
            "This operator turns on the order of values, which rounding decides where they nearly tie."
        )
    elif precision == "fp16":
        lines.append("If --precision fp32 agrees, this model needs fp32.")
    else:
        lines.append(
            "Without fusion it agrees." if found.agrees_unfused else "It diverges without fusion too."
        )
        lines.append("`clinfer selftest` checks this device's kernels, and avoids those that fail.")
    return "\n".join(lines)
