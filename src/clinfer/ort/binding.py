"""I/O binding: inputs and outputs that are named once and used for many runs."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from clinfer.errors import ClinferError
from clinfer.ort.values import DEVICE_TYPE, OrtValue, dtype_of, store


class IOBinding:
    def __new__(cls, session: Any) -> Any:
        theirs = getattr(session, "_left_to", session)
        return super().__new__(cls) if theirs is None else theirs.io_binding()

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, OrtValue | str] = {}  # a buffer, or the type of device to put a new one on
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, _at_address(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        _check_name(name, "input", self._session.get_inputs())
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_name(name, "output", self._session.get_outputs())
        if buffer_ptr is not None:
            self._targets[name] = _at_address(device_type, element_type, shape, buffer_ptr)
        elif device_type in ("cpu", DEVICE_TYPE):
            self._targets[name] = device_type
        else:
            raise ClinferError(
                f"This session binds outputs to 'cpu' or {DEVICE_TYPE!r}, not {device_type!r}."
            )

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        _check_name(name, "output", self._session.get_outputs())
        if not isinstance(ortvalue, OrtValue):
            kind = ortvalue.device_name(), ortvalue.element_type(), ortvalue.shape()
            view = _at_address(*kind, ortvalue.data_ptr())
            view._twin, ortvalue = ortvalue, view  # the real value owns the memory
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Nothing to wait for: inputs are read when a run starts."""

    def synchronize_outputs(self) -> None:
        """Nothing to wait for: a run has finished when it returns."""

    def _run(self, run_options: Any) -> None:
        if not self._targets:
            raise ClinferError("No output is bound. Call bind_output first.")
        places = {
            name: target if isinstance(target, str) else target.device_name()
            for name, target in self._targets.items()
        }
        results = self._session._run_values(places, self._inputs, run_options)
        for position, (name, target) in enumerate(self._targets.items()):
            if isinstance(target, OrtValue):
                store(target, results[position], name)
                results[position] = target
        self._results = results


def _check_name(name: str, side: str, arguments: Sequence[Any]) -> None:
    names = [argument.name for argument in arguments]
    if name not in names:
        raise ClinferError(f"The model has no {side} {name!r}. Its {side}s are {', '.join(names)}.")


def _at_address(device_type: str, element_type: Any, shape: Sequence[int] | None, address: int) -> OrtValue:
    if device_type != "cpu":
        raise ClinferError(f"Only host memory can be bound by its address, not that of {device_type!r}.")
    if element_type is None or shape is None:
        raise ClinferError("Memory that is bound by its address needs an element_type and a shape.")
    dtype = dtype_of(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise ClinferError("The address to bind is null.")
    memory: Any = (ctypes.c_uint8 * size).from_address(address) if size else bytearray()
    return OrtValue(np.frombuffer(memory, dtype).reshape(shape))
