"""Tokens from a decoder, one at a time. Its cache never leaves the device."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.runtime.faults import retrying
from clinfer.tools.decoding import ADVICE, SETTINGS, DecodingLoop
from clinfer.tools.tensors import describe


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
        outputs = [item.name for item in session.get_outputs()]
        self._loop = DecodingLoop(describe(session.get_inputs()), outputs, heads)
        if not self._loop.presents:
            raise ClinferError(f"The model has no input 'past_key_values.*'. {ADVICE}")

    def tokens(self, prompt: Sequence[int], sampling: Sampling | None = None) -> Iterator[int]:
        """The tokens that follow the prompt, for as long as they are asked for."""
        if not len(prompt):
            raise ClinferError("The prompt is empty: the model needs at least one token to go on from.")
        sampling = sampling or Sampling()
        generator = np.random.default_rng(sampling.seed)
        step = functools.partial(
            step_on_device, self.session, [self._loop.logits, *self._loop.presents.values()]
        )

        def choose(scores: np.ndarray) -> np.ndarray:
            return np.array([sampling.pick(scores[0], generator)])

        for _, chosen in self._loop.run(step, np.array([prompt]), choose):
            yield int(chosen[0])


def step_on_device(
    session: InferenceSession, wanted: Sequence[str], inputs: dict[str, Any], carried: Collection[str]
) -> dict[str, Any]:
    """One run, whose `carried` outputs stay on the device. Settings stay on the host, which reads them."""
    feeds = {
        name: session.to_device(value) if isinstance(value, np.ndarray) and name not in SETTINGS else value
        for name, value in inputs.items()
    }

    def attempt() -> dict[str, Any]:
        outputs = zip(wanted, session.run_on_device(wanted, feeds), strict=True)
        return {name: array if name in carried else array.numpy() for name, array in outputs}

    return retrying(attempt)
