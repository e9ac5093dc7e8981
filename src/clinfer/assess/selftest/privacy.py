"""Takes out of a report whatever could tell who ran it, or where. Build logs quote paths."""

import contextlib
import getpass
import os
import re
import socket
from typing import Any

_PATTERNS = {
    "<uuid>": r"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b",
    # From the root, where a folder's name may have spaces, and then relative ones to a file.
    "<path>": r"""(?<![\w)\]])[~.]*/+(?=[^\s/*])(?:[^/\n:'"]+/)*[^\s/:'"]*"""
    r"""|[\w.-]+(?:/[\w.-]+)+\.[a-z]\w*""",
}


def scrubbed(item: Any) -> Any:
    """Of JSON data. Keys are ours, and stay."""
    if isinstance(item, dict):
        return {key: scrubbed(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [*map(scrubbed, item)]
    if not isinstance(item, str):
        return item
    for folder in (os.path.expanduser("~"), os.getcwd()):  # their last name may have spaces too
        item = item.replace(folder, "/folder") if len(folder) > 1 else item
    for stand_in, pattern in _PATTERNS.items():
        item = re.sub(pattern, stand_in, item, flags=re.IGNORECASE)
    for name, stand_in in _names():
        item = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, item)
    return item


def _names() -> list[tuple[str, str]]:
    host = socket.gethostname()
    names = [(host, "<host>"), (host.partition(".")[0], "<host>")]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append((getpass.getuser(), "<user>"))
    return [(name, stand_in) for name, stand_in in names if name]
