"""OrtValue: a tensor on the host, or one that stays on an OpenCL device between runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clinfer.errors import ClinferError
from clinfer.ort import real

DEVICE_TYPE = "opencl"

# ONNX's element types, at their numbers, by ONNX Runtime's names and numpy's.
_ELEMENTS = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
}


def dtype_of(element_type: Any) -> np.dtype:
    """From a numpy type, or from ONNX's number for it."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if element_type not in _ELEMENTS:
        raise ClinferError(f"An OrtValue of clinfer.ort can't hold ONNX's element type {element_type}.")
    import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)

    return np.dtype(_ELEMENTS[element_type][1])


class OrtValue:
    """Made by the class methods, or returned by a session."""

    def __init__(self, content: Any, device_type: str = "cpu", session: Any = None) -> None:
        self._content = content  # a DeviceArray where there is a session, else a host value
        self._device_type = device_type
        self._session = session

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", *arguments: Any, **keywords: Any
    ) -> Any:
        if device_type not in ("cpu", DEVICE_TYPE):
            theirs = real.original("OrtValue", f"The device type {device_type!r}")
            return theirs.ortvalue_from_numpy(numpy_obj, device_type, *arguments, **keywords)
        # As in ONNX Runtime, a host value shares the array's memory. The device is known at the first run.
        shared = np.require(numpy_obj, requirements="C")
        return cls(shared if device_type == "cpu" else shared.copy(), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> Any:
        return cls.ortvalue_from_numpy(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if device_type not in ("cpu", DEVICE_TYPE) or keywords.get("memory_info") is not None:
            theirs = real.original("OrtValue", f"The device type {device_type!r}")
            return theirs.ortvalue_from_shape_and_type(
                shape, element_type, device_type, *arguments, **keywords
            )
        return cls(np.zeros(shape, dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Any:
        if real.IS_INSTALLED:
            return real.original("OrtValue").from_dlpack(data)
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Any:
        if self._session is not None:
            return self._content.numpy()
        return self._content.copy() if self._device_type == DEVICE_TYPE else self._content

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the host

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._content.shape)

    def element_type(self) -> int:
        dtype = np.dtype(self._content.dtype)
        name = "object" if dtype.kind in "US" else dtype.name
        return next((number for number, names in _ELEMENTS.items() if names[1] == name), 0)

    def data_type(self) -> str:
        return f"tensor({_ELEMENTS.get(self.element_type(), ['undefined'])[0]})"

    def tensor_size_in_bytes(self) -> int:
        return int(np.prod(self.shape())) * np.dtype(self._content.dtype).itemsize

    def data_ptr(self) -> int:
        if self._device_type == DEVICE_TYPE:
            raise ClinferError(
                "A value on an OpenCL device has no address. Bind it with bind_ortvalue_input."
            )
        return self._content.ctypes.data

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return hasattr(self._content, "dtype")

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        array = host_value(data)
        check_same_kind(self, array, "The OrtValue")
        if self._device_type == DEVICE_TYPE:
            self._content, self._session = array.copy(), None
        else:
            self._content[...] = array

    def __getattr__(self, name: str) -> Any:
        """To a session that was left to the real engine, this is a real value over the same memory."""
        if name in ("_content", "_twin") or not real.IS_INSTALLED or self._device_type != "cpu":
            raise AttributeError(f"An OrtValue of clinfer.ort has no {name!r}.")
        if "_twin" not in vars(self):
            self._twin = real.original("OrtValue").ortvalue_from_numpy(self._content)
        return getattr(self._twin, name)


def host_value(value: Any) -> Any:
    is_wrapped = isinstance(value, OrtValue) or (
        real.IS_INSTALLED and isinstance(value, real.original("OrtValue"))
    )
    return value.numpy() if is_wrapped else value


def device_value(value: Any, session: Any) -> Any:
    """The value as a DeviceArray for this clinfer session. One that lives on the device is uploaded once."""
    if not isinstance(value, OrtValue) or value._device_type != DEVICE_TYPE:
        return session.to_device(host_value(value))
    if value._session is None or value._session.device.identity != session.device.identity:
        value._content, value._session = session.to_device(value.numpy()), session
    return value._content


def store(target: OrtValue, result: OrtValue, name: str) -> None:
    """Put a run's result in the value that the program bound for it."""
    check_same_kind(target, result._content, f"The buffer bound to the output {name!r}")
    if target._device_type == DEVICE_TYPE:
        target._content, target._session = result._content, result._session
    else:
        target._content[...] = result.numpy()


def check_same_kind(target: OrtValue, array: Any, what: str) -> None:
    if target.shape() != list(array.shape) or target._content.dtype != array.dtype:
        raise ClinferError(
            f"{what} holds {target._content.dtype} {target.shape()}, not {array.dtype} {list(array.shape)}."
        )
