"""Chat templates, with the helpers that transformers gives them."""

import functools
import json
import re
import time
from collections.abc import Mapping
from typing import NoReturn

from clinfer.errors import ClinferError

_TRAINING_MARK = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def as_chat(prompt: str, template: str, special_tokens: Mapping[str, str]) -> str:
    """The prompt as a user's turn, with the opening of the answer."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes with the model

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
    try:
        return environment.from_string(_TRAINING_MARK.sub(r"\1with\2", template)).render(
            special_tokens,
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_refuse,
            strftime_now=time.strftime,
        )
    except Exception as error:  # a template can raise whatever Python's operators do
        raise ClinferError(
            f"The model's chat template fails: {error}. Use --raw to go without it."
        ) from error


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
