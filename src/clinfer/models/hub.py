"""Files on Hugging Face, by addresses of the form hf://owner/repo[@revision]/path."""

import re
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from clinfer.errors import ClinferError, import_extra

HUB_PREFIX = "hf://"
_ADDRESS = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<path>/.*|)"
)
_ADDRESS_FORM = "Write it as hf://owner/repo/path."


class _NotOnTheHub(ClinferError):
    pass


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


def list_files(address: str) -> list[str]:
    """Those under a repository's folder, by their paths in it."""
    parts, folder = _parsed(address), split_address(address)[1]
    hub = import_extra("huggingface_hub", "hub")
    try:
        names = hub.list_repo_files(
            parts["repository"], revision=parts["revision"] and unquote(parts["revision"])
        )
    except Exception as error:  # as in `fetch`
        raise ClinferError(
            f"Can't list the files of '{address}'. Name one. ({' '.join(str(error).split())[:300]})"
        ) from error
    paths = map(PurePosixPath, names)
    return [str(path.relative_to(folder)) for path in paths if folder in path.parents]


def _parsed(address: str) -> re.Match[str]:
    if parts := _ADDRESS.fullmatch(address):
        return parts
    raise ClinferError(f"'{address}' names no repository on Hugging Face. {_ADDRESS_FORM}")
