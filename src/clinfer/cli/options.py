"""Arguments and options that several commands share."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(help="A model file, or hf://owner/repo/path/model.onnx.")]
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
