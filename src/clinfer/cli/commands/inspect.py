from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clinfer.cli import models, options
from clinfer.cli.printing import print_json, print_table
from clinfer.errors import ClinferError
from clinfer.readable import duration

if TYPE_CHECKING:
    from clinfer.tools.inspection import Inspection, KernelReport

_LONGEST_NAME = 200


def command(
    model: options.Model,
    inputs: models.Inputs = None,
    source: Annotated[
        str | None, typer.Option(help="Print OpenCL C: a kernel's number, part of a node's name, or all.")
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, help="List only this many, the slowest first.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    shape: options.Shapes = None,
    size: models.Sizes = None,
    as_json: options.Json = False,
) -> None:
    """Show each kernel of a run with its nodes, time, FLOP/s and bytes/s, or its source."""
    from clinfer.tools.inspection import inspect_session

    session, feeds = models.open_model(
        model, inputs, shape, size, device=device, precision=precision, fallback=fallback
    )
    found = inspect_session(session, feeds.arrays)
    kernels = list(enumerate(found.kernels, 1))
    if source not in (None, "all"):
        kernels = _matching(kernels, source or "")
    if top:
        kernels = sorted(kernels, key=lambda item: -item[1].seconds)[:top]
    if as_json:
        print_json(
            {
                **models.describe_session(session, feeds),
                "launches": len(found.kernels),
                "kernel_seconds": sum(kernel.seconds for kernel in found.kernels),
                "kernels": [_as_json(*item, with_source=source is not None) for item in kernels],
                "crossings": [*map(asdict, found.crossings)],
            }
        )
    elif source is not None:
        print("\n".join(_headed_source(*item) for item in kernels), end="")
    else:
        _print_tables(found, kernels, models.where(session))


def _matching(kernels: list[tuple[int, "KernelReport"]], wanted: str) -> list[tuple[int, "KernelReport"]]:
    found = [item for item in kernels if str(item[0]) == wanted]
    if not wanted.isdecimal():
        found = [item for item in kernels if any(wanted in node for node in item[1].nodes)]
    if not found:
        raise ClinferError(
            f"--source {wanted!r} is neither a number from 1 to {len(kernels)} nor part of a node's name."
        )
    return found


def _as_json(number: int, kernel: "KernelReport", *, with_source: bool) -> dict[str, Any]:
    return {
        "number": number,
        **asdict(kernel),
        "flops_per_second": _rate(kernel.flops, kernel.seconds),
        "bytes_per_second": _rate(kernel.bytes, kernel.seconds),
        "source": _headed_source(number, kernel) if with_source else None,
    }


def _rate(amount: int, seconds: float) -> float:
    return amount / seconds if seconds else 0.0


def _headed_source(number: int, kernel: "KernelReport") -> str:
    # Escaped and closed by a quote, a name can't end its comment or continue it onto the next line.
    names = [f"//   {name[:_LONGEST_NAME]!a}" for name in kernel.nodes]
    grid = f"// {kernel.work_items} work-items in groups of {kernel.work_group}, for the nodes:"
    return "\n".join([f"// Kernel {number}: {kernel.choice}", grid, *names, kernel.source])


def _print_tables(found: "Inspection", kernels: list[tuple[int, "KernelReport"]], where: str) -> None:
    total = sum(kernel.seconds for kernel in found.kernels)
    rows = [
        (
            number,
            kernel.name,
            duration(kernel.seconds),
            f"{kernel.seconds / (total or 1):.1%}",
            f"{_rate(kernel.flops, kernel.seconds) / 1e9:,.1f}",
            f"{_rate(kernel.bytes, kernel.seconds) / 1e9:,.1f}",
            models.some_of(kernel.nodes),
        )
        for number, kernel in kernels
    ]
    print_table((">#", "kernel", ">time", ">share", ">GFLOP/s", ">GB/s", "nodes"), rows)
    if found.crossings:
        crossings = [
            (item.kind, duration(item.seconds), f"{item.bytes:,}", models.some_of(item.nodes))
            for item in found.crossings
        ]
        print_table(("on the host", ">time", ">bytes moved", "nodes"), crossings)
    overall = _rate(sum(kernel.flops for kernel in found.kernels), total) / 1e9
    print(f"{where}: {duration(total)} in kernels, at {overall:,.1f} GFLOP/s.")
    print(f"Launches: {len(found.kernels)}. Crossings to the host: {len(found.crossings)}.")
