"""Keeps a camera's password out of everything that is shown or logged."""

import re

_HIDDEN = "***"
# Up to the last @, since people don't escape the @, / and # in their passwords.
_USER = re.compile(r"^((?:[\w+.-]+:/+)?).*@", re.DOTALL)
_QUERY_VALUE = re.compile(r"(?<=[?&;])([^=&;]*=)[^&]*")
_IN_PATH = re.compile(r"((?:pass\w*|pwd|token|key|secret|auth\w*)=)[^&]*", re.IGNORECASE)


def without_password(address: str) -> str:
    """The address with no user, password or query values."""
    # An @ may as well be inside a query's password, so whatever either rule would hide is hidden.
    hidden = [False] * len(address)
    for pattern in _USER, _QUERY_VALUE, _IN_PATH:
        for found in pattern.finditer(address):
            end = found.end() - (pattern is _USER)
            hidden[found.end(1) : end] = [True] * (end - found.end(1))
    return "".join(
        _HIDDEN * (not place or not hidden[place - 1]) if hidden[place] else character
        for place, character in enumerate(address)
    )
