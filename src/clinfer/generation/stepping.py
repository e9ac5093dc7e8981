"""Runs of a decoder, from chats' caches to their next. A cache never leaves the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.engine.session import InferenceSession
from clinfer.generation.sampling import Sampling
from clinfer.runtime.faults import retrying
from clinfer.tools.decoding import SETTINGS, DecodingLoop


@dataclass(frozen=True)
class Cache:
    """What the model has made of some tokens. No later run changes it."""

    length: int
    held: Any


@dataclass(frozen=True)
class Part:
    """One chat's share of a step."""

    cache: Cache
    tokens: Sequence[int]  # none, if it is the one that the step before is drawing
    sampling: Sampling | None = None  # if the next is to be drawn
    dice: int = 0
    place_before: int = 0  # in the step before


@dataclass(frozen=True)
class Flight:
    """A step that has been started."""

    caches: Sequence[Cache]
    land: Callable[[], Sequence[int]]  # waits for each part's token, which is -1 if its scores aren't finite
    on_device: Sequence[Any] = ()  # the tokens and their scores


class Stepper(ABC):
    """For a model from `input_ids` and `past_key_values.*` to `logits` and `present.*`."""

    most_chats = 1  # in a step, each with one token
    looks_ahead = False  # a step may start before the one before it has landed
    empty: Cache

    def __init__(self, session: InferenceSession, loop: DecodingLoop) -> None:
        self.session, self.loop = session, loop

    @abstractmethod
    def bytes_for(self, tokens: int) -> int: ...

    @abstractmethod
    def tokens_within(self, nbytes: int) -> int: ...

    @abstractmethod
    def start(self, parts: Sequence[Part], before: Flight | None = None) -> Flight: ...

    def warm_up(self) -> None:
        """A length of 0 or 1 may need a plan of its own, which no chat should wait for."""
        several = [0] if self.loop.takes_one_token else [0, 0, 0]
        for first in (several, [0]):
            cache = retrying(self._read, self.empty, first)
            for second in ([0], [0] if self.loop.has_two_branches else several):
                retrying(self._read, cache, second)
        self.session.warm_up()

    def _read(self, cache: Cache, tokens: Sequence[int]) -> Cache:
        flight = self.start([Part(cache, tokens)])
        flight.land()
        return flight.caches[0]


class CopyingStepper(Stepper):
    """Serves any such model, one chat at a time, with the session's own runs."""

    def __init__(self, session: InferenceSession, loop: DecodingLoop) -> None:
        super().__init__(session, loop)
        arrays = loop.empty_cache(1).values()
        self.empty = Cache(0, loop.empty_cache(1))
        self._fixed_bytes = sum(array.nbytes for array in arrays)  # of recurrent layers
        self._token_bytes = sum(
            array.itemsize * int(np.prod([size or 1 for size in array.shape]))
            for array in arrays
            if not array.size
        )

    def bytes_for(self, tokens: int) -> int:
        return self._fixed_bytes + tokens * self._token_bytes

    def tokens_within(self, nbytes: int) -> int:
        return max(0, nbytes - self._fixed_bytes) // self._token_bytes

    def start(self, parts: Sequence[Part], before: Flight | None = None) -> Flight:
        (part,), presents, logits = parts, self.loop.presents, self.loop.logits
        wanted = [*presents.values(), *[logits] * bool(part.sampling)]
        inputs = self.loop.step_inputs(np.array([part.tokens]), part.cache.length) | part.cache.held
        outputs = step_on_device(self.session, wanted, inputs, set(presents.values()))
        arrays: Mapping[str, Any] = {past: outputs[present] for past, present in presents.items()}
        token = 0
        if part.sampling:
            scores = outputs[logits].reshape(-1, outputs[logits].shape[-1])[-1]
            token = part.sampling.pick(scores, np.random.default_rng(part.dice))
        return Flight([Cache(part.cache.length + len(part.tokens), arrays)], lambda: [token])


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
