from typing import TYPE_CHECKING, Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json, print_table, print_text

if TYPE_CHECKING:
    from clinfer.assess.doctor import Diagnosis

_FIGURES = {
    "fp32_gflops": "fp32, GFLOP/s",
    "fp16_gflops": "fp16, GFLOP/s",
    "tensor_gflops": "fp16 tensor cores, GFLOP/s",
    "memory_gbps": "memory, GB/s",
    "upload_gbps": "upload, GB/s",
    "pinned_upload_gbps": "upload, pinned, GB/s",
    "download_gbps": "download, GB/s",
    "pinned_download_gbps": "download, pinned, GB/s",
    "launch_us": "launch, µs",
    "round_trip_us": "launch and wait, µs",
    "build_ms": "build, ms",
}


def command(
    device: Annotated[str | None, typer.Option("--device", help="Measure only this device.")] = None,
    measure: Annotated[bool, typer.Option(help="Measure the speed of each working device.")] = True,
    as_json: options.Json = False,
) -> None:
    """Check that OpenCL works and is fast, and say how to mend it. Exits with 1 if no device works."""
    from clinfer.assess.doctor import diagnose

    diagnosis = diagnose(device=device, measure=measure)
    if as_json:
        print_json(diagnosis.to_json())
    else:
        print_text(diagnosis.system, end="\n\n")
        _print_devices(diagnosis)
        _print_findings(diagnosis)
    raise typer.Exit(0 if diagnosis.devices else 1)


def _print_devices(diagnosis: "Diagnosis") -> None:
    drivers = [
        (entry.driver.library, entry.driver.origin, "fails" if entry.failure else len(entry.listings))
        for entry in diagnosis.drivers
    ]
    if drivers:
        print_table(("library", "named by", ">devices"), drivers, title="Drivers")
    working = [
        (index, report.device.name, report.device.kind, report.device.platform, report.device.driver)
        for index, report in enumerate(diagnosis.devices)
    ]
    if working:
        print_table((">index", "name", "kind", "platform", "driver"), working, title="Working devices")
    measured = {index: report.ceilings for index, report in enumerate(diagnosis.devices) if report.ceilings}
    rows = []
    for name, label in _FIGURES.items():
        values = [getattr(ceilings, name) for ceilings in measured.values()]
        if any(values):
            rows.append([label, *(f"{value:,.1f}" if value else "-" for value in values)])
    if rows:
        print_table(("", *(f">device {index}" for index in measured)), rows, title="Speed")


def _print_findings(diagnosis: "Diagnosis") -> None:
    for finding in diagnosis.findings:
        lines = [f"{finding.severity} [{finding.code}]: {finding.summary}", *finding.fix]
        print_text("\n    ".join(lines), end="\n\n")
    if diagnosis.compose:
        print_text(f"This container's Compose service lacks:\n\n{diagnosis.compose}", end="\n\n")
    if diagnosis.devices:
        best = diagnosis.devices[0].device
        print_text(f"OpenCL works. The best device is {best.name} ({best.platform}).")
    else:
        print("No OpenCL device works.")
