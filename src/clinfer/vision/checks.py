"""Checks of options that several parts share."""

import math
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from clinfer.errors import ClinferError

LONGEST_SIDE = 16384


def check_choice(name: str, given: object, allowed: Collection[str]) -> None:
    if not isinstance(given, str) or given not in allowed:
        raise ClinferError(f"{name} is {given!r}. Use one of {', '.join(map(repr, allowed))}.")


def checked_name(
    name: str, given: object, allowed: Collection[str], aliases: Mapping[str, str] | None = None
) -> str:
    """For names that people write in several ways, such as "BT.709" and "RGB"."""
    plain = re.sub(r"[ ._-]", "", str(given).lower())
    found = (aliases or {}).get(plain, plain)
    if found not in allowed:
        check_choice(name, given, allowed)
    return found


def check_number(name: str, given: Any, least: float, most: float = math.inf, *, whole: bool = False) -> None:
    is_number = isinstance(given, Integral if whole else Real)
    if not (is_number and least <= given <= most and given < math.inf):
        bounds = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise ClinferError(f"{name} is {given!r}. Give a {'whole ' * whole}number {bounds}.")


def checked_size(name: str, given: Any) -> tuple[int, int]:
    sides = (given, given) if isinstance(given, Integral) else given
    if not (
        (isinstance(sides, tuple | list) or (isinstance(sides, np.ndarray) and sides.ndim == 1))
        and len(sides) == 2
        and all(isinstance(side, Integral) and 1 <= int(side) <= LONGEST_SIDE for side in sides)
    ):
        raise ClinferError(f"{name} is {given!r}. Give (height, width), each from 1 to {LONGEST_SIDE:,}.")
    return int(sides[0]), int(sides[1])
