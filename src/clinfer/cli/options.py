"""Arguments and options that several commands share."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from clinfer.errors import ClinferError

Model = Annotated[str, typer.Argument(help="A model's file or folder, or hf://owner/repo[/path].")]
Device = Annotated[
    str, typer.Option("--device", help="auto, gpu, cpu, an index, or part of a device or platform name.")
]
Precision = Annotated[
    str | None, typer.Option("--precision", help="fp32 or fp16. By default a bundle's own, or fp32.")
]
Fallback = Annotated[
    str, typer.Option("--fallback", help="What to do with nodes the device can't run: warn, error or allow.")
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", help="Fix an input's shape, as NAME=1x3x224x224. Repeatable.")
]
Html = Annotated[Path | None, typer.Option("--html", help="Write a self-contained page here.")]
ForAdvice = Annotated[Path | None, typer.Option("--output", "-o", help="Save the JSON, for `advise`.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def fields_given(context: typer.Context, record: Any) -> dict[str, Any]:
    """The command's options that are named as fields of this dataclass."""
    names = {field.name for field in dataclasses.fields(record)}
    return {name: value for name, value in context.params.items() if name in names}


def parse_shapes(given: Sequence[str] | None) -> dict[str, tuple[int, ...]] | None:
    shapes = {}
    for text in given or ():
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"\d{1,12}([x×,]\d{1,12})*", sizes):
            raise ClinferError(f"--shape '{text}' is not of the form NAME=1x3x224x224.")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
    return shapes or None


def parse_sizes(given: Sequence[str] | None) -> dict[str, int]:
    sizes = {}
    for text in given or ():
        found = re.fullmatch(r"(.+)=([0-9]{1,12})", text)
        if not found:
            raise ClinferError(f"--size '{text}' is not of the form NAME=8.")
        sizes[found[1]] = int(found[2])
    return sizes
