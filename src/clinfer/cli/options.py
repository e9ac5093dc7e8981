"""Arguments and options that several commands share."""

from typing import Annotated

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
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
