"""A model's tokenizer, chat template and stop tokens, from the files that are published beside it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.errors import ClinferError, import_extra
from clinfer.files import read_json_object, read_text
from clinfer.generation.scheduler import PromptTooLong
from clinfer.generation.settings import Architecture, read_architecture, settings_in
from clinfer.models.chat_template import ChatTemplate, Message
from clinfer.models.folders import Finder, files_beside

_LARGEST_TOKENIZER = 256 << 20
_BREAK = "\ufdd0"  # one of Unicode's noncharacters, which are for a program's own use


class NoTokenizer(ClinferError):
    pass


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    stops: frozenset[int]
    stop_strings: tuple[str, ...]
    template: ChatTemplate | None
    architecture: Architecture
    find: Finder  # the model's other files

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.tokenizer.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    def encode(self, text: str, context: int) -> list[int]:
        """Text that surely overflows `context` is refused unread, since reading takes time and memory."""
        self._check_length(len(text), context)
        return _encoded(self.tokenizer, text, framed=True).ids

    def encode_chat(self, messages: Sequence[Message], context: int) -> list[int]:
        """Only the template writes special tokens. In a message, what spells one stays text."""
        if self.template is None:
            raise ClinferError("The model has no chat template, so it takes a prompt and no messages.")
        _check_messages(messages)
        self._check_length(sum(len(message["content"]) for message in messages), context)
        text = self.template.render(
            [{key: self._broken(item) for key, item in one.items()} for one in messages]
        )
        self._check_length(len(text), context)
        encoding = _encoded(self.tokenizer, text)
        return self._mended(text, encoding) if _BREAK in text else encoding.ids

    def checked(self, tokens: Sequence[int]) -> list[int]:
        if unknown := [token for token in set(tokens) if self.tokenizer.id_to_token(token) is None]:
            raise ClinferError(f"The model's tokenizer has no token {min(unknown)}. Send text instead.")
        return list(tokens)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()), default=1)

    @functools.cached_property
    def _special_openings(self) -> re.Pattern[str]:
        spelled = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in self.special_tokens)
        return re.compile("|".join(spelled) or "(?!)")

    @functools.cached_property
    def _without_special_tokens(self) -> Any:
        tokenizer = type(self.tokenizer).from_str(self.tokenizer.to_str())
        tokenizer.encode_special_tokens = True  # which means: as any other text
        return tokenizer

    def _check_length(self, characters: int, context: int) -> None:
        if characters > context * self._longest_token:
            raise PromptTooLong(
                f"The text has {characters:,} characters, and the context holds {context} tokens."
            )

    def _broken(self, item: Any) -> Any:
        return self._special_openings.sub(rf"\g<0>{_BREAK}", item) if isinstance(item, str) else item

    def _mended(self, text: str, encoding: Any) -> list[int]:
        """Each stretch between special tokens that has a break is encoded again, without it."""
        special, numbers, offsets = set(self.special_tokens.values()), encoding.ids, encoding.offsets
        marks = [(place, *offsets[place]) for place, number in enumerate(numbers) if number in special]
        tokens: list[int] = []
        first = start = 0
        for place, begin, end in [*marks, (len(numbers), len(text), len(text))]:
            if _BREAK in (stretch := text[start:begin]):
                tokens += _encoded(self._without_special_tokens, stretch.replace(_BREAK, "")).ids
            else:
                tokens += numbers[first:place]
            tokens += numbers[place : place + 1]
            first, start = place + 1, end
        return tokens


def _encoded(tokenizer: Any, text: str, *, framed: bool = False) -> Any:
    """As a batch, which lets other threads run meanwhile. A lone surrogate becomes a question mark."""
    return tokenizer.encode_batch([text.encode(errors="replace").decode()], add_special_tokens=framed)[0]


def _check_messages(messages: object) -> None:
    if not isinstance(messages, Sequence) or not messages:
        raise ClinferError("Give a string, or a list of at least one message.")
    for number, one in enumerate(messages):
        if not (
            isinstance(one, Mapping) and all(isinstance(one.get(key), str) for key in ("role", "content"))
        ):
            raise ClinferError(f"Message {number} must be a dict whose 'role' and 'content' are strings.")


def load_vocabulary(model: str, elsewhere: str | None = None) -> Vocabulary:
    """Each is a folder or a repository (hf://owner/repo), or a file in one. Files `elsewhere` come first."""
    given = files_beside(elsewhere or model)
    if (path := given("tokenizer.json")) is None:
        raise NoTokenizer(
            f"There is no tokenizer.json at or beside '{elsewhere or model}'. "
            "Name a folder or a repository (hf://owner/repo) that has it with --tokenizer."
        )
    tokenizers = import_extra("tokenizers", "hub")
    text = json.dumps(read_json_object(path, _LARGEST_TOKENIZER))
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises a bare Exception
        raise ClinferError(f"'{path}' is no tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    own = files_beside(model) if elsewhere else None
    find: Finder = (lambda name: given(name) or own(name)) if own else given
    names, settings, generation = (
        settings_in(find, f"{name}.json")
        for name in ("special_tokens_map", "tokenizer_config", "generation_config")
    )
    special, architecture = _special_tokens(names) | _special_tokens(settings), read_architecture(find)
    template = read_text(file) if (file := given("chat_template.jinja")) else _template_in(settings)
    return Vocabulary(
        tokenizer,
        *_stops(tokenizer, special, architecture.ends, generation),
        ChatTemplate(template, special) if template else None,
        architecture,
        find,
    )


def _stops(
    tokenizer: Any, special: dict[str, str], ends: Any, generation: dict[str, Any]
) -> tuple[frozenset[int], tuple[str, ...]]:
    """Each may be given by its number or as text."""
    given = [
        *(_listed(generation.get("eos_token_id")) or _listed(ends)),
        *_listed(generation.get("eos_token")),
        *_listed(special.get("eos_token")),
    ]
    # A number in quotes is still a number, though the tokenizer has digits too.
    given = [int(end) if isinstance(end, str) and end.strip().isdecimal() else end for end in given]
    numbers, strings = set(), [*map(str, _listed(generation.get("stop_strings")))]
    for end in given + strings:
        if type(end) is int:
            numbers.add(end)
        elif not isinstance(end, str):
            raise ClinferError(f"The model's settings give {end!r} as a stop token. Give its number or text.")
        elif (number := tokenizer.token_to_id(end)) is not None:
            numbers.add(number)
        else:
            strings.append(end)
    return frozenset(numbers), tuple(dict.fromkeys(strings))


def _listed(setting: Any) -> list[Any]:
    return [item for item in (setting if isinstance(setting, list) else [setting]) if item not in (None, "")]


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: item.get("content") if isinstance(item, dict) else item for key, item in settings.items()}
    return {key: item for key, item in named.items() if key.endswith("_token") and isinstance(item, str)}


def _template_in(settings: dict[str, Any]) -> str | None:
    found = settings.get("chat_template")
    if isinstance(found, list):  # the others are for calling tools, and the like
        usual = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
        found = next(usual, {}).get("template")
    return found if isinstance(found, str) else None
