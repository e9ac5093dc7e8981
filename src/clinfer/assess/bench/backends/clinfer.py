"""Our own engine."""

import functools
import statistics
import time
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import clinfer
from clinfer.assess.bench.backends.base import Backend, Configuration
from clinfer.assess.bench.causes import Profile
from clinfer.assess.bench.model import ModelFacts
from clinfer.engine.session import WarmSession
from clinfer.engine.trial.run import after_trial
from clinfer.errors import ClinferError
from clinfer.generation.paging import open_stepper
from clinfer.generation.scheduler import Request, Scheduler
from clinfer.generation.stepping import step_on_device
from clinfer.tools.inspection import inspect_session
from clinfer.tools.tensors import Shape, Tensors

_TRANSFER_TRIALS = 9


class Runner(Backend):
    api = "opencl"
    version = clinfer.__version__

    def __init__(self, configuration: Configuration, model: ModelFacts, shapes: Mapping[str, Shape]) -> None:
        self._device = device = after_trial(configuration.target or "auto")
        self._session = WarmSession(
            model.path, device=device, precision=configuration.precision, shapes=shapes or None
        )
        self._outputs, self._heads = model.outputs, model.heads
        self.device = {
            "name": device.name,
            "kind": device.kind,
            "driver": f"{device.platform} {device.driver}",
        }

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))

    def step(self, inputs: dict[str, Any], carried: Collection[str]) -> dict[str, Any]:
        return step_on_device(self._session, self._outputs, inputs, carried)

    def generate(self, prompts: np.ndarray, tokens: int) -> list[list[int]]:
        """As the server does, with a chat for each row. None stops early, or reuses another's cache."""
        scheduler = self._scheduler
        if prompts.shape[1] + tokens > scheduler.context:
            raise ClinferError(f"The device has room for {scheduler.context:,} tokens. Ask for fewer.")
        chats = [scheduler.submit(Request(tuple(row), tokens)) for row in prompts.tolist()]
        return [list(scheduler.tokens(chat)) for chat in chats]

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(open_stepper(self._session, self._heads))

    def profile(self, inputs: dict[str, Any], carried: Collection[str]) -> Profile:
        inspection = inspect_session(self._session, inputs)
        trials = [self._time_transfers(inputs, carried) for _ in range(_TRANSFER_TRIALS)]
        return Profile(
            self._device,
            list(inspection.kernels),
            transfer_seconds=statistics.median(seconds for seconds, _ in trials),
            transfer_bytes=trials[0][1],
            host_seconds=sum(crossing.seconds for crossing in inspection.crossings),
            fallback_nodes=list(self._session.stats.fallback_nodes),
        )

    def _time_transfers(self, inputs: dict[str, Any], carried: Collection[str]) -> tuple[float, int]:
        on_host = {name: array for name, array in inputs.items() if isinstance(array, np.ndarray)}
        started = time.perf_counter()
        on_device = inputs | {name: self._session.to_device(array) for name, array in on_host.items()}
        self._session.synchronize()
        uploaded = time.perf_counter()
        outputs = self._session.run_on_device(
            [name for name in self._outputs if name not in carried], on_device
        )
        self._session.synchronize()
        computed = time.perf_counter()
        arrays = [*on_host.values(), *(output.numpy() for output in outputs)]
        return uploaded - started + time.perf_counter() - computed, sum(array.nbytes for array in arrays)
