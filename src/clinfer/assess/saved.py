"""Text files as people save them: with a byte-order mark, in UTF-16, or in Windows' own code page."""

import codecs
import re


def decode_text(data: bytes) -> str:
    """Every line ends in a plain line feed."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as `>` in PowerShell writes
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")
