"""Branches and loops. Only conditions and trip counts come to the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.errors import ClinferError
from clinfer.runtime.steps.host import Host, Step

MAX_ITERATIONS = 1_000_000
MAX_UNCOUNTED_ITERATIONS = 50_000  # an endless loop shows only by running, which must take seconds


def open_if(options: Mapping[str, Any]) -> Step:
    def step(inputs: list[Any], host: Host) -> list[Any]:
        condition, *captures = inputs
        branch = options["then" if host.download(condition) else "else"]
        if isinstance(branch, str):  # why it is invalid
            raise ClinferError(branch)
        return branch(captures)

    return step


def open_loop(options: Mapping[str, Any]) -> Step:
    """The inputs are the trip count, the condition, the states and the captures."""
    body, carried, checks, node = options["body"], options["states"], options["checks"], options["node"]

    def endless(most: int) -> ClinferError:
        return ClinferError(
            f"Node {node!r} loops past clinfer's limit of {most:,} iterations. Check its trip count."
        )

    def step(inputs: list[Any], host: Host) -> list[Any]:
        limit, condition, *rest = inputs
        states, captures = rest[:carried], rest[carried:]
        trips = int(host.download(limit)) if host.download(condition) else 0
        if trips > MAX_ITERATIONS and not checks:
            raise endless(MAX_ITERATIONS)
        columns: list[list[DeviceArray]] = [[] for _ in options["rows"]]
        for iteration in range(trips):
            if trips > MAX_ITERATIONS and iteration == MAX_UNCOUNTED_ITERATIONS:
                raise endless(MAX_UNCOUNTED_ITERATIONS)
            condition, *results = body(
                [host.upload(np.array(iteration, np.int64)), condition, *states, *captures]
            )
            states = results[:carried]
            for column, row in zip(columns, results[carried:], strict=True):
                column.append(row)
            if checks and not host.download(condition):
                break
        pairs = zip(columns, options["rows"], strict=True)
        return [*states, *(_stacked(column, shape, dtype, node, host) for column, (shape, dtype) in pairs)]

    return step


def _stacked(
    rows: Sequence[DeviceArray], shape: Sequence[int | None], dtype: str, node: str, host: Host
) -> DeviceArray:
    if not rows:
        return host.empty([0, *(size or 0 for size in shape)], np.dtype(dtype))
    if any(row.shape != rows[0].shape for row in rows):
        raise ClinferError(
            f"Node {node!r} stacks results whose shapes differ from one iteration to the next."
        )
    stack = host.empty([len(rows), *rows[0].shape], rows[0].dtype)
    row_bytes = int(np.prod(rows[0].shape)) * rows[0].dtype.itemsize
    for number, row in enumerate(rows if row_bytes else ()):
        host.copy(row, stack, number * row_bytes)
    return stack
