"""Reading the small files that users name."""

import io
import json
import math
import re
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from clinfer.errors import ClinferError, import_extra

_LARGEST_TEXT = 16 << 20
_TOO_LARGE = "That is too large for a file of its kind."
_ADDRESS = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<path>/.*|)"
)
_ADDRESS_FORM = "Write it as hf://owner/repo/path."


class _NotOnTheHub(ClinferError):
    pass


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


def split_address(address: str) -> tuple[str, PurePosixPath]:
    """hf://owner/repo[@revision], and the path in it."""
    parts = _parsed(address)
    return address[: parts.start("path")].rstrip("/"), PurePosixPath(parts["path"].strip("/"))


def fetch(address: str, sibling: str = "") -> Path:
    """The local copy of hf://owner/repo[@revision]/path, or of a file beside it."""
    parts, path = _parsed(address), split_address(address)[1]
    if not path.name:
        raise ClinferError(f"'{address}' names no file on Hugging Face. {_ADDRESS_FORM}")
    hub = import_extra("huggingface_hub", "hub")
    repository, name = parts["repository"], str(path.parent / sibling if sibling else path)
    revision = parts["revision"] and unquote(parts["revision"])
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        failure = f"Can't fetch '{name}' from '{repository}' on Hugging Face"
        cause = error.__cause__ if isinstance(error, hub.errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, hub.errors.EntryNotFoundError) and (
            status == HTTPStatus.NOT_FOUND
            # Without a network, the client's cache remembers what the hub last said.
            or hub.try_to_load_from_cache(repository, name, revision=revision) is hub._CACHED_NO_EXIST
        ):
            raise _NotOnTheHub(f"{failure}: it has no such file.") from error
        raise ClinferError(
            f"{failure}. Check the address and the network, or try again later; "
            f"a private model needs HF_TOKEN. ({' '.join(str(cause or error).split())[:300]})"
        ) from error


def fetch_if_present(address: str, sibling: str = "") -> Path | None:
    """None only where the hub says that there is no such file. Any other failure is raised."""
    try:
        return fetch(address, sibling)
    except _NotOnTheHub:
        return None


def _parsed(address: str) -> re.Match[str]:
    if parts := _ADDRESS.fullmatch(address):
        return parts
    raise ClinferError(f"'{address}' names no repository on Hugging Face. {_ADDRESS_FORM}")


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
