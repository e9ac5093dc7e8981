"""Reading the small files that users name."""

from pathlib import Path

from clinfer.errors import ClinferError


def read_at_most(path: Path, limit: int, advice: str) -> bytes:
    """A larger file, or an endless one, is refused with `advice` and without being read whole."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ClinferError(f"Can't read '{path}': {error.strerror}.") from None
    if len(data) > limit:
        raise ClinferError(f"'{path}' is over {limit >> 20} MB. {advice}")
    return data
