"""A finished scan. `dataclasses.asdict` of it is the JSON that is printed and saved."""

from dataclasses import dataclass

from clinfer.formats import Format

SCAN = Format("clinfer-scan", 1, "a scan", "clinfer scan --output")


@dataclass(frozen=True)
class Finding:
    file: str  # relative to what was scanned
    line: int  # within the cell, in a notebook
    cell: int | None  # counted from 1
    kind: str
    guarded: bool  # the code checks for the vendor's hardware or package, and goes on without it
    text: str
    opencl: str  # the way out, or "none"
    hip: str


@dataclass(frozen=True)
class Problem:
    """A file, or a part of one, that was not examined."""

    file: str
    message: str


@dataclass(frozen=True)
class Scan:
    format: str
    version: int
    path: str
    files: int
    hard: int
    guarded: int
    findings: tuple[Finding, ...]
    problems: tuple[Problem, ...]
