"""A CPU's kernels read the caller's arrays, and write the results, where those lie."""

from collections.abc import Sequence
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from clinfer.device import api
from clinfer.device.transfer import Link
from clinfer.runtime.executor import Executor, Shared
from clinfer.runtime.plan import Plan


def can_run_in_place(plan: Plan, link: Link) -> bool:
    """Host steps need buffers, and so does an output that is no array of its own. Users' kernels may cast."""
    (segment, *later), outputs = plan.segments, [array.place for array in plan.outputs]
    return (
        link.reads_any_memory
        and not later
        and len({*outputs} & {array.place for array in segment.created}) == len(outputs)
        and all(launch.name != "user" for launch in segment.launches)
    )


def _address(array: Any, held: list[Any]) -> int:
    """Of it, or of a dense and aligned copy. From cold caches, numpy's own ways take twice as long."""
    try:
        if not (address := addressof(c_char.from_buffer(array))) % array.itemsize:
            return address
    except (TypeError, ValueError):  # strided, read-only or empty, or of a type that Python's buffers lack
        pass
    held.append(dense := np.require(array, requirements=("C", "A")))
    return int(dense.ctypes.data)


class InPlace:
    """The caller holds the context's lock."""

    def __init__(self, executor: Executor, shared: Shared) -> None:
        self._executor, self._shared, self._link = executor, shared, shared.link
        self._outputs = [array.place.number for array in executor.plan.outputs]
        self._set_address = api.address_setter()
        self._allowed: object = None

    def takes(self, inputs: Sequence[Any]) -> bool:
        """A bad index is clamped to 0, which an empty array lacks."""
        for item in inputs:  # noqa: SIM110
            if type(item) is not np.ndarray or not item.size:
                return False
        return True

    def __call__(self, inputs: Sequence[Any], held: list[Any]) -> list[Any]:
        """The outputs are ready once the queue has finished. Till then the caller keeps `held`."""
        link, shared, bound = self._link, self._shared, self._executor.bind(inputs)
        if bound.created is not self._allowed:
            amounts = [*(item.nbytes for item in inputs), *(nbytes for nbytes, *_ in bound.created)]
            link.memory.require(sum(amounts), max(amounts, default=0), "This run")
            self._allowed = bound.created
        arrays, attached = self._executor.by_place(inputs), bound.attached
        for item in inputs:
            link.bytes_to_device += item.nbytes
        for nbytes, number, shape, dtype in bound.created:
            arrays[number] = np.empty(shape, dtype)
            link.bytes_from_device += nbytes
        held.append(arrays)
        for number, users in bound.shared_arguments.items():
            if attached.get(number) != (address := _address(arrays[number], held)):
                attached[number] = None
                for handle, position in users:
                    if status := self._set_address(handle, position, address):
                        api.check(status, "binding an input or output")
                attached[number] = address
        bound.table.replay(shared.slot)
        shared.launches += bound.table.count
        return [arrays[number] for number in self._outputs]
