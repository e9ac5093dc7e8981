"""The requests of OpenAI's API. A parameter is honoured, or asks for nothing, or is refused by name."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from clinfer.errors import ClinferError
from clinfer.generation.sampling import Sampling

CHAT, COMPLETION, EMBEDDING = "chat/completions", "completions", "embeddings"

_Count = Annotated[int, Meta(ge=1)]
_Label = Annotated[str, Meta(max_length=1024)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Tokens = Annotated[list[Annotated[int, Meta(ge=0, lt=1 << 31)]], Meta(min_length=1)]
_MOST_STOPS = 16
_MOST_INPUTS = 2048
_MOST_MESSAGES = 16384
_MOST_TOKENS = 1 << 21  # given as numbers
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

# The values with which a parameter that isn't implemented changes nothing.
_Neutral = dict[str, tuple[object, ...]]
_NEUTRAL_IN_BOTH: _Neutral = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
}
_NEUTRAL: dict[str, _Neutral] = {
    CHAT: {
        **_NEUTRAL_IN_BOTH,
        "top_logprobs": (0,),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    },
    COMPLETION: {**_NEUTRAL_IN_BOTH, "best_of": (1,), "echo": (False,), "suffix": ("",)},
    EMBEDDING: {},
}


class BadParameter(ClinferError):
    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param, self.code = param, code


@dataclass(frozen=True)
class Writing:
    messages: list[dict[str, str]] | None
    prompt: str | list[int]  # if there are no messages
    max_tokens: int | None
    sampling: Sampling
    stops: list[str]
    stream: bool
    stream_usage: bool
    client: tuple[str | None, ...]  # what it calls itself


@dataclass(frozen=True)
class Embedding:
    inputs: list[str | list[int]]
    as_base64: bool
    dimensions: int | None


class _Fields:
    """A JSON object, whose fields are taken one by one. Null is as good as absent."""

    def __init__(self, content: object, path: str = "") -> None:
        if not isinstance(content, dict):
            raise BadParameter(f"{path or 'The body'} must be a JSON object.", path or None)
        self._left = {name: value for name, value in content.items() if value is not None}
        self._prefix = path and f"{path}."

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._left:
            return default
        return _converted(self._left.pop(name), kind, self._prefix + name)

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            path = self._prefix + name
            raise BadParameter(f"'{path}' is required.", path, "missing_required_parameter")
        return self.take(name, kind)

    def refuse_the_rest(self, neutral: _Neutral) -> None:
        for name, value in self._left.items():
            allowed, path = neutral.get(name, ()), f"{self._prefix}{name:.100}"
            # To Python 0 is False, but a completion's logprobs=0 asks for the chosen tokens'.
            if not any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in allowed):
                advice = f", or give {' or '.join(map(json.dumps, allowed))}" if allowed else ""
                message = f"This server doesn't support '{path}'. Leave it out{advice}."
                raise BadParameter(message, path, "unsupported_parameter")


def read_request(endpoint: str, body: bytes) -> tuple[str, Writing | Embedding | BadParameter]:
    """The model's name, and the request. A mistake in it is returned, so as to be counted for that model."""
    try:
        fields = _Fields(msgspec.json.decode(body))
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"The body is not valid JSON: {error}") from None
    model = fields.require("model", _Label)
    try:
        request = _embedding(fields) if endpoint == EMBEDDING else _writing(fields, is_chat=endpoint == CHAT)
        fields.refuse_the_rest(_NEUTRAL[endpoint])
    except BadParameter as mistake:
        return model, mistake
    return model, request


def _writing(fields: _Fields, *, is_chat: bool) -> Writing:
    limit = fields.take("max_tokens", _Count, None if is_chat else 16)
    messages, prompts = None, [""]
    if is_chat:
        listed = fields.require("messages", Annotated[list, Meta(min_length=1, max_length=_MOST_MESSAGES)])
        messages = [_message(one, f"messages[{number}]") for number, one in enumerate(listed)]
        if (newer := fields.take("max_completion_tokens", _Count, limit)) != limit and limit:
            raise BadParameter("'max_tokens' and 'max_completion_tokens' differ. Give one.", "max_tokens")
        limit = newer
    elif len(prompts := _texts(fields, "prompt")) > 1:  # type: ignore[assignment]
        message = "This server takes one 'prompt' at a time. Send a request for each."
        raise BadParameter(message, "prompt", "unsupported_parameter")
    stops = fields.take("stop", _Stop | Annotated[list[_Stop], Meta(max_length=_MOST_STOPS)], [])
    options = _Fields(fields.take("stream_options", dict, {}), "stream_options")
    stream_usage = options.take("include_usage", bool, False)
    options.refuse_the_rest({"include_obfuscation": (False,)})
    return Writing(
        messages,
        prompts[0],
        limit,
        _sampling(fields),
        [stops] if isinstance(stops, str) else stops,
        fields.take("stream", bool, False),
        stream_usage,
        tuple(fields.take(name, _Label) for name in ("user", "safety_identifier", "prompt_cache_key")),
    )


def _sampling(fields: _Fields) -> Sampling:
    temperature = fields.take("temperature", Annotated[float, Meta(ge=0, le=2)], 1.0)
    top_p = fields.take("top_p", Annotated[float, Meta(ge=0, le=1)], 1.0)
    seed = fields.take("seed", int)
    return Sampling(temperature, top_p, None if seed is None else seed % (1 << 64)) if top_p else Sampling()


def _message(content: object, path: str) -> dict[str, str]:
    fields = _Fields(content, path)
    if (role := fields.require("role", str)) not in _ROLES:
        message = f"This server doesn't support the role {role!r:.40} of '{path}'. Use {', '.join(_ROLES)}."
        raise BadParameter(message, f"{path}.role", "unsupported_value")
    text, name = fields.take("content", str | list), fields.take("name", _Label)
    fields.refuse_the_rest({"tool_calls": ([],), "annotations": ([],)})
    if text is None:
        fields.require("content", str)
    if isinstance(text, list):
        text = "\n".join(_text_of(part, f"{path}.content[{number}]") for number, part in enumerate(text))
    return {"role": _ROLES[role], "content": text} | ({"name": name} if name else {})


def _text_of(part: object, path: str) -> str:
    fields = _Fields(part, path)
    if (kind := fields.require("type", str)) != "text":
        raise BadParameter(
            f"This server takes only text, and '{path}' is {kind!r:.40}.", path, "unsupported_value"
        )
    text = fields.require("text", str)
    fields.refuse_the_rest({})
    return text


def _embedding(fields: _Fields) -> Embedding:
    inputs = _texts(fields, "input")
    if "" in inputs:
        raise BadParameter("An 'input' is an empty string.", "input")
    fields.take("user", _Label)
    form = fields.take("encoding_format", Literal["float", "base64"])
    return Embedding(inputs, form == "base64", fields.take("dimensions", _Count))


def _texts(fields: _Fields, name: str) -> list[str | list[int]]:
    """Given as a string, a list of tokens, or a list of either."""
    given = fields.require(name, str | Annotated[list, Meta(min_length=1)])
    listed = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    texts = _converted(listed, Annotated[list[str | _Tokens], Meta(max_length=_MOST_INPUTS)], name)
    if sum(len(text) for text in texts if isinstance(text, list)) > _MOST_TOKENS:
        raise BadParameter(f"'{name}' has more than {_MOST_TOKENS:,} tokens.", name)
    return texts


def _converted(value: object, kind: Any, path: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadParameter(f"'{path}' is not valid: {error!s:.200}.", path) from None
