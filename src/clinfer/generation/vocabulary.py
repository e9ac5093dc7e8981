"""A model's tokenizer, chat template and stop tokens, from the files that are published beside it."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from clinfer.errors import ClinferError, import_extra
from clinfer.files import read_json_object, read_text
from clinfer.generation.chat import as_chat
from clinfer.models.hub import fetch_if_present, split_address

Finder = Callable[[str], Path | None]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # bytes, and so tokens
_LARGEST_TOKENIZER = 256 << 20


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    stops: frozenset[int]
    stop_strings: tuple[str, ...]
    template: str | None
    special: dict[str, str]  # bos_token and the like, for the template
    context: int | None  # the most tokens that the model was made for
    heads: tuple[int, int] | None  # how many the cache has, and the size of each

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """As a user's turn in a chat, if that is asked for and the model has a template."""
        prompt = prompt.encode(errors="replace").decode()
        if not (chat and self.template):
            return self.tokenizer.encode(prompt).ids
        return self.tokenizer.encode(
            as_chat(prompt, self.template, self.special), add_special_tokens=False
        ).ids

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Text as it becomes certain: one character may take several tokens.

        `after` is the text that they continue, since some tokenizers drop the space before a first word.
        """
        tails = (list(after[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        seen = next((tail for tail in tails if _BROKEN not in self.tokenizer.decode(tail)), [])
        shown = text = self.tokenizer.decode(seen)
        for token in tokens:
            seen.append(token)
            text = self.tokenizer.decode(seen)
            if len(text) > len(shown) and not text.endswith(_BROKEN):
                yield text[len(shown) :]
                shown = text
        if len(text) > len(shown):
            yield text[len(shown) :]


def load_vocabulary(place: str) -> Vocabulary:
    """`place` is a folder or a repository (hf://owner/repo), or a file in one."""
    find = _on_the_hub(place) if place.startswith("hf://") else _on_disk(Path(place))
    path = find("tokenizer.json")
    if path is None:
        raise ClinferError(
            f"There is no tokenizer.json at or beside '{place}'. "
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
    names, settings, model, generation = (
        read_json_object(file) if (file := find(f"{name}.json")) else {}
        for name in ("special_tokens_map", "tokenizer_config", "config", "generation_config")
    )
    model = model["text_config"] | model if isinstance(model.get("text_config"), dict) else model
    special = _special_tokens(names) | _special_tokens(settings)
    return Vocabulary(
        tokenizer,
        *_stops(tokenizer, special, model, generation),
        read_text(file) if (file := find("chat_template.jinja")) else _template_in(settings),
        special,
        _whole(model, "max_position_embeddings", "n_positions"),
        _heads(model),
    )


def _stops(
    tokenizer: Any, special: dict[str, str], model: dict[str, Any], generation: dict[str, Any]
) -> tuple[frozenset[int], tuple[str, ...]]:
    """Each may be given by its number or as text."""
    given = [
        *(_listed(generation.get("eos_token_id")) or _listed(model.get("eos_token_id"))),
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


def _heads(model: dict[str, Any]) -> tuple[int, int] | None:
    queries, width = _whole(model, "num_attention_heads", "n_head"), _whole(model, "hidden_size", "n_embd")
    if not (queries and width):
        return None
    return _whole(model, "num_key_value_heads") or queries, _whole(model, "head_dim") or width // queries


def _whole(settings: dict[str, Any], *keys: str) -> int | None:
    return next((settings[key] for key in keys if isinstance(settings.get(key), int)), None)


def _on_disk(place: Path) -> Finder:
    """Published models lie in a folder `onnx`, under the one that has the tokenizer."""
    folders = [place] if place.is_dir() else [place.absolute().parent, place.absolute().parent.parent]
    folder = next((item for item in folders if (item / "tokenizer.json").is_file()), folders[0])
    return lambda name: folder / name if (folder / name).is_file() else None


def _on_the_hub(address: str) -> Finder:
    """A repository of several exports has a tokenizer beside each."""
    root, path = split_address(address)
    folder = path.parent if path.suffix else path
    if not fetch_if_present(f"{root}/{folder / 'tokenizer.json'}"):
        folder = PurePosixPath()
    return lambda name: fetch_if_present(f"{root}/{folder / name}")
