"""A chat template is a program that comes with the model, so it runs in a sandbox.

Jinja's sandbox keeps it from Python's objects, and a process of its own bounds its time and memory.
"""

import contextlib
import functools
import json
import re
import resource
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from clinfer.child import Crashed, Isolated
from clinfer.errors import ClinferError

Message = Mapping[str, str]

_TRAINING_MARK = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_SECONDS = 5.0
_MOST_BYTES = 1 << 30


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, dict(special_tokens)
        self._process, self._in_use = Isolated(), threading.Lock()
        weakref.finalize(self, self._process.__exit__)

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, with the opening of the next answer."""
        try:
            with self._in_use:
                text, failure = self._process.call(
                    _render, self._source, self._special_tokens, messages, seconds=_SECONDS
                )
        except Crashed as error:
            text, failure = "", f"it {error}"
        if failure:
            raise ClinferError(f"The model's chat template fails: {failure:.500}")
        return text


def _render(source: str, special_tokens: dict[str, str], messages: Sequence[Message]) -> tuple[str, str]:
    """The text, or why there is none. To raise that would cost a new process."""
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    try:
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        return _compiled(source).render(special_tokens | variables), ""
    except Exception as error:  # a template can raise whatever Python's operators do
        return "", str(error) or type(error).__name__


@functools.cache
def _compiled(source: str) -> Any:
    """With the helpers that transformers gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    return environment.from_string(_TRAINING_MARK.sub(r"\1with\2", source))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
