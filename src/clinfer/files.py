"""Reading the small files that users name."""

import io
import json
import math
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError
from clinfer.readable import size_text

_LARGEST_TEXT = 16 << 20
_TOO_LARGE = "That is too large for a file of its kind."


def read_at_most(path: Path, limit: int, advice: str) -> bytes:
    """A larger file, or an endless one, is refused with `advice` and without being read whole."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ClinferError(f"Can't read '{path}': {error.strerror}.") from None
    if len(data) > limit:
        raise ClinferError(f"'{path}' is over {size_text(limit)}. {advice}")
    return data


def decode_text(data: bytes) -> str:
    """Text that people typed, with Unix line ends. Raises a UnicodeError if it is none."""
    from charset_normalizer import from_bytes  # a warm start reads no text

    # Its ranking by plausibility misreads short files. The shortest reading is Unicode, if that is valid.
    readings = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    if not readings:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return io.StringIO(min(map(str, readings), key=len), newline=None).read()


def read_text(path: Path, limit: int = _LARGEST_TEXT) -> str:
    try:
        return decode_text(read_at_most(path, limit, _TOO_LARGE))
    except UnicodeError as error:
        raise ClinferError(f"Can't read '{path}': {error}. Save it as UTF-8.") from None


def read_json_object(path: Path, limit: int = _LARGEST_TEXT) -> dict[str, Any]:
    """Whole numbers are ints, even where they are written as 224.0."""
    try:
        found = json.loads(read_at_most(path, limit, _TOO_LARGE), parse_float=_whole_if_possible)
    except (ValueError, RecursionError) as error:
        raise ClinferError(f"'{path}' is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise ClinferError(f"'{path}' should hold one JSON object.")
    return found


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
