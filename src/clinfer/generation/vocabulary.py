"""A model's tokenizer, chat template and stop tokens, from the files that are published beside it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from clinfer.errors import ClinferError, import_extra

Finder = Callable[[str], Path | None]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    stops: frozenset[int]
    template: str | None
    special: dict[str, str]  # bos_token and the like, for the template
    context: int | None  # the most tokens that the model was made for

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """As a user's turn in a chat, if that is asked for and the model has a template."""
        prompt = prompt.encode(errors="replace").decode()
        if not (chat and self.template):
            return self.tokenizer.encode(prompt).ids
        return self.tokenizer.encode(self._as_chat(prompt, self.template), add_special_tokens=False).ids

    def _as_chat(self, prompt: str, template: str) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes with the model

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        messages = [{"role": "user", "content": prompt}]
        try:
            return environment.from_string(template).render(
                self.special, messages=messages, add_generation_prompt=True, raise_exception=refuse
            )
        except Exception as error:  # a template can raise whatever Python's operators do
            raise ClinferError(
                f"The model's chat template fails: {error}. Use --raw to go without it."
            ) from error

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text as it becomes certain: one character may take several tokens."""
        seen: list[int] = []
        shown = text = ""
        for token in tokens:
            seen.append(token)
            text = self.tokenizer.decode(seen)
            if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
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
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises a bare Exception
        raise ClinferError(f"'{path}' is no tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings, model, generation = (
        _read_json(find(f"{name}config.json")) for name in ("tokenizer_", "", "generation_")
    )
    named = {key: item.get("content") if isinstance(item, dict) else item for key, item in settings.items()}
    special = {key: item for key, item in named.items() if key.endswith("_token") and isinstance(item, str)}
    ends = generation.get("eos_token_id", model.get("eos_token_id"))
    stops = [
        *(ends if isinstance(ends, list) else [ends]),
        tokenizer.token_to_id(special.get("eos_token", "")),
    ]
    template = settings.get("chat_template")
    if not isinstance(template, str):
        file = find("chat_template.jinja")
        template = file.read_text(encoding="utf-8-sig", errors="replace") if file else None
    context = model.get("max_position_embeddings", model.get("n_positions"))
    return Vocabulary(
        tokenizer,
        frozenset(stop for stop in stops if isinstance(stop, int)),
        template,
        special,
        context if isinstance(context, int) else None,
    )


def _read_json(path: Path | None) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path else {}
    except (ValueError, RecursionError) as error:
        raise ClinferError(f"'{path}' is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ClinferError(f"'{path}' should hold a JSON object.")
    return content


def _on_disk(place: Path) -> Finder:
    """Published models lie in a folder `onnx`, under the one that has the tokenizer."""
    folders = [place] if place.is_dir() else [place.absolute().parent, place.absolute().parent.parent]
    folder = next((item for item in folders if (item / "tokenizer.json").is_file()), folders[0])
    return lambda name: folder / name if (folder / name).is_file() else None


def _on_the_hub(address: str) -> Finder:
    parts = re.match(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?", address)
    if parts is None:
        raise ClinferError(f"'{address}' names no repository. Write it as hf://owner/repo.")
    hub = import_extra("huggingface_hub", "hub")

    def find(name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(parts[1], name, revision=parts[2]))
        except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
            if name == "tokenizer.json":
                reason = " ".join(str(error).split())[:300]
                raise ClinferError(
                    f"Can't fetch {name} from '{parts[1]}' on Hugging Face: {reason}"
                ) from error
            return None

    return find
