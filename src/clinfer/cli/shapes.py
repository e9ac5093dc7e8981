"""Reads the values of --shape."""

import re
from collections.abc import Sequence

from clinfer.errors import ClinferError


def parse_shapes(given: Sequence[str] | None) -> dict[str, tuple[int, ...]] | None:
    shapes = {}
    for text in given or ():
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"\d{1,12}([x×,]\d{1,12})*", sizes):
            raise ClinferError(f"--shape '{text}' is not of the form NAME=1x3x224x224.")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
    return shapes or None
