"""Starts a card on each piece of a large input as it arrives, so its first layers hide behind the copy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.device.api import OutOfMemory
from clinfer.device.array import DeviceArray
from clinfer.device.copying import Leg, Route, can_halve, can_launch
from clinfer.device.memory import Allocation
from clinfer.device.staging import LARGEST
from clinfer.runtime import plan
from clinfer.runtime.executor import Executor, Shared, WorkGroupTooLarge
from clinfer.runtime.halves import Halver


class Declined(Exception):
    """The run must be made in the ordinary way."""


@dataclass(frozen=True)
class _Ready:
    """All is bound, for as long as the whole plan keeps these programs and results."""

    programs: object
    results: list[Allocation]
    route: Route
    parts: list[list[DeviceArray]]


class Head:
    """Each piece's copy and kernels have a queue, so none waits for an event. The last has the model's.

    The caller holds the context's lock.
    """

    def __init__(
        self, head: plan.Head, whole: Executor, shared: Shared, halvers: Mapping[int, Halver]
    ) -> None:
        self._head, self._whole, self._halvers = head, whole, halvers
        self._shared, self._link = shared, shared.link
        self._is_halved = head.plan.inputs[0].dtype != whole.plan.inputs[head.input].dtype
        self._has_failed = False
        self._pieces: list[tuple[Executor, cl.CommandQueue]] = []
        self._ready: _Ready | None = None

    def takes(self, inputs: Sequence[Any]) -> bool:
        """Behind another run a whole copy is hidden too, and its kernels are faster."""
        if self._has_failed or type(inputs[self._head.input]) is not np.ndarray:
            return False
        is_built = self._ready is not None or all(self._shared.programs)
        return is_built and self._link.context.ledger.latest() is None

    def __call__(self, inputs: Sequence[Any], held: list[Any]) -> list[Any]:
        link, shared, whole, ready = self._link, self._shared, self._whole, self._ready
        whole.bind(inputs)
        source, results = inputs[self._head.input], [whole.scratch[place] for place in self._head.results]
        try:
            if not ready or ready.programs is not shared.programs or ready.results != results:
                ready = self._ready = self._prepare(source, results)
            held.append(ready)
            ready.route.send(np.ascontiguousarray(source), shared.slot)
        except (Declined, OutOfMemory, WorkGroupTooLarge, OverflowError):
            self._has_failed = True
            self.release()
            raise Declined from None
        launches, arrays = ready.route.legs[0].launch_count, [*inputs]
        shared.launches += launches * self._head.pieces
        link.bytes_to_device += ready.route.pinned.size
        unread = ready.parts[0][0]._allocation
        arrays[self._head.input] = DeviceArray(link, unread, source.shape, source.dtype, pooled=False)
        for number, item in enumerate(arrays):
            if type(item) is np.ndarray and whole.plan.inputs[number].dtype != "object":
                arrays[number] = self._halvers.get(number, link).upload(item, held)
        return whole(arrays, done=launches)

    def release(self) -> None:
        self._ready = None
        for executor, _ in self._pieces:
            executor.release_scratch()

    def _prepare(self, source: np.ndarray, results: list[Allocation]) -> _Ready:
        link, head, context = self._link, self._head, self._link.context
        self.release()
        has_means = can_launch() and (can_halve() or not self._is_halved)
        if not (has_means and link.memory.is_plentiful and source.nbytes <= LARGEST):
            raise Declined
        if not self._pieces:
            queues = (
                *(cl.CommandQueue(context.cl, context.handle) for _ in range(head.pieces - 1)),
                context.queue,
            )
            self._pieces = [(Executor(head.plan, self._shared), queue) for queue in queues]
        parts, legs = [], []
        for number, (executor, queue) in enumerate(self._pieces):
            wholes = zip(head.plan.inputs, [None, *results], strict=True)
            parts.append(own := [self._part(executor, array, whole, number) for array, whole in wholes])
            executor.attach(bound := executor.bind(own), executor.by_place(own))
            legs.append(Leg(queue.int_ptr, own[0]._allocation.handle, *bound.table.rows()))
        route = Route(link.pin(head.pieces * parts[0][0].nbytes), legs, as_halves=self._is_halved)
        return _Ready(self._shared.programs, results, route, parts)

    def _part(
        self, executor: Executor, array: plan.Array, whole: Allocation | None, number: int
    ) -> DeviceArray:
        shape, dtype = tuple(map(executor.known, array.shape)), plan.dtype_named(array.dtype)
        memory, nbytes = self._link.memory, math.prod(shape) * dtype.itemsize
        part = (
            memory.part_of(whole, number * nbytes, nbytes) if whole else memory.allocate(nbytes, "An input")
        )
        return DeviceArray(self._link, part, shape, dtype, pooled=False)
