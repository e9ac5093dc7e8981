"""Reading the small files that users name."""

import io
import json
import math
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError
from clinfer.readable import size_text

_LARGEST_TEXT = 16 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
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

    # Judging more than a byte for plausibility misreads short files. This way the first valid encoding wins.
    reading = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if reading is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return io.StringIO(str(reading), newline=None).read()


def read_text(path: Path, limit: int = _LARGEST_TEXT) -> str:
    try:
        return decode_text(read_at_most(path, limit, _TOO_LARGE))
    except UnicodeError as error:
        raise ClinferError(f"Can't read '{path}': {error}. Save it as UTF-8.") from None


def read_json(path: Path, limit: int = _LARGEST_TEXT) -> Any:
    """Whole numbers are ints, even where they are written as 224.0."""
    try:
        return json.loads(read_at_most(path, limit, _TOO_LARGE), parse_float=_whole_if_possible)
    except UnicodeError as error:
        raise ClinferError(f"'{path}' is not valid JSON: {error}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ClinferError(f"'{path}' is not valid JSON: {error}.") from None


def read_json_object(path: Path, limit: int = _LARGEST_TEXT) -> dict[str, Any]:
    if not isinstance(found := read_json(path, limit), dict):
        raise ClinferError(f"'{path}' should hold one JSON object.")
    return found


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
