"""Checks what a caller feeds a model. Nothing is cast."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.transfer import Link
from clinfer.errors import ClinferError
from clinfer.runtime.description import Port
from clinfer.runtime.plan import dtype_named
from clinfer.runtime.signature import fits

_DLPACK_HOST = 1


def as_array(item: Any, what: str, link: Link, dtype: np.dtype | None = None) -> np.ndarray | DeviceArray:
    """Nested lists have no type of their own, so they take `dtype` if their numbers are of its kind."""
    if isinstance(item, DeviceArray):
        if item._link.context is not link.context:
            raise ClinferError(f"{what} is on another device. Bring it over with to_device(array.numpy()).")
        return item
    if isinstance(item, getattr(sys.modules.get("pyopencl.array"), "Array", ())):
        return link.adopt(item)
    try:
        if hasattr(item, "__dlpack_device__") and item.__dlpack_device__()[0] != _DLPACK_HOST:
            return np.from_dlpack(item, device="cpu")  # another API's memory: its owner copies it out
        if hasattr(item, "__dlpack__") and not hasattr(item, "__array__"):
            return np.from_dlpack(item)
        array = np.asarray(item)
        if (
            isinstance(item, list | tuple | int | float)
            and dtype is not None
            and np.can_cast(array.dtype, dtype, "same_kind")
        ):
            array = np.asarray(item, dtype)
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError) as error:
        raise ClinferError(f"{what} can't be read as an array: {error}") from error
    if array.dtype.kind in "OSU":
        raise ClinferError(f"{what} must be an array of numbers, not {type(item).__name__} of {array.dtype}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@dataclass(slots=True)
class _Expected:
    port: Port
    name: str
    dtype: np.dtype
    shape: tuple[int, ...] | None = None  # the last that was accepted


class InputChecker:
    def __init__(self, ports: Sequence[Port], link: Link, overridable: Sequence[Port] = ()) -> None:
        self._declared, self._overridable = ports, overridable
        self._ports = [_Expected(port, port.name, dtype_named(port.dtype)) for port in ports]
        self._link, self._context = link, link.context

    def __call__(self, feeds: Mapping[str, Any]) -> tuple[Sequence[Port], list[Any]]:
        """The model's inputs, then the initializers that are fed, and their values."""
        if type(feeds) is not dict or len(feeds) != len(self._ports):
            if isinstance(feeds, Mapping) and (
                fed := [port for port in self._overridable if port.name in feeds]
            ):
                return InputChecker((*self._declared, *fed), self._link)(feeds)
            self._check_names(feeds)
        inputs = []
        for expected in self._ports:
            item: Any = feeds.get(expected.name)
            kind = type(item)
            if not (
                (kind is np.ndarray or (kind is DeviceArray and item._link.context is self._context))
                and item.dtype is expected.dtype
                and item.shape == expected.shape
            ):
                item = self._checked(item, expected, feeds)
            inputs.append(item)
        return self._declared, inputs

    def _checked(self, item: Any, expected: _Expected, feeds: Mapping[str, Any]) -> Any:
        port, dtype = expected.port, expected.dtype
        if item is None:
            self._check_names(feeds)
        if port.dtype == "object":
            return item
        if type(item) is not np.ndarray or not item.dtype.isnative:
            item = as_array(item, f"Input {port.name!r}", self._link, dtype)
        if item.dtype != dtype:
            raise ClinferError(
                f"Input {port.name!r} is {item.dtype}, but the model takes {dtype}. "
                f"Convert it with .astype('{dtype}')."
            )
        _check_shape(port, item.shape)
        expected.shape = item.shape
        return item

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        names = [port.name for port in self._declared]
        if not isinstance(feeds, Mapping):
            raise ClinferError(
                f"Give the inputs as a dict with the keys {names}, not as {type(feeds).__name__}."
            )
        for name in feeds:
            if name not in names:
                raise ClinferError(f"The model has no input named {name!r}. Its inputs are {names}.")
        for port in self._declared:
            if feeds.get(port.name) is None and not port.type.startswith("optional"):
                raise ClinferError(f"Input {port.name!r} is missing. The model's inputs are {names}.")


def _check_shape(port: Port, shape: tuple[int, ...]) -> None:
    if port.shape is not None and not fits(shape, port.shape):
        problem = (
            f"rank {len(shape)} (shape {list(shape)})"
            if len(shape) != len(port.shape)
            else f"the shape {list(shape)}"
        )
        raise ClinferError(
            f"Input {port.name!r} has {problem}, "
            f"but the model takes rank {len(port.shape)}, {list(port.shape)}."
        )
