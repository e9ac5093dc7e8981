"""The process that holds one model on one device."""

import time

import numpy as np

from clinfer.channel import Channel
from clinfer.device.array import DeviceArray
from clinfer.engine.session import WarmSession, engine_of
from clinfer.engine.trial.run import after_trial
from clinfer.errors import ClinferError
from clinfer.generation.paging import open_stepper
from clinfer.generation.scheduler import Scheduler
from clinfer.models.sources import resolve_source
from clinfer.readable import MB
from clinfer.runtime.faults import retrying
from clinfer.serving.options import ServeOptions
from clinfer.serving.pace import Kind, kind_of
from clinfer.serving.pinning import ModelFiles
from clinfer.serving.worker import Failure, Language, Loaded, Progress, Result, Turn
from clinfer.serving.worker_chats import WorkerChats
from clinfer.tools.decoding import loop_of
from clinfer.tools.tensors import Packed, Tensors, describe, made_up_inputs, pack, unpack

# Tried in turn for the open sizes after the first, until the model takes one.
_TRIAL_LENGTHS = (32, 224, 3, 1, 4096)
_MAX_TRIAL_ELEMENTS = 1 << 22
_SMALL_BYTES = 128 << 10


class LoadedModel:
    def __init__(self, source: str, device: str, options: ServeOptions, language: Language | None) -> None:
        self._options, self._language = options, language
        self._session = WarmSession(
            model := resolve_source(source),
            device=after_trial(device, model),
            precision=options.precision,
            fallback=options.fallback,
            shapes=options.shapes,
        )
        self._engine = engine_of(self._session)
        self._inputs = describe(self._session.get_inputs())
        self._outputs = describe(self._session.get_outputs())
        self._known_good: Tensors | None = None
        self._row_seconds: dict[Kind, float] = {}
        self._last_output_bytes = 0
        self._chats: WorkerChats | None = None

    def warm_up(self) -> Loaded:
        reason = self._engine.why_rows_mix
        if why_no_chats := self._start_chats():
            self._find_good_inputs()
        if self._options.max_batch == 1:
            reason = "batching is turned off"
        elif reason:  # the plan that serves may have been made only now
            reason = self._engine.why_rows_mix
        name = f"{self._session.device.name} ({self._session.device.platform})"
        context = self._chats.scheduler.context if self._chats else 0
        return Loaded(name, self._inputs, self._outputs, reason, self._row_seconds, context, why_no_chats)

    def run(self, inputs: Tensors) -> Result:
        """Timing the copies apart takes a wait for each, which costs more than a small copy does."""
        session = self._session
        if sum([array.nbytes for array in inputs.values()]) + self._last_output_bytes < _SMALL_BYTES:
            started = time.perf_counter()
            outputs = session.run(None, inputs)
            seconds = time.perf_counter() - started
        else:
            on_device = {name: session.to_device(array) for name, array in inputs.items()}
            results, seconds = retrying(self._timed, on_device)
            outputs = [result.numpy() for result in results]
        self._last_output_bytes = sum([array.nbytes for array in outputs])
        named = {spec.name: array for spec, array in zip(self._outputs, outputs, strict=True)}
        return Result(named, seconds, self._engine.why_rows_mix is None)

    def _timed(self, inputs: dict[str, DeviceArray]) -> tuple[list[DeviceArray], float]:
        started = time.perf_counter()
        results = self._session.run_on_device(None, inputs)
        self._session.synchronize()
        return results, time.perf_counter() - started

    def answer(self, inputs: Tensors) -> tuple[Packed, float, bool] | Failure:
        """A Result's fields, which cross faster as built-in types."""
        try:
            result = self.run(inputs)
            return pack(result.outputs), result.compute_seconds, result.rows_apart
        except Exception as error:
            failure = _failure(error)
        self._check_device()
        return failure

    def take_turn(self, turn: Turn) -> tuple[dict[int, Progress], int]:
        assert self._chats is not None
        news, cache_bytes = self._chats.take_turn(turn)
        if any(progress.failure for progress in news.values()):
            self._check_device()
        return news, cache_bytes

    def _check_device(self) -> None:
        if self._known_good is not None:
            self.run(self._known_good)  # if this fails too the device is lost: die, and be replaced

    def _start_chats(self) -> str | None:
        """Why the model can't chat, if it can't."""
        language, options = self._language, self._options
        try:
            if language is None:
                loop_of(self._session)
                return "It has no tokenizer."
            model = open_stepper(self._session, language.architecture.heads)
            model.warm_up()
        except ClinferError as error:
            return str(error)
        self._known_good = model.loop.step_inputs(np.zeros((1, 1)), 0) | model.loop.empty_cache(1)
        scheduler = Scheduler(
            model,
            stops=language.stops,
            context=language.architecture.context,
            cache_bytes=None if options.cache_mb is None else int(options.cache_mb * MB),
            most_chats=options.max_batch,
        )
        self._chats = WorkerChats(scheduler)
        return None

    def _find_good_inputs(self) -> None:
        for length in _TRIAL_LENGTHS:
            shapes = {spec.name: spec.filled_shape(1, length) for spec in self._inputs}
            if length != _TRIAL_LENGTHS[0] and any(
                np.prod(shape, dtype=float) > _MAX_TRIAL_ELEMENTS for shape in shapes.values()
            ):
                continue
            inputs = made_up_inputs(self._inputs, shapes, np.random.default_rng(0))
            try:
                self._row_seconds = {kind_of(inputs): self.run(inputs).compute_seconds}
            except ClinferError:
                continue
            self._known_good = inputs
            return


def _failure(error: Exception) -> Failure:
    if isinstance(error, ClinferError):
        return Failure(str(error), is_users=True)
    return Failure(f"{type(error).__name__}: {error}", is_users=False)


def main(channel: Channel) -> None:
    try:
        files = ModelFiles(source := channel.receive())
        channel.send(files.fingerprint)
        model = LoadedModel(source, *channel.receive())
        loaded = model.warm_up()
        files.check_untouched()
        channel.send(loaded)
    except Exception as error:
        channel.send(_failure(error))
        return
    while True:
        message = channel.receive()
        channel.send(model.take_turn(message) if isinstance(message, Turn) else model.answer(unpack(message)))
