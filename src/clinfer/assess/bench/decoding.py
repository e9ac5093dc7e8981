"""A request to a generative model: greedy decoding of a fixed number of tokens, the same on every side."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from clinfer.assess.bench.model import ModelFacts
from clinfer.errors import ClinferError
from clinfer.tools.tensors import Tensors, TensorSpec

# Runs the model once. The outputs that are named second may stay on the device, to be fed back.
Step = Callable[[dict[str, Any], Collection[str]], dict[str, Any]]

_DEFAULT_TOKENS = 16
_MAX_TOKENS = 100_000
_PAST, _PRESENT = "past_key_values", "present"
_KNOWN_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")


def tokens_to_generate(model: ModelFacts, asked: int | None) -> int | None:
    """A decoder with a key/value cache generates unless told 0. Another model does only if asked."""
    if asked is None:
        return _DEFAULT_TOKENS if _cache_inputs(model) and _is_decoder(model) else None
    if not 0 <= asked <= _MAX_TOKENS:
        raise ClinferError(f"--tokens is {asked}. It must be from 0 to {_MAX_TOKENS:,}.")
    return asked or None


def prompt_inputs(model: ModelFacts) -> list[TensorSpec]:
    if not _is_decoder(model):
        raise ClinferError(
            f"--tokens needs a decoder with the output 'logits', and inputs among {', '.join(_KNOWN_INPUTS)} "
            f"and {_PAST}.*. This model takes {[spec.name for spec in model.inputs]!r:.200}."
        )
    return [spec for spec in model.inputs if spec.name == "input_ids"]


def _cache_inputs(model: ModelFacts) -> list[TensorSpec]:
    return [
        spec
        for spec in model.inputs
        if spec.name.replace(_PAST, _PRESENT) in model.outputs and _PAST in spec.name
    ]


def _is_decoder(model: ModelFacts) -> bool:
    names = {spec.name for spec in model.inputs} - {spec.name for spec in _cache_inputs(model)}
    return "logits" in model.outputs and "input_ids" in names and names <= set(_KNOWN_INPUTS)


def decode(
    step: Step, model: ModelFacts, prompt: np.ndarray, tokens: int, *, forced: bool = False
) -> Tensors:
    """The scores of each new token when `forced`, else those of the last.

    `forced` feeds the prompt's own tokens back, so that sides which break a tie differently stay comparable.
    """
    rows, cache_specs = len(prompt), _cache_inputs(model)
    cache = {spec.name: np.zeros(spec.filled_shape(rows, 0), spec.dtype) for spec in cache_specs}
    present = {name: name.replace(_PAST, _PRESENT) for name in cache}
    plain = [spec for spec in model.inputs if spec.name not in cache]
    fed, seen = prompt, 0
    scores: list[np.ndarray] = []
    for index in range(tokens):
        total = seen + fed.shape[1]
        values = {
            "input_ids": fed,
            "attention_mask": np.ones((rows, total)),
            "position_ids": np.tile(np.arange(seen, total), (rows, 1)),
            "use_cache_branch": np.array([seen > 0]),
        }
        outputs = step(
            {spec.name: values[spec.name].astype(spec.dtype) for spec in plain} | cache, present.values()
        )
        scores = [*(scores if forced else ()), outputs["logits"][:, -1]]
        chosen = prompt[:, index % prompt.shape[1]] if forced else scores[-1].argmax(-1)
        if cache:
            cache = {name: outputs[output] for name, output in present.items()}
            fed, seen = chosen[:, None], total
        else:
            fed = np.concatenate([fed, chosen[:, None]], axis=1)
    return {"logits": np.stack(scores, axis=1)}
