"""One served model: its queue, and a worker on each device that is replaced when it is lost."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from http import HTTPStatus

from clinfer.errors import ClinferError
from clinfer.models.sources import ModelSource
from clinfer.serving.batching import RequestQueue, Waiting, join, split
from clinfer.serving.chats import Chats
from clinfer.serving.metrics import Metrics, ModelMetrics
from clinfer.serving.offload import LONG_TO_COPY, in_thread
from clinfer.serving.options import ServeOptions
from clinfer.serving.pinning import ModelChanged, Pin
from clinfer.serving.refusal import Refusal
from clinfer.serving.text import ServedText
from clinfer.serving.worker import Failure, Loaded, Worker, WorkerLost
from clinfer.tools.tensors import DATATYPES, Tensors

_log = logging.getLogger("clinfer.serving")
_LONGEST_RETRY_SECONDS = 30.0


class ServedModel:
    def __init__(
        self, name: str, source: ModelSource, pin: Pin, options: ServeOptions, metrics: Metrics
    ) -> None:
        self.name = name
        self.queue = RequestQueue(options)
        anonymous = dataclasses.replace(options, token=None)
        self.workers = [
            Worker(str(source.path), pin, device, anonymous, on_exit=functools.partial(self._wake, rank))
            for rank, device in enumerate(options.devices)
        ]
        self.metrics = ModelMetrics(metrics, name, self._waiting, self.ready_workers)
        self._options, self._label, self._all_metrics = options, source.label, metrics
        self.text = ServedText(name)
        self.chats: Chats | None = None
        self._loaded: Loaded | None = None
        self._idle: dict[int, asyncio.Future[None]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._hurry = False
        self._why_closed: str | None = None  # while no worker is to be expected

    @property
    def loaded(self) -> Loaded:
        if self._loaded is None:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"Model '{self.name}' is still loading.")
        return self._loaded

    def ready_workers(self) -> int:
        return sum(worker.loaded is not None for worker in self.workers) if self._loaded else 0

    async def start(self) -> None:
        try:
            await asyncio.to_thread(self.text.read_files, self._label, self._options.tokenizer)
            reports = await asyncio.gather(*(worker.start(self.text.language) for worker in self.workers))
        except ClinferError as error:
            raise ClinferError(f"Can't serve '{self.name}': {error}") from None
        for worker, report in zip(self.workers, reports, strict=True):
            for kind, seconds in report.row_seconds.items():
                worker.pace.record(kind, 1, seconds)
        await asyncio.to_thread(self.text.fit_to, reports)
        if self.text.context:
            self.chats = Chats(self.name, self.workers, self._wake, self._options, self._all_metrics)
        self._loaded = next((report for report in reports if report.why_unbatched), reports[0])
        self._tasks = [asyncio.create_task(self._work(rank)) for rank in range(len(self.workers))]
        self._tasks.append(asyncio.create_task(self._expire()))

    def hurry(self) -> None:
        """No more requests will come, so stop waiting for fuller batches."""
        self._hurry = True
        self._wake_best()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._close("The server has stopped.")
        await asyncio.gather(*(worker.stop() for worker in self.workers))

    def check(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        """The inputs in the model's order, if they and the names of outputs fit it."""
        specs = self.loaded.inputs
        if len(inputs) != len(specs) or not all(spec.name in inputs for spec in specs):
            raise ClinferError(
                f"Model '{self.name}' takes the inputs {[spec.name for spec in specs]}, "
                f"and got {list(inputs)!r:.300}."
            )
        for spec in specs:
            array = inputs[spec.name]
            if array.dtype != spec.dtype:
                raise ClinferError(
                    f"Input '{spec.name}' is {DATATYPES[array.dtype]}, "
                    f"and the model takes {DATATYPES[spec.dtype]}."
                )
            spec.check_shape(array.shape)
        if wanted:
            known = [spec.name for spec in self.loaded.outputs]
            for name in wanted:
                if name not in known:
                    raise ClinferError(f"Model '{self.name}' has no output {name!r:.100}. It has {known}.")
        return {spec.name: inputs[spec.name] for spec in specs}

    def check_open(self) -> None:
        if self._why_closed or self._loaded is None:
            message = self._why_closed or f"Model '{self.name}' is still loading."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)

    async def infer(self, inputs: Tensors) -> Tensors:
        self.check_open()
        request = self.queue.add(inputs, may_batch=self.loaded.why_unbatched is None)
        self._wake_best()
        try:
            return await request.answer
        finally:
            self.queue.discard(request)

    def _waiting(self) -> int:
        return len(self.queue) + (self.chats.waiting() if self.chats else 0)

    def _close(self, reason: str) -> None:
        self._why_closed = reason
        self.queue.refuse_older_than(0, reason)
        if self.chats:
            self.chats.refuse_all(reason)

    def _wake_best(self) -> None:
        if self._idle:
            self._wake(min(self._idle))

    def _wake(self, rank: int) -> None:
        sleeper = self._idle.pop(rank, None)
        if sleeper and not sleeper.done():
            sleeper.set_result(None)

    async def _work(self, rank: int) -> None:
        worker, loop = self.workers[rank], asyncio.get_running_loop()
        while True:
            if worker.loaded is None:
                if self.chats:
                    self.chats.lose(rank)
                self._wake_best()
                await self._replace(worker)
            if self.chats and self.chats.has_work(rank):
                await self.chats.take_turn(rank)
                if worker.loaded is None:
                    continue
            taken = self.queue.take(worker.pace, hurry=self._hurry)
            if isinstance(taken, list):
                if self.queue:
                    self._wake_best()
                await self._answer(worker, taken)
                continue
            if self.chats and self.chats.has_work(rank):
                continue
            timer = None if taken is None else loop.call_later(taken, self._wake_best)
            self._idle[rank] = loop.create_future()
            await self._idle[rank]
            if timer:
                timer.cancel()

    async def _answer(self, worker: Worker, batch: list[Waiting]) -> None:
        now = time.perf_counter()
        for request in batch:
            self.metrics.queue.observe(now - request.arrived)
        status, message = HTTPStatus.SERVICE_UNAVAILABLE, "The server has stopped."
        try:
            await self._run(worker, batch)
        except WorkerLost as error:
            message = f"{error} It is being replaced."
            _log.warning("%s: %s", self.name, error)
        except Exception as error:
            status, message = HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}"
            _log.exception("%s: a batch failed", self.name)
        finally:
            for request in batch:
                request.refuse(status, message)

    async def _run(self, worker: Worker, batch: list[Waiting]) -> None:
        batch = [request for request in batch if not request.answer.cancelled()]
        if not batch:
            return
        started, rows = time.perf_counter(), sum(request.rows for request in batch)
        is_large = sum(request.size for request in batch) > LONG_TO_COPY
        try:
            reply = await worker.run(await in_thread(is_large, join, batch))
        except WorkerLost:
            worker.pace.record(batch[0].kind, rows, self._options.hang_seconds)  # so the next one is smaller
            raise
        seconds = time.perf_counter() - started
        if isinstance(reply, Failure):
            if len(batch) == 1:
                status = HTTPStatus.BAD_REQUEST if reply.is_users else HTTPStatus.INTERNAL_SERVER_ERROR
                batch[0].refuse(status, reply.message)
                return
        elif reply.rows_apart or len(batch) == 1:
            worker.pace.record(batch[0].kind, rows, seconds)
            self.metrics.transfer.observe(seconds - reply.compute_seconds)
            self.metrics.compute.observe(reply.compute_seconds)
            self.metrics.batch_rows.observe(rows)
            for request, outputs in zip(batch, split(batch, reply.outputs), strict=True):
                if not request.answer.done():
                    request.answer.set_result(outputs)
            return
        # Some request, perhaps with an index out of range, fails the batch. Halve until it is alone.
        middle = len(batch) // 2
        await self._run(worker, batch[:middle])
        await self._run(worker, batch[middle:])

    async def _replace(self, worker: Worker) -> None:
        self.metrics.restarts.inc()
        _log.warning("%s: replacing a worker", self.name)
        pause = 0.5
        while True:
            await worker.stop()
            try:
                loaded = await worker.start(self.text.language)
                if loaded.context < self.text.context:
                    raise ClinferError(loaded.why_no_chats or "It has less room for chats than the first.")
                self._why_closed = None
                if loaded.why_unbatched:
                    self._loaded = loaded
                return
            except (ClinferError, OSError) as error:
                _log.warning("%s: the new worker failed, trying again in %g s: %s", self.name, pause, error)
                if isinstance(error, ModelChanged) and not self.ready_workers():
                    self._close(str(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _expire(self) -> None:
        seconds = self._options.queue_seconds
        while True:
            await asyncio.sleep(min(seconds / 10, 1.0))
            message = f"No worker was free within {seconds:g} s. Try again later."
            self.queue.refuse_older_than(seconds, message)
            if self.chats:
                self.chats.refuse_waiting_longer_than(seconds, message)
