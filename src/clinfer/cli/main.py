"""The `clinfer` program: gathers the commands and turns users' mistakes into one message."""

import importlib
import pkgutil
import sys
import warnings

import typer

from clinfer.cli import commands
from clinfer.errors import ClinferError, ClinferWarning


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Run ONNX models on any OpenCL device.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command(found.name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main() -> None:
    plain_format = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *place, **named: (  # type: ignore[assignment]
        f"note: {message}\n"
        if issubclass(category, ClinferWarning)
        else plain_format(message, category, *place, **named)
    )
    try:
        build_app()(prog_name="clinfer")
    except (ClinferError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
