"""Keeps passwords and tokens out of the lines that a scan quotes. In doubt, it hides."""

import re

from clinfer.assess.scan import kinds

_HIDDEN = "***"
_LONGEST_LINE = 20_000  # far more than is quoted, since a token may have thousands of characters
_SHORTEST_SECRET = 8  # of a string that nothing else gives away
_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_NAME = (
    r"(?:token|key|secret|pass|passw(?:or)?d|passphrase|pwd|auth|authorization|credentials?)(?:_\w{1,20})?"
)
# In each, what follows the first group is hidden.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)\S*(?=@)",  # to the last @, since people don't escape the @, / and # in their passwords
        r"(://[^\s?]*\?)[^\s\"']+",
        r"(\b(?:bearer|basic) +)[^\s\"']+",
        rf"({_NAME}[\"']?\]?\s*[=:]\s*)[a-z]?(?:{_STRING})",
        rf"({_NAME}: +)[^,}}\"']+",
        rf"({_NAME}=)[^\s\"',)]+",
        rf"((?<!\S)(?:-[\w-]*{_NAME}|-[pu]|--user)[ =]+)(?:{_STRING}|\S+)",
        rf"(\b(?:sshpass|mysql\w*|7z\w?|login)\b[^&|;]*? -p)(?:{_STRING}|\S+)",  # unlike gcc's -pthread
    )
]
_ADDRESS = re.compile(r"://[^\s\"']+")
_LONG_FOLDER = re.compile(r"(?<=[^/]/)[\w%=-]{12,}(?![^/?])")  # some indexes take their token as one
_TIES = kinds.PYTHON_STRINGS + kinds.REQUIREMENTS + kinds.BUILDS + kinds.CONTAINERS + kinds.NATIVE_SOURCE


def without_secrets(line: str) -> str:
    line = line[:_LONGEST_LINE]
    for pattern in _SECRETS:
        line = pattern.sub(rf"\1{_HIDDEN}", line)
    line = _ADDRESS.sub(lambda address: _LONG_FOLDER.sub(_HIDDEN, address[0]), line)
    return line if re.match(r"#\s*include\b", line) else re.sub(_STRING, _unless_harmless, line)


def _unless_harmless(string: re.Match[str]) -> str:
    text = string[0][1:-1]
    return string[0] if len(text) < _SHORTEST_SECRET or kinds.kinds_in(text, _TIES) else _HIDDEN
