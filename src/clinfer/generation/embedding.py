"""One vector for a text, from an encoder's vector for each token, as sentence-transformers' files say."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from clinfer.errors import ClinferError
from clinfer.files import read_json
from clinfer.generation.scheduler import PromptTooLong
from clinfer.generation.settings import settings_in, whole
from clinfer.generation.vocabulary import Vocabulary
from clinfer.models.folders import Finder, section
from clinfer.tools.tensors import Tensors, TensorSpec

# Each mode's flag in older files, and what it makes of one text's rows. Several are joined in this order.
_MODES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "cls": ("cls_token", lambda rows: rows[0]),
    "max": ("max_tokens", lambda rows: rows.max(0)),
    "mean": ("mean_tokens", lambda rows: rows.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows: rows.sum(0) / np.sqrt(len(rows))),
    "weightedmean": ("weightedmean_tokens", lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1))),
    "lasttoken": ("lasttoken", lambda rows: rows[-1]),
}
_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_POOLED = "sentence_embedding"
_OUTPUTS = (_POOLED, "token_embeddings", "last_hidden_state")
_PADDED_TO = 16  # tokens, so that texts of like length share a batch
_TOKENS_IN_A_BATCH = 4096
_USUAL_CONTEXT = 512


def is_encoder(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
    names = {spec.name for spec in inputs if len(spec.shape) == 2}
    takes_text = "input_ids" in names and len(names) == len(inputs) and names <= _INPUTS
    return takes_text and any(spec.name in _OUTPUTS for spec in outputs)


class Embedder:
    """What comes before and after the runs of a text encoder."""

    def __init__(
        self, vocabulary: Vocabulary, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> None:
        self._vocabulary, self._inputs, find = (
            vocabulary,
            {spec.name: spec for spec in inputs},
            vocabulary.find,
        )
        self._output = next(name for name in _OUTPUTS if name in {spec.name for spec in outputs})
        own = settings_in(find, "sentence_bert_config.json")
        self._lower_case, self._prefix = own.get("do_lower_case") is True, _default_prompt(find)
        length = self._inputs["input_ids"].shape[1]
        self._fixed_length = length if isinstance(length, int) else None
        stated = whole(own, "max_seq_length") or whole(
            settings_in(find, "tokenizer_config.json"), "model_max_length"
        )
        limits = (stated, vocabulary.architecture.context, self._fixed_length)
        self._context = min(filter(None, limits), default=_USUAL_CONTEXT)
        self._modes, self._normalised, self._skipped = ["mean"], True, 0
        self.description = "pooled by mean and normalised, since no file says how"
        if self._output == _POOLED:
            self._normalised, self.description = False, "pooled by the model"
        elif modules := _modules(find):
            self._follow(modules)

    def encode(self, text: str | Sequence[int]) -> list[int]:
        if isinstance(text, str):
            text = (self._prefix + text).strip()
            tokens = self._vocabulary.encode(text.lower() if self._lower_case else text, self._context)
        else:
            tokens = self._vocabulary.checked(text)
        if len(tokens) > self._context:
            raise PromptTooLong(f"An input has {len(tokens)} tokens, and the model takes {self._context}.")
        if len(tokens) <= self._skipped:
            raise ClinferError("An input has no tokens.")
        if self._fixed_length not in (None, len(tokens)) and "attention_mask" not in self._inputs:
            raise ClinferError(f"The model has no mask, and takes only {self._fixed_length} tokens.")
        return tokens

    def batches(self, texts: Sequence[Sequence[int]], most_rows: int) -> Iterator[tuple[list[int], Tensors]]:
        """The numbers of some texts, and their inputs. Rows that must be alone aren't padded either."""
        by_length: dict[int, list[int]] = {}
        step = _PADDED_TO if most_rows > 1 and "attention_mask" in self._inputs else 1
        for number, tokens in enumerate(texts):
            length = self._fixed_length or min(-(-len(tokens) // step) * step, self._context)
            by_length.setdefault(length, []).append(number)
        for length, numbers in by_length.items():
            rows = max(1, min(most_rows, _TOKENS_IN_A_BATCH // length))
            for start in range(0, len(numbers), rows):
                some = numbers[start : start + rows]
                yield some, self._feeds([texts[number] for number in some], length)

    def vector(self, outputs: Tensors, row: int, tokens: int) -> np.ndarray:
        vector = outputs[self._output][row].astype(np.float64)
        if self._output != _POOLED:
            parts = [
                _MODES[mode][1](vector[self._skipped * (mode != "cls") : tokens]) for mode in self._modes
            ]
            vector = np.concatenate(parts)
        if self._normalised:
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return vector.astype(np.float32)

    def _feeds(self, texts: Sequence[Sequence[int]], length: int) -> Tensors:
        places = np.tile(np.arange(length), (len(texts), 1))
        mask = places < np.array([[len(tokens)] for tokens in texts])
        ids = np.zeros_like(places)
        ids[mask] = np.concatenate(texts)
        values = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids, "position_ids": places}
        return {name: values[name].astype(spec.dtype) for name, spec in self._inputs.items()}

    def _follow(self, modules: dict[str, str]) -> None:
        if unknown := [kind for kind in modules if kind not in ("Transformer", "Pooling", "Normalize")]:
            raise ClinferError(
                f"Its modules.json has a step of the kind {unknown[0]}, which the ONNX file leaves out. "
                f"Export the whole model, with the output '{_POOLED}'."
            )
        name = f"{modules.get('Pooling', '1_Pooling')}/config.json"
        pooling = settings_in(self._vocabulary.find, name)
        flagged = [mode for mode, (flag, _) in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
        named = pooling.get("pooling_mode") or flagged
        self._modes = [*map(str, named if isinstance(named, list) else [named])]
        if not self._modes or not set(self._modes) <= _MODES.keys():
            raise ClinferError(f"Its {name} is missing, or names none of the modes {', '.join(_MODES)}.")
        self._normalised = "Normalize" in modules
        if self._prefix and pooling.get("include_prompt") is False:
            opening = self._vocabulary.tokenizer.encode(self._prefix.strip())
            self._skipped = len(opening) - opening.special_tokens_mask[-1]
        self.description = f"pooled by {', '.join(self._modes)}" + " and normalised" * self._normalised


def _modules(find: Finder) -> dict[str, str]:
    """The folder of each step after the tokenizer, by its kind."""
    if (file := find("modules.json")) is None:
        return {"Pooling": "1_Pooling"} if find("1_Pooling/config.json") else {}
    steps: Any = read_json(file)
    try:
        modules = {step["type"].rpartition(".")[2]: PurePosixPath(step["path"]) for step in steps}
    except (TypeError, KeyError, AttributeError):
        raise ClinferError(f"'{file}' should list steps, each with a type and a path.") from None
    if any(folder.is_absolute() or ".." in folder.parts for folder in modules.values()):
        raise ClinferError(f"'{file}' names a folder outside the model's.")
    return {kind: str(folder) for kind, folder in modules.items()}


def _default_prompt(find: Finder) -> str:
    settings = settings_in(find, "config_sentence_transformers.json")
    return str(section(settings, "prompts").get(str(settings.get("default_prompt_name"))) or "")
