"""The process of one side. Its load is made here too, so no message lies on the timed path."""

import gc
import importlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.assess.bench.backends.base import Backend, Configuration
from clinfer.assess.bench.load import Measurement, Schedule, run_load
from clinfer.assess.bench.model import ModelFacts
from clinfer.tools.decoding import DecodingLoop, Step
from clinfer.tools.tensors import Shape, Tensors

_CHECKED_TOKENS = 3


class OpenSide:
    def __init__(
        self,
        configuration: Configuration,
        model: ModelFacts,
        shapes: Mapping[str, Shape],
        samples: Sequence[Tensors],
        tokens: int | None,
    ) -> None:
        module = importlib.import_module(f"clinfer.assess.bench.backends.{configuration.backend}")
        self._backend: Backend = module.Runner(configuration, model, shapes)
        self._samples, self._tokens = samples, tokens
        self._loop = DecodingLoop(model.inputs, model.outputs, model.heads) if tokens else None

    def facts(self) -> dict[str, Any]:
        return {"api": self._backend.api, "device": self._backend.device, "version": self._backend.version}

    def outputs(self, numbers: Sequence[int]) -> list[Tensors]:
        if self._tokens:
            steps = min(self._tokens, _CHECKED_TOKENS)
            return [self._decode(self._backend.step, number, steps, forced=True) for number in numbers]
        return [self._backend.run(self._samples[number]) for number in numbers]

    def warm_up(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._send(number)
        gc.collect()
        gc.freeze()  # or a full collection of what the libraries imported would show in some side's p99

    def load(self, schedule: Schedule) -> Measurement:
        lanes = self._backend.lanes
        return run_load(self._send, schedule, schedule.concurrency or lanes if lanes > 1 else 1)

    def profile(self, number: int) -> Any:
        """For a generative model, of its last step."""
        last_step: list[Any] = [self._samples[number], ()]

        def remember(inputs: dict[str, Any], carried: Collection[str]) -> dict[str, Any]:
            last_step[:] = inputs, carried
            return self._backend.step(inputs, carried)

        if self._tokens:
            self._decode(remember, number, self._tokens)
        return self._backend.profile(*last_step)  # type: ignore[attr-defined]

    def _send(self, number: int) -> object:
        if self._tokens:
            if self._loop and self._loop.presents and hasattr(self._backend, "generate"):
                return self._backend.generate(np.atleast_2d(self._samples[number]["input_ids"]), self._tokens)
            return self._decode(self._backend.step, number, self._tokens)
        return self._backend.run(self._samples[number])

    def _decode(self, step: Step, number: int, tokens: int, *, forced: bool = False) -> Tensors:
        """Greedily, and the same on every side. The scores of each new token when `forced`, else the last's.

        `forced` feeds the prompt's own tokens back, so sides that break a tie differently stay comparable.
        """
        assert self._loop is not None
        prompt = np.atleast_2d(self._samples[number]["input_ids"])
        columns = itertools.cycle(prompt.T)
        steps = self._loop.run(step, prompt, lambda scores: next(columns) if forced else scores.argmax(-1))
        kept = itertools.islice(steps, 0 if forced else tokens - 1, tokens)
        return {"logits": np.stack([scores for scores, _ in kept], axis=1)}
