"""What the vendors' compilers must make of a plan's kernels."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clinfer.device.records import RECORDS
from clinfer.tools.vendor_reports import Report

LEAST_MULTIPLY_ADDS = 0.7
LEAST_ON_UNIT = 0.95
_FEWEST_ROWS = 16
_LANES = 16
_UNIT_LANES = {"intel-8": 8, "intel-16": 16}


@dataclass(frozen=True)
class Kernel:
    source: str
    choice: str
    kind: str  # "product", "product of codes", "attention" or "other", which depthwise convolutions are
    nodes: Sequence[str]
    flops: int | None  # at the case's sizes: 0 if it serves others, and None if they depend on data
    rows: int | None


@dataclass(frozen=True)
class Listing:
    """The saved kernels of one plan."""

    model: str
    target: str
    precision: str

    def folder(self, root: Path) -> Path:
        return root / self.model / f"{self.target}-{self.precision}"

    def file(self, root: Path) -> Path:
        return self.folder(root) / "kernels.json"

    def read(self, root: Path) -> list[Kernel]:
        listed = json.loads(self.file(root).read_text())
        texts = {
            name: (self.folder(root) / name).read_bytes() for name in {item["source"] for item in listed}
        }
        return [Kernel(**item | {"source": texts[item["source"]].decode()}) for item in listed]


def faults_of(kernel: Kernel, report: Report, target: str) -> Iterator[str]:
    if report.error:
        lines = report.error.splitlines()
        yield "doesn't compile: " + next((line for line in lines if "error" in line.lower()), lines[0])
        return
    if report.spilled_bytes:
        yield f"spills {report.spilled_bytes} bytes"
    if not kernel.kind.startswith("product"):
        return
    if target.startswith("intel"):
        wanted = _UNIT_LANES[RECORDS[target].matrix_unit] if report.matrix_instructions else _LANES
        if report.lanes != wanted:
            yield f"has {report.lanes} lanes, not {wanted}"
    elif not report.matrix_instructions:
        if (report.waves or 0) < (wanted := 6 if "rdna" in target else 2):
            yield f"has room for {report.waves} waves, not {wanted}, with {report.registers} registers"
        # A product that is wholly unrolled has no loop to judge, and one of codes must unpack them.
        share = report.multiply_add_share if kernel.kind == "product" else None
        if share is not None and share < LEAST_MULTIPLY_ADDS:
            yield f"has {share:.1%} multiply-adds in its inner loop"


def wants_unit(target: str, precision: str) -> bool:
    return precision == "fp16" and bool(RECORDS[target].matrix_unit)


def weighed(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Those whose arithmetic belongs on a matrix unit."""
    return [kernel for kernel in kernels if kernel.flops and (kernel.rows or 0) >= _FEWEST_ROWS]


def share_on_unit(kernels: Sequence[Kernel], reports: Mapping[str, Report]) -> float | None:
    work = [(kernel.flops or 0, reports[kernel.source].matrix_instructions) for kernel in weighed(kernels)]
    return sum(flops for flops, found in work if found) / sum(flops for flops, _ in work) if work else None


def misses(
    kernels: Sequence[Kernel], reports: Mapping[str, Report], target: str, precision: str
) -> list[str]:
    """One line for each fault of each program, with the first kernel that uses it."""
    first = {kernel.source: kernel for kernel in reversed(kernels)}
    found = [
        f"{_named(kernel)} {fault}"
        for kernel in reversed(first.values())
        for fault in faults_of(kernel, reports[kernel.source], target)
    ]
    share = share_on_unit(kernels, reports) if wants_unit(target, precision) else None
    if share is not None and share < LEAST_ON_UNIT:
        off = [kernel for kernel in weighed(kernels) if not reports[kernel.source].matrix_instructions]
        largest = max(off, key=lambda kernel: kernel.flops or 0)
        found.append(
            f"{share:.1%} is on the matrix unit; the largest of {len(off)} off it is {_named(largest)}"
        )
    return found


def _named(kernel: Kernel) -> str:
    more = f" and {len(kernel.nodes) - 3} more" * (len(kernel.nodes) > 3)
    return f"`{kernel.choice}` ({', '.join(kernel.nodes[:3])}{more})"
