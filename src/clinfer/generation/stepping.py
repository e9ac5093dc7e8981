"""One run of a decoder, from a chat's cache to its next. The cache never leaves the device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.runtime.faults import retrying
from clinfer.tools.decoding import ADVICE, SETTINGS, DecodingLoop
from clinfer.tools.tensors import describe


@dataclass(frozen=True)
class Cache:
    """What the model has made of some tokens. No later run changes it."""

    arrays: Mapping[str, Any]
    length: int


class Stepper:
    """A model from `input_ids` and `past_key_values.*` to `logits` and `present.*`."""

    def __init__(self, session: InferenceSession, heads: tuple[int, int] | None = None) -> None:
        """`heads` is how many the cache has and the size of each, for an export that leaves them open."""
        self.session = session
        outputs = [item.name for item in session.get_outputs()]
        self.loop = DecodingLoop(describe(session.get_inputs()), outputs, heads)
        if not self.loop.presents:
            raise ClinferError(f"The model has no input 'past_key_values.*'. {ADVICE}")
        self.empty = Cache(self.loop.empty_cache(1), 0)
        shapes = [(array.shape, array.itemsize) for array in self.empty.arrays.values()]
        self._fixed_bytes = sum(array.nbytes for array in self.empty.arrays.values())  # of recurrent layers
        self._token_bytes = sum(
            item * int(np.prod([size or 1 for size in shape])) for shape, item in shapes if 0 in shape
        )

    def bytes_for(self, tokens: int) -> int:
        return self._fixed_bytes + tokens * self._token_bytes

    def tokens_within(self, nbytes: int) -> int:
        return max(0, nbytes - self._fixed_bytes) // self._token_bytes

    def warm_up(self) -> None:
        """A length of 0 or 1 may need a plan of its own, which no chat should wait for."""
        several = [0] if self.loop.takes_one_token else [0, 0, 0]
        for first in (several, [0]):
            cache, _ = self.step(self.empty, first, scored=False)
            for second in ([0], [0] if self.loop.has_two_branches else several):
                self.step(cache, second, scored=False)

    def inputs(self, cache: Cache, tokens: Sequence[int]) -> dict[str, Any]:
        return {**self.loop.step_inputs(np.array([tokens]), cache.length), **cache.arrays}

    def step(self, cache: Cache, tokens: Sequence[int], *, scored: bool) -> tuple[Cache, np.ndarray | None]:
        """The cache after these tokens and, if `scored`, the scores of the next."""
        presents, logits = self.loop.presents, self.loop.logits
        wanted = [*presents.values(), logits] if scored else [*presents.values()]
        outputs = step_on_device(self.session, wanted, self.inputs(cache, tokens), set(presents.values()))
        arrays = {past: outputs[present] for past, present in presents.items()}
        scores = outputs[logits].reshape(-1, outputs[logits].shape[-1])[-1] if scored else None
        return Cache(arrays, cache.length + len(tokens)), scores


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
        if all(name in carried for name in wanted):
            session.synchronize()  # no read will tell of a failure
        return {name: array if name in carried else array.numpy() for name, array in outputs}

    return retrying(attempt)
