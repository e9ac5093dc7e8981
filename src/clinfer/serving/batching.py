"""The bounded queue of one model, and how its requests are joined into batches and split again."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

import numpy as np

from clinfer.serving.options import ServeOptions
from clinfer.serving.pace import Kind, Pace, kind_of
from clinfer.serving.refusal import Refusal
from clinfer.tools.tensors import Tensors


@dataclass(frozen=True, eq=False, slots=True)
class Waiting:
    inputs: Tensors
    rows: int
    size: int  # bytes
    kind: Kind | None  # requests of one kind can share a batch; None runs alone
    arrived: float
    answer: asyncio.Future[Tensors]  # cancelled once the client has gone

    def refuse(self, status: HTTPStatus, message: str) -> None:
        if not self.answer.done():
            self.answer.set_exception(Refusal(status, message))


class RequestQueue:
    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._waiting: dict[Waiting, None] = {}  # oldest first
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, size: int = 0) -> None:
        if len(self._waiting) >= self._options.max_queue or self._bytes + size > self._options.max_held_bytes:
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, "The queue is full. Try again later.")

    def add(self, inputs: Tensors, *, may_batch: bool) -> Waiting:
        """`inputs` are in the model's order."""
        size = sum([array.nbytes for array in inputs.values()])
        self.check_room(size)
        shapes = [array.shape for array in inputs.values()]
        rows = shapes[0][0] if shapes and shapes[0] else 1
        batchable = may_batch and 0 < rows < self._options.max_batch
        kind = kind_of(inputs) if batchable and all(shape[0] == rows for shape in shapes) else None
        answer = asyncio.get_running_loop().create_future()
        request = Waiting(inputs, rows, size, kind, time.perf_counter(), answer)
        self._waiting[request] = None
        self._bytes += size
        return request

    def discard(self, request: Waiting) -> None:
        if request in self._waiting:
            del self._waiting[request]
            self._bytes -= request.size

    def take(self, pace: Pace, *, hurry: bool = False) -> list[Waiting] | float | None:
        """The oldest request with its mates; or the seconds left to wait for more; or None if empty."""
        if not self._waiting:
            return None
        oldest, *others = self._waiting
        batch, room = [oldest], 0
        if oldest.kind is not None:
            room = max(0, pace.most_rows(oldest.kind) - oldest.rows)
            for request in others:
                if request.rows <= room and request.kind == oldest.kind:
                    batch.append(request)
                    room -= request.rows
        left = oldest.arrived + self._options.max_delay_ms / 1000 - time.perf_counter()
        if room and left > 0 and not hurry and len(self._waiting) < self._options.max_queue:
            return left
        for request in batch:
            self.discard(request)
        return batch

    def refuse_older_than(self, seconds: float, message: str) -> None:
        latest = time.perf_counter() - seconds
        for request in [request for request in self._waiting if request.arrived <= latest]:
            request.refuse(HTTPStatus.SERVICE_UNAVAILABLE, message)
            self.discard(request)


def join(batch: Sequence[Waiting]) -> Tensors:
    if len(batch) == 1:
        return batch[0].inputs
    return {name: np.concatenate([request.inputs[name] for request in batch]) for name in batch[0].inputs}


def split(batch: Sequence[Waiting], outputs: Tensors) -> list[Tensors]:
    if len(batch) == 1:
        return [outputs]
    parts, start = [], 0
    for request in batch:
        parts.append({name: array[start : start + request.rows] for name, array in outputs.items()})
        start += request.rows
    return parts
