"""The process of one side. Its load is made here too, so no message lies on the timed path."""

import gc
import importlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from clinfer.assess.bench.backends.base import Backend, Configuration, Missing
from clinfer.assess.bench.decoding import decode
from clinfer.assess.bench.load import Measurement, RequestFailed, Schedule, run_load
from clinfer.assess.bench.model import ModelFacts
from clinfer.child import connect_to_parent
from clinfer.errors import ClinferError
from clinfer.tools.tensors import Shape, Tensors

_CHECKED_TOKENS = 3


class OpenSide:
    def open(
        self,
        configuration: Configuration,
        model: ModelFacts,
        shapes: Mapping[str, Shape],
        samples: Sequence[Tensors],
        tokens: int | None,
    ) -> dict[str, Any]:
        module = importlib.import_module(f"clinfer.assess.bench.backends.{configuration.backend}")
        self._backend: Backend = module.Runner(configuration, model, shapes)
        self._model, self._samples, self._tokens = model, samples, tokens
        return {"api": self._backend.api, "device": self._backend.device, "version": self._backend.version}

    def outputs(self, numbers: Sequence[int]) -> list[Tensors]:
        if self._tokens:
            prompts = [self._samples[number]["input_ids"] for number in numbers]
            steps = min(self._tokens, _CHECKED_TOKENS)
            return [decode(self._backend.step, self._model, prompt, steps, forced=True) for prompt in prompts]
        return [self._send(number) for number in numbers]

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
            decode(remember, self._model, self._samples[number]["input_ids"], self._tokens)
        return self._backend.profile(*last_step)  # type: ignore[attr-defined]

    def _send(self, number: int) -> Tensors:
        if self._tokens:
            return decode(self._backend.step, self._model, self._samples[number]["input_ids"], self._tokens)
        return self._backend.run(self._samples[number])


def main() -> None:
    channel, side = connect_to_parent(), OpenSide()
    while True:
        try:
            method, arguments = channel.receive()
        except (EOFError, ConnectionError):
            return
        try:
            channel.send(("ok", getattr(side, method)(*arguments)))
        except Exception as error:
            worded = isinstance(error, ClinferError | RequestFailed | TimeoutError)
            message = str(error) if worded else f"{type(error).__name__}: {error}"
            channel.send(("missing" if isinstance(error, Missing) else "failed", message[:2000]))


if __name__ == "__main__":
    main()
