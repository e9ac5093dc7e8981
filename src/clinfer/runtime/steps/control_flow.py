"""Branches and loops. Only conditions and trip counts come to the host."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.errors import ClinferError
from clinfer.runtime.steps.host import Host, Step

MAX_ITERATIONS = 1_000_000
MAX_UNCOUNTED_ITERATIONS = 50_000  # an endless loop shows only by running, which must take seconds
# Queued iterations take memory in the driver, and Ctrl-C can't stop them.
_MOST_QUEUED, _BRIEF = 64, 0.02  # iterations, and seconds


def open_if(options: Mapping[str, Any]) -> Step:
    def step(inputs: list[Any], host: Host) -> list[Any]:
        condition, *captures = inputs
        branch = options["then" if host.download(condition).item() == options["equals"] else "else"]
        if isinstance(branch, str):  # why it is invalid
            raise ClinferError(branch)
        return branch(captures)

    return step


def open_loop(options: Mapping[str, Any]) -> Step:
    """The inputs are the trip count, the condition, the states and the captures."""
    body, carried, checks, node = options["body"], options["states"], options["checks"], options["node"]
    several, at_once = options["several"]  # a body that does so many iterations, if there is one
    counts = options["counts"]  # if so, the body's last result is the next iteration's number

    def endless(most: int) -> ClinferError:
        return ClinferError(
            f"Node {node!r} loops past clinfer's limit of {most:,} iterations. Check its trip count."
        )

    def step(inputs: list[Any], host: Host) -> list[Any]:
        limit, condition, *rest = inputs
        states, captures = rest[:carried], rest[carried:]
        trips = max(int(host.download(limit)), 0) if host.download(condition) else 0
        if trips > MAX_ITERATIONS and not checks:
            raise endless(MAX_ITERATIONS)
        stacks = [_Stack(host, min(trips, 4) if checks else trips, node) for _ in options["rows"]]
        counter = host.upload(np.zeros((), np.int64))
        queued, last_wait, waited_at = 1, -1, time.monotonic()
        unrolled = trips // at_once if several else 0
        for turn in range(trips - unrolled * (at_once - 1)):
            if trips > MAX_ITERATIONS and turn == MAX_UNCOUNTED_ITERATIONS:
                raise endless(MAX_UNCOUNTED_ITERATIONS)
            condition, *results = (several if turn < unrolled else body)(
                [counter, condition, *states, *captures]
            )
            counter, states = results.pop() if counts else counter, results[:carried]
            for number, stack in enumerate(stacks, carried):
                stack.add(results[number], is_stacked=turn < unrolled)
            if checks and not host.download(condition):
                break
            if turn >= last_wait + queued:
                host.download(counter)
                is_quick = (now := time.monotonic()) - waited_at < _BRIEF
                queued = min(2 * queued, _MOST_QUEUED) if is_quick else 1
                last_wait, waited_at = turn, now
        return [*states, *(stack.whole(*row) for stack, row in zip(stacks, options["rows"], strict=True))]

    return step


class _Stack:
    """Takes each row as it comes, since an array of its own costs kilobytes."""

    def __init__(self, host: Host, room: int, node: str) -> None:
        self._host, self._room, self._node = host, room, node
        self._rows: DeviceArray | None = None
        self._count = 0

    def add(self, row: DeviceArray, *, is_stacked: bool) -> None:
        count, *shape = row.shape if is_stacked else (1, *row.shape)
        if self._rows is None:
            self._rows = self._host.empty([self._room, *shape], row.dtype)
        elif tuple(shape) != self._rows.shape[1:]:
            raise ClinferError(
                f"Node {self._node!r} stacks results whose shapes differ from one iteration to the next."
            )
        elif self._count == self._rows.shape[0]:
            self._rows = self._resized(self._rows, 2 * self._count)
        self._host.copy(row, self._rows, self._count * row.nbytes // count)
        self._count += count

    def whole(self, shape: Sequence[int | None], dtype: str) -> DeviceArray:
        """The row's declared shape and type serve if there was none."""
        if self._rows is None:
            return self._host.empty([0, *(size or 0 for size in shape)], np.dtype(dtype))
        return self._rows if self._count == self._rows.shape[0] else self._resized(self._rows, self._count)

    def _resized(self, rows: DeviceArray, count: int) -> DeviceArray:
        other = self._host.empty([count, *rows.shape[1:]], rows.dtype)
        self._host.copy(rows, other, 0, 0, min(rows.nbytes, other.nbytes))
        return other
