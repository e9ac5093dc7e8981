"""Tokens from a decoder, one at a time. Its cache never leaves the device."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.runtime.description import NodeArg
from clinfer.runtime.faults import retrying

_ROWS = ("input_ids", "attention_mask", "position_ids", "cache_position", "token_type_ids")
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

    def __init__(self, session: InferenceSession, heads: tuple[int, int] | None = None) -> None:
        """`heads` is how many the cache has and the size of each, for an export that leaves them open."""
        self.session = session
        inputs = {item.name: item for item in session.get_inputs()}
        outputs = [item.name for item in session.get_outputs()]
        self._pasts = [name for name in inputs if name.startswith("past")]
        if "input_ids" not in inputs or not self._pasts:
            missing = "past_key_values.*" if "input_ids" in inputs else "input_ids"
            raise ClinferError(f"The model has no input {missing!r}. {_ADVICE}")
        presents = [_present_of(name, outputs) for name in self._pasts]
        others = [name for name in outputs if name not in presents]
        if "logits" not in others and len(others) != 1:
            raise ClinferError(f"The model has no output 'logits'. {_ADVICE}")
        self._wanted = ["logits" if "logits" in others else others[0], *presents]
        for name, item in inputs.items():
            if name not in (*_ROWS, *_SETTINGS, *self._pasts) or item.type not in _TYPES:
                raise ClinferError(f"clinfer can't fill the model's input {name!r}, a {item.type}. {_ADVICE}")
        self._types = {name: _TYPES[item.type] for name, item in inputs.items()}
        self._setting_shapes = {name: [1] * len(inputs[name].shape) for name in _SETTINGS if name in inputs}
        batch = next(iter(inputs["input_ids"].shape), None)
        self._empty_shapes = {name: _empty_shape(inputs[name], batch, heads) for name in self._pasts}
        if not any(0 in shape for shape in self._empty_shapes.values()):
            raise ClinferError(f"The model's cache has a fixed length, and can't grow. {_ADVICE}")
        self._is_flat = {name: len(item.shape) == 1 for name, item in inputs.items()}
        self._takes_one_token = inputs["input_ids"].shape[1:] == [1]

    def tokens(self, prompt: Sequence[int], sampling: Sampling | None = None) -> Iterator[int]:
        """The tokens that follow the prompt, for as long as they are asked for."""
        if not len(prompt):
            raise ClinferError("The prompt is empty: the model needs at least one token to go on from.")
        sampling = sampling or Sampling()
        generator = np.random.default_rng(sampling.seed)
        cache = [
            self.session.to_device(np.zeros(shape, self._types[name]))
            for name, shape in self._empty_shapes.items()
        ]
        waiting, seen = list(prompt), 0
        while True:
            count = 1 if self._takes_one_token else len(waiting)
            feeds = self._step_inputs(waiting[:count], seen) | dict(zip(self._pasts, cache, strict=True))
            logits, cache = retrying(self._step, feeds)
            waiting, seen = waiting[count:], seen + count
            if not waiting:
                waiting = [sampling.pick(logits.reshape(-1, logits.shape[-1])[-1], generator)]
                yield waiting[0]

    def _step(self, feeds: dict[str, Any]) -> tuple[np.ndarray, list[Any]]:
        logits, *cache = self.session.run_on_device(self._wanted, feeds)
        return logits.numpy(), cache

    def _step_inputs(self, fresh: Sequence[int], seen: int) -> dict[str, Any]:
        total = seen + len(fresh)
        places = np.arange(seen, total)
        rows = dict(zip(_ROWS, (fresh, np.ones(total), places, places, np.zeros(len(fresh))), strict=True))
        settings: dict[str, Any] = {
            name: np.full(shape, seen > 0 if name == "use_cache_branch" else 1, self._types[name])
            for name, shape in self._setting_shapes.items()
        }
        return settings | {
            name: self.session.to_device(
                np.array(row, self._types[name], ndmin=1 if self._is_flat[name] else 2)
            )
            for name, row in rows.items()
            if name in self._types
        }


def _present_of(past: str, outputs: Sequence[str]) -> str:
    """Exporters agree on little but that the two names end alike: past_key_values.0.key, present.0.key."""

    def ending(name: str) -> list[str]:
        return re.findall(r"[^\W_]+", re.sub(r"^(past|present)(_key_values)?", "", name))

    for name in outputs:
        if name.startswith("present") and ending(name) == ending(past):
            return name
    raise ClinferError(f"The model has no output present.* for its input {past!r}. {_ADVICE}")


def _empty_shape(past: NodeArg, batch: object, heads: tuple[int, int] | None) -> list[int]:
    """A batch of 1 and a length of 0. The state of a recurrent layer has no length."""
    shape = list(past.shape)
    if isinstance(batch, str) and batch in shape:
        shape[shape.index(batch)] = 1
    elif shape and not isinstance(shape[0], int):
        shape[0] = 1
    if heads and len(shape) == 4 and sum(not isinstance(size, int) for size in shape) > 1:
        for axis, size in zip((1, 3), heads, strict=True):
            shape[axis] = shape[axis] if isinstance(shape[axis], int) else size
    if sum(not isinstance(size, int) for size in shape) > 1:
        raise ClinferError(
            f"The input {past.name!r} leaves more than its batch and its length open: {past.shape}. "
            "Put the model's config.json beside its tokenizer."
        )
    return [size if isinstance(size, int) else 0 for size in shape]
