"""The files that a command is about to write."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from clinfer.errors import ClinferError


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """Before any work: each flag's file can be written, and is neither an input nor another flag's."""
    present = [name for name in inputs if name and os.path.isfile(name)]
    taken: dict[Path, str] = {}
    for flag, target in outputs.items():
        if target is None:
            continue
        if target.is_dir():
            raise ClinferError(f"Can't write '{target}': it is a folder.")
        if not target.parent.is_dir():
            raise ClinferError(f"Can't write '{target}': there is no folder '{target.parent}'.")
        if target.exists() and any(map(target.samefile, present)):
            raise ClinferError(f"'{target}' is an input, and {flag} would overwrite it.")
        if (other := taken.setdefault(target.resolve(), flag)) != flag and not target.is_char_device():
            raise ClinferError(f"{other} and {flag} name the same file.")
