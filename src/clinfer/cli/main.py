"""The `clinfer` program: gathers the commands and turns users' mistakes into one message."""

import importlib
import pkgutil
import sys
import warnings
from typing import Annotated

import typer

from clinfer.cli import commands
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.readable import printable
from clinfer.version import __version__


def _show_version(asked: bool) -> None:
    if asked:
        print(f"clinfer {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Run ONNX models on any OpenCL device.",
        add_completion=False,
        context_settings={"help_option_names": ["--help", "-h"]},
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (module.command.__doc__ or "").partition("\n")[0]  # click would cut it short
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(found.name, short_help=summary, context_settings=settings)(module.command)
    return app


def main() -> None:
    plain_format = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *place, **named: (  # type: ignore[assignment]
        printable(f"note: {message}\n")
        if issubclass(category, ClinferWarning)
        else plain_format(message, category, *place, **named)
    )
    try:
        build_app()(prog_name="clinfer")
    except (ClinferError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except MemoryError:
        sys.exit("error: The host ran out of memory. Use smaller inputs or a smaller model.")
