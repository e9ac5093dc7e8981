"""Mend names and notes that aren't UTF-8, as exporters on other locales write them."""

from typing import Any


class NotText(Exception):
    """protobuf handed over bytes where the format has a string."""


def check_text(*texts: str | bytes) -> None:
    if any(isinstance(text, bytes) for text in texts):
        raise NotText


def mend_text(message: Any) -> None:
    """Spell each stray byte as an escape, so that names that were equal stay equal."""
    for field, value in message.ListFields():
        is_list = hasattr(value, "extend")
        if field.message_type is not None:
            for child in value if is_list else [value]:
                mend_text(child)
        elif field.type == field.TYPE_STRING and is_list:
            value[:] = [_decoded(text) for text in value]
        elif field.type == field.TYPE_STRING:
            setattr(message, field.name, _decoded(value))


def _decoded(text: str | bytes) -> str:
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text
