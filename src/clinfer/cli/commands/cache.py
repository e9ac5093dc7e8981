from enum import StrEnum
from typing import Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json, print_table
from clinfer.readable import printable, size_text


class Action(StrEnum):
    show = "show"
    clear = "clear"


def command(
    action: Annotated[Action, typer.Argument(help="Show the cache, or clear it.")] = Action.show,
    tuning: Annotated[bool, typer.Option("--tuning", help="With clear: remove tuning results too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show or clear the cache of compiled kernels and plans."""
    from clinfer.device import cache

    if tuning and action is not Action.clear:
        raise typer.BadParameter("--tuning goes with clear: clinfer cache clear --tuning")
    removed = sum(entry.size for entry in cache.clear(tuning=tuning)) if action is Action.clear else None
    usage = cache.usage()
    if as_json:
        print_json(usage if removed is None else {**usage, "removed_bytes": removed})
        return
    if removed is not None:
        print(f"Removed {size_text(removed)}.")
    print(f"{printable(usage['path'])}: {size_text(usage['bytes'])} of {size_text(usage['limit_bytes'])}")
    if usage["kinds"]:
        rows = [(kind, held["entries"], size_text(held["bytes"])) for kind, held in usage["kinds"].items()]
        print_table(("kind", ">entries", ">size"), rows)
