"""Tokens from a decoder, one at a time. Its cache never leaves the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.errors import ClinferError
from clinfer.session import InferenceSession

_PAST, _PRESENT = "past_key_values.", "present."
_ROWS = ("input_ids", "attention_mask", "position_ids")
_SETTINGS = ("use_cache_branch", "num_logits_to_keep", "logits_to_keep")
_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
    "tensor(bool)": np.bool_,
}
_ADVICE = "Export it for text generation with past keys and values, as Optimum does."


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_p: float = 1.0  # draw among the likeliest tokens that have this share together
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < np.inf and 0 < self.top_p <= 1 and (self.seed or 0) >= 0):
            raise ClinferError(
                "The temperature and the seed must be 0 or more, and top-p above 0 and at most 1."
            )

    def pick(self, logits: np.ndarray, generator: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ClinferError("The model's logits are not finite. If it runs in fp16, try fp32.")
        if not self.temperature:
            return best
        order = np.argsort(-logits, kind="stable")
        with np.errstate(over="ignore"):
            running = np.exp((logits[order].astype(np.float64) - logits[best]) / self.temperature).cumsum()
        total = running[np.searchsorted(running, self.top_p * running[-1])]
        return int(order[np.searchsorted(running, generator.random() * total)])


class Decoder:
    """A model from `input_ids` and `past_key_values.*` to `logits` and `present.*`."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        inputs = {item.name: item for item in session.get_inputs()}
        outputs = {item.name for item in session.get_outputs()}
        self._pasts = {name: item for name, item in inputs.items() if name.startswith(_PAST)}
        self._wanted = ["logits", *(_PRESENT + name.removeprefix(_PAST) for name in self._pasts)]
        missing = [
            name for name in ["input_ids", *self._wanted] if name not in inputs and name not in outputs
        ]
        if missing or not self._pasts:
            raise ClinferError(f"The model has no {(missing or [_PAST + '*'])[0]!r}. {_ADVICE}")
        for name, item in inputs.items():
            if name not in (*_ROWS, *_SETTINGS, *self._pasts) or item.type not in _TYPES:
                raise ClinferError(f"clinfer can't fill the model's input {name!r}, a {item.type}. {_ADVICE}")
        self._types = {name: _TYPES[item.type] for name, item in inputs.items()}
        self._setting_shapes = {name: [1] * len(inputs[name].shape) for name in _SETTINGS if name in inputs}
        self._takes_one_token = inputs["input_ids"].shape[1:] == [1]

    def tokens(self, prompt: Sequence[int], sampling: Sampling | None = None) -> Iterator[int]:
        """The tokens that follow the prompt, for as long as they are asked for."""
        if not len(prompt):
            raise ClinferError("The prompt is empty: the model needs at least one token to go on from.")
        sampling = sampling or Sampling()
        generator = np.random.default_rng(sampling.seed)
        cache = [self.session.to_device(self._empty_past(name)) for name in self._pasts]
        waiting, seen = list(prompt), 0
        while True:
            count = 1 if self._takes_one_token else len(waiting)
            feeds = self._step_inputs(waiting[:count], seen) | dict(zip(self._pasts, cache, strict=True))
            logits, *cache = self.session.run_on_device(self._wanted, feeds)
            waiting, seen = waiting[count:], seen + count
            if not waiting:
                waiting = [sampling.pick(logits.numpy().reshape(-1, logits.shape[-1])[-1], generator)]
                yield waiting[0]

    def _step_inputs(self, fresh: Sequence[int], seen: int) -> dict[str, Any]:
        total = seen + len(fresh)
        rows = dict(zip(_ROWS, (fresh, np.ones(total), np.arange(seen, total)), strict=True))
        settings: dict[str, Any] = {
            name: np.full(shape, seen > 0 if name == "use_cache_branch" else 1, self._types[name])
            for name, shape in self._setting_shapes.items()
        }
        return settings | {
            name: self.session.to_device(np.asarray(row, self._types[name])[None])
            for name, row in rows.items()
            if name in self._types
        }

    def _empty_past(self, name: str) -> np.ndarray:
        """The first axis is the batch, and the one other open axis is the cache's length."""
        rest = list(self._pasts[name].shape or ())[1:]
        if sum(not isinstance(size, int) for size in rest) != 1:
            raise ClinferError(
                f"The input {name!r} should leave only its batch and its length open. {_ADVICE}"
            )
        return np.zeros([1, *(size if isinstance(size, int) else 0 for size in rest)], self._types[name])
