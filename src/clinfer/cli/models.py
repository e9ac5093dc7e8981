"""What the commands that open a model and feed it have in common."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clinfer import progress
from clinfer.cli.options import parse_shapes, parse_sizes
from clinfer.cli.printing import print_text
from clinfer.errors import ClinferError
from clinfer.readable import printable

if TYPE_CHECKING:
    from clinfer.engine.session import InferenceSession
    from clinfer.tools.feeds import Feeds

Inputs = Annotated[
    list[str] | None,
    typer.Argument(help="FILE.npz, FILE.npy or NAME=FILE.npy. Inputs that are left out are made up."),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", help="An open size of made-up inputs, as NAME=8. It stays open. Repeatable."),
]


def open_model(
    model: str,
    inputs: Sequence[str] | None,
    shapes: Sequence[str] | None,
    sizes: Sequence[str] | None,
    *,
    all_or_none: bool = False,
    **options: Any,
) -> tuple["InferenceSession", "Feeds"]:
    from clinfer.engine.session import WarmSession, engine_of
    from clinfer.tools.feeds import complete_inputs, read_inputs

    progress.show_without_terminal = True
    given, named_sizes = read_inputs(inputs or ()), parse_sizes(sizes)  # before a long compile
    session = WarmSession(model, shapes=parse_shapes(shapes), **options)
    engine = engine_of(session)
    feeds = complete_inputs(engine.ports, given, named_sizes, engine.plans.model)
    if feeds.made_up and given and all_or_none:
        raise ClinferError(
            f"No file gives {', '.join(map(repr, feeds.made_up))}, so the saved outputs would come partly "
            "from made-up values. Give each as NAME=FILE.npy, or leave out --output."
        )
    if feeds.made_up:
        listed = ", ".join(f"{name} {list(feeds.arrays[name].shape)}" for name in feeds.made_up)
        print_text(f"note: Made up {listed}. --size, --shape or a file gives others.", file=sys.stderr)
    return session, feeds


def describe_session(session: "InferenceSession", feeds: "Feeds") -> dict[str, Any]:
    """The fields that these commands' JSON starts with."""
    device = session.device
    return {
        "device": {"name": device.name, "platform": device.platform, "driver": device.driver},
        "precision": precision_of(session),
        "inputs": [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "made_up": name in feeds.made_up}
            for name, array in feeds.arrays.items()
        ],
    }


def precision_of(session: "InferenceSession") -> str:
    """A bundle brings its own."""
    from clinfer.engine.session import engine_of

    return engine_of(session).plans.precision


def where(session: "InferenceSession") -> str:
    return printable(f"{session.device.name} ({session.device.platform}), {precision_of(session)}")


def some_of(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(names[:most]).replace("\n", "\\n")
    return shown + f" and {len(names) - most} more" * (len(names) > most)
