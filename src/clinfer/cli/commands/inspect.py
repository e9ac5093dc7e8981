import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from clinfer.cli import models, options
from clinfer.cli.printing import print_json, print_table, print_text
from clinfer.errors import ClinferError
from clinfer.readable import duration

if TYPE_CHECKING:
    from clinfer.tools.inspection import Inspection, KernelReport
    from clinfer.tools.targets import PlannedKernel
    from clinfer.tools.vendor_reports import Report

_LONGEST_NAME = 200
_Kernel = TypeVar("_Kernel", "KernelReport", "PlannedKernel")


def command(
    model: options.Model,
    inputs: models.Inputs = None,
    source: Annotated[
        str | None, typer.Option(help="Print OpenCL C: a kernel's number, part of a node's name, or all.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, help="List only this many, the slowest or largest first.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="Plan for a GPU that isn't here, such as amd-rdna3 or intel-xe.")
    ] = None,
    save_source: Annotated[
        Path | None, typer.Option(help="Write every program, and the build options, into this folder.")
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    shape: options.Shapes = None,
    size: models.Sizes = None,
    as_json: options.Json = False,
) -> None:
    """Show each kernel of a run with its nodes, time, FLOP/s and bytes/s, or its source."""
    if target is not None and device != "auto":
        raise ClinferError("Give either --target or --device.")
    if save_source is not None:
        from clinfer.tools.source_folders import check_folder

        if source is not None or top:
            raise ClinferError("--save-source writes every program, so it takes neither --source nor --top.")
        check_folder(save_source)  # before a long compile
    if target is not None:
        from clinfer.tools.feeds import read_inputs
        from clinfer.tools.targets import AbsentModel, record_of

        if fallback not in ("warn", "error", "allow"):
            raise ClinferError(f"fallback is {fallback!r}. Use one of 'warn', 'error', 'allow'.")
        record, given = record_of(target), read_inputs(inputs or ())
        absent = AbsentModel(model, given, options.parse_shapes(shape), options.parse_sizes(size))
        compiled = absent.plan(record, precision, fallback=fallback != "error")
        if compiled.fallbacks and fallback == "warn":
            named = models.some_of([node for node, _ in compiled.fallbacks], 8)
            print_text(f"warning: These nodes would run on the host: {named}", file=sys.stderr)
        heading: dict[str, Any] = {"target": target, "precision": absent.precision(precision)}
        if save_source is not None:
            _save(save_source, [item.text for item in compiled.sources], record.language, heading, as_json)
        else:
            heading["inputs"] = [{"name": name, "shape": at} for name, at in absent.input_shapes().items()]
            _show_plan(absent.kernels(compiled), heading, source, top, as_json)
        return

    from clinfer.engine.session import engine_of
    from clinfer.tools.inspection import inspect_session

    session, feeds = models.open_model(
        model, inputs, shape, size, device=device, precision=precision, fallback=fallback
    )
    if save_source is not None:
        loader = engine_of(session).loader
        if not loader.loaded():  # the plan waits for sizes or values
            session.run(None, feeds.arrays)
        texts = [item.text for loaded in loader.loaded() for item in loaded.sources]
        heading = models.describe_session(session, feeds)
        _save(save_source, texts, session.device.capabilities.language, heading, as_json)
        return
    found = inspect_session(session, feeds.arrays)
    kernels = _matching(found.kernels, source)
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


def _save(folder: Path, sources: list[str], language: str, heading: dict[str, Any], as_json: bool) -> None:
    from clinfer.tools.source_folders import OPTIONS_FILE, save_sources

    paths = save_sources(folder, list(dict.fromkeys(sources)), language)
    if as_json:
        print_json({**heading, "programs": [*map(str, paths)], "options": str(folder / OPTIONS_FILE)})
    else:
        print_text(f"Programs: {len(paths)}, saved in '{folder}' with {OPTIONS_FILE}.")


def _show_plan(
    every: list["PlannedKernel"], heading: dict[str, Any], source: str | None, top: int | None, as_json: bool
) -> None:
    from clinfer import progress
    from clinfer.tools.vendor_compilers import NoCompiler, compile_each, compiler_for

    kernels = _matching(every, source)
    if top:
        kernels = sorted(kernels, key=lambda item: -(item[1].flops or 0))[:top]
    if source is not None and not as_json:
        print("\n".join(_headed_source(*item) for item in kernels), end="")
        return
    progress.show_without_terminal = True
    try:
        compiler, lack = compiler_for(heading["target"]).version, None
        with progress.build_progress() as shown:
            reports = compile_each(heading["target"], [kernel.source for _, kernel in kernels], shown)
    except NoCompiler as error:
        compiler, lack, reports = None, f"Registers and spills are not shown. {error}", {}
    programs = len({kernel.source for kernel in every})
    if as_json:
        listed = [
            {
                "number": number,
                **asdict(kernel),
                "source": None if source is None else _headed_source(number, kernel),
                "compiled": asdict(reports[kernel.source]) if reports else None,
            }
            for number, kernel in kernels
        ]
        print_json({**heading, "compiler": compiler, "note": lack, "programs": programs, "kernels": listed})
        return
    _print_plan(kernels, reports)
    shapes = ", ".join(f"{item['name']} {list(item['shape'])}" for item in heading["inputs"])
    print_text(f"{heading['target']}, {heading['precision']}, with arithmetic for {shapes or 'no inputs'}.")
    print(f"Kernels for all sizes: {len(every)}. Programs: {programs}.")
    spilling = sum(report.spilled_bytes > 0 for report in reports.values())
    failing = sum(bool(report.error) for report in reports.values())
    print_text(lack or f"Of {len(reports)} compiled, {spilling} spill and {failing} fail ({compiler}).")


def _print_plan(kernels: list[tuple[int, "PlannedKernel"]], reports: dict[str, "Report"]) -> None:
    fields = (
        {">registers": "registers", ">spilled bytes": "spilled_bytes", ">lanes": "lanes"} if reports else {}
    )
    if any(report.waves for report in reports.values()):
        fields[">waves"] = "waves"
    rows = []
    errors: dict[str, int] = {}
    for number, kernel in kernels:
        report = reports.get(kernel.source)
        figures = ["error" if report and report.error else getattr(report, name) for name in fields.values()]
        if report and report.error:
            errors.setdefault(report.error, number)
        work = "?" if kernel.flops is None else f"{kernel.flops / 1e6:,.1f}"
        work = "other sizes" if kernel.work_items == 0 else work
        rows.append((number, kernel.choice, work, *figures, models.some_of(kernel.nodes)))
    print_table((">#", "choice", ">MFLOP", *fields, "nodes"), rows)
    _print_quantisation(kernels)
    for error, number in errors.items():
        lines = error.splitlines()
        print_text(f"Kernel {number}: {next((line for line in lines if 'error' in line.lower()), lines[0])}")


def _print_quantisation(kernels: Sequence[tuple[int, _Kernel]]) -> None:
    numbers: dict[str, dict[str, None]] = {}
    for number, kernel in kernels:
        for note in kernel.quantisation:
            numbers.setdefault(note, {})[str(number)] = None
    for note, own in numbers.items():
        print_text(f"{note[0].upper()}{note[1:]}: kernel{'s' * (len(own) > 1)} {', '.join(own)}.")


def _matching(every: Sequence[_Kernel], wanted: str | None) -> list[tuple[int, _Kernel]]:
    kernels = list(enumerate(every, 1))
    if wanted is None or wanted == "all":
        return kernels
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


def _headed_source(number: int, kernel: "KernelReport | PlannedKernel") -> str:
    # Escaped and closed by a quote, a name can't end its comment or continue it onto the next line.
    names = [f"//   {name[:_LONGEST_NAME]!a}" for name in kernel.nodes]
    grid = f"// {kernel.work_items or 'Its'} work-items in groups of {kernel.work_group}, for the nodes:"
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
    _print_quantisation(kernels)
    if found.crossings:
        crossings = [
            (item.kind, duration(item.seconds), f"{item.bytes:,}", models.some_of(item.nodes))
            for item in found.crossings
        ]
        print_table(("on the host", ">time", ">bytes moved", "nodes"), crossings)
    overall = _rate(sum(kernel.flops for kernel in found.kernels), total) / 1e9
    print(f"{where}: {duration(total)} in kernels, at {overall:,.1f} GFLOP/s.")
    print(f"Launches: {len(found.kernels)}. Crossings to the host: {len(found.crossings)}.")
