"""The loop that draws tokens from a decoder, on whichever engine runs it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.models.folders import ENCODER_AND_DECODER
from clinfer.runtime import decoding
from clinfer.runtime.signature import Slot
from clinfer.tools.tensors import TensorSpec, describe

# Runs the model once. The outputs that are named second may stay on the device, to be fed back.
Step = Callable[[dict[str, Any], Collection[str]], dict[str, Any]]

SETTINGS = ("use_cache_branch", "num_logits_to_keep", "logits_to_keep")
ADVICE = "Export it for text generation with past keys and values, as Optimum does."
_ROWS = ("input_ids", "attention_mask", "position_ids", "cache_position", "token_type_ids")
_BETWEEN_TWO_PARTS = re.compile(r"encoder|_cross_|^decoder_input_ids$|^(input|audio)_features$")


class DecodingLoop:
    """For a model from `input_ids` to `logits`, and perhaps from `past_key_values.*` to `present.*`."""

    def __init__(
        self, inputs: Sequence[TensorSpec], outputs: Sequence[str], heads: tuple[int, int] | None = None
    ) -> None:
        """`heads` is how many the cache has and the size of each, for an export that leaves them open."""
        self._inputs, self._heads = {spec.name: spec for spec in inputs}, heads
        if parts := [name for name in self._inputs if _BETWEEN_TWO_PARTS.search(name)]:
            raise ClinferError(f"The model takes {parts[0]!r}. {ENCODER_AND_DECODER}")
        if "input_ids" not in self._inputs:
            raise ClinferError(f"The model has no input 'input_ids'. {ADVICE}")
        self.presents = {name: _present_of(name, outputs) for name in self._inputs if name.startswith("past")}
        others = [name for name in outputs if name not in self.presents.values()]
        if "logits" not in others and not (self.presents and len(others) == 1):
            raise ClinferError(f"The model has no output 'logits'. {ADVICE}")
        self.logits = "logits" if "logits" in others else others[0]
        if unknown := sorted(self._inputs.keys() - {*_ROWS, *SETTINGS, *self.presents}):
            raise ClinferError(f"clinfer can't fill the model's input {unknown[0]!r}. {ADVICE}")
        if self.presents and all(past.size for past in self.empty_cache(1).values()):
            raise ClinferError(f"The model's cache has a fixed length, and can't grow. {ADVICE}")
        self.takes_one_token = bool(self.presents) and self._inputs["input_ids"].shape[1:] == (1,)
        # Such an export's branch for a filled cache was traced with one new token, and may mask no others.
        self.has_two_branches = "use_cache_branch" in self._inputs

    def run(
        self, step: Step, prompt: np.ndarray, choose: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The scores of each row's next token, and what `choose` makes of them, for as long as is asked."""
        cache, waiting, seen = self.empty_cache(len(prompt)), prompt, 0
        while True:
            fresh = waiting[:, :1] if self.takes_one_token else waiting
            outputs = step(self.step_inputs(fresh, seen) | cache, self.presents.values())
            cache = {past: outputs[present] for past, present in self.presents.items()}
            if cache:  # without one, each step reads the whole text again
                waiting, seen = waiting[:, fresh.shape[1] :], seen + fresh.shape[1]
            if not cache or not waiting.size:
                logits = outputs[self.logits]
                scores = logits.reshape(len(prompt), -1, logits.shape[-1])[:, -1]
                chosen = choose(scores)
                waiting = np.concatenate([waiting, chosen[:, None]], axis=1)
                yield scores, chosen

    def step_inputs(self, fresh: np.ndarray, seen: int) -> dict[str, Any]:
        rows, total = len(fresh), seen + fresh.shape[1]
        places = np.tile(np.arange(seen, total), (rows, 1))
        values = (fresh, np.ones((rows, total)), places, places, np.zeros(fresh.shape))
        feeds = {
            name: (value[0] if len(spec.shape) == 1 else value).astype(spec.dtype)
            for name, value in zip(_ROWS, values, strict=True)
            if (spec := self._inputs.get(name))
        }
        return feeds | {
            name: np.full([1] * len(spec.shape), seen > 0 if name == "use_cache_branch" else 1, spec.dtype)
            for name in SETTINGS
            if (spec := self._inputs.get(name))
        }

    def steps(self) -> list[decoding.Step]:
        """The plans for a prompt and for a batch of tokens, unless the export has no use for them."""
        pasts = {name: array.shape for name, array in self.empty_cache(1).items()}
        if (
            self.takes_one_token
            or self.has_two_branches
            or not all(shape.count(0) == 1 for shape in pasts.values())
        ):
            return []
        roles: dict[str, decoding.Role] = dict(
            zip(_ROWS, ("tokens", "ones", "positions", "positions", "zeros"), strict=True)
        )
        inputs: list[tuple[decoding.Role, Slot]] = []
        for name, spec in self._inputs.items():
            role = "past" if name in pasts else roles.get(name, "setting")
            shape: list[int | str] = [size or "seen" for size in pasts.get(name, [1] * len(spec.shape))]
            if name in roles:
                shape[-1:] = ["total" if role == "ones" else "fresh"]
            inputs.append((role, Slot(name, np.dtype(spec.dtype).name, tuple(shape))))
        outputs = self.logits, *self.presents.values()
        return (
            [decoding.Step(is_batch, tuple(inputs), outputs) for is_batch in (False, True)] if pasts else []
        )

    def empty_cache(self, rows: int) -> dict[str, Any]:
        batch = next(iter(self._inputs["input_ids"].shape), None)
        pasts = [self._inputs[name] for name in self.presents]
        return {
            past.name: np.zeros(_empty_shape(past, batch, rows, self._heads), past.dtype) for past in pasts
        }


def loop_of(session: InferenceSession, heads: tuple[int, int] | None = None) -> DecodingLoop:
    return DecodingLoop(describe(session.get_inputs()), [item.name for item in session.get_outputs()], heads)


def _present_of(past: str, outputs: Sequence[str]) -> str:
    """Exporters agree on little but that the two names end alike: past_key_values.0.key, present.0.key."""

    def ending(name: str) -> list[str]:
        return re.findall(r"[^\W_]+", re.sub(r"^(past|present)(_key_values)?", "", name))

    for name in outputs:
        if name.startswith("present") and ending(name) == ending(past):
            return name
    raise ClinferError(f"The model has no output present.* for its input {past!r}. {ADVICE}")


def _empty_shape(past: TensorSpec, batch: object, rows: int, heads: tuple[int, int] | None) -> list[int]:
    """A length of 0. The state of a recurrent layer has no length."""
    shape = list(past.shape)
    if isinstance(batch, str) and batch in shape:
        shape[shape.index(batch)] = rows
    elif shape and not isinstance(shape[0], int):
        shape[0] = rows
    if heads and len(shape) == 4 and sum(not isinstance(size, int) for size in shape) > 1:
        for axis, size in zip((1, 3), heads, strict=True):
            shape[axis] = shape[axis] if isinstance(shape[axis], int) else size
    if sum(not isinstance(size, int) for size in shape) > 1:
        raise ClinferError(
            f"The input {past.name!r} leaves more than its batch and its length open: {list(past.shape)}. "
            "Put the model's config.json beside its tokenizer."
        )
    return [size if isinstance(size, int) else 0 for size in shape]
