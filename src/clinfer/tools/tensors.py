"""Descriptions of a model's inputs and outputs, and made-up values that fit them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any

import ml_dtypes
import numpy as np

from clinfer.errors import ClinferError

Tensors = dict[str, np.ndarray]
Shape = tuple[int, ...]
Packed = list[tuple[str, str, Shape, Any]]

# ONNX's name of each element type, the Open Inference Protocol's, and numpy's type.
_TYPES = (
    ("bool", "BOOL", np.bool_),
    ("uint8", "UINT8", np.uint8),
    ("uint16", "UINT16", np.uint16),
    ("uint32", "UINT32", np.uint32),
    ("uint64", "UINT64", np.uint64),
    ("int8", "INT8", np.int8),
    ("int16", "INT16", np.int16),
    ("int32", "INT32", np.int32),
    ("int64", "INT64", np.int64),
    ("float16", "FP16", np.float16),
    ("float", "FP32", np.float32),
    ("double", "FP64", np.float64),
    ("bfloat16", "BF16", ml_dtypes.bfloat16),
)
DTYPES: dict[str, np.dtype] = {datatype: np.dtype(dtype) for _, datatype, dtype in _TYPES}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_FROM_ONNX = {f"tensor({name})": np.dtype(dtype) for name, _, dtype in _TYPES}


def pack(tensors: Tensors) -> Packed:
    """As built-in types, which cross to another process in a third of the time that arrays take."""
    return [
        (name, DATATYPES[array.dtype], array.shape, PickleBuffer(array.ravel().view(np.uint8).data))
        for name, array in tensors.items()
    ]


def unpack(packed: Packed) -> Tensors:
    return {name: np.ndarray(shape, DTYPES[datatype], data) for name, datatype, shape, data in packed}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...]  # an open size is its name, or None; empty also for an unknown rank
    choices: int = 2  # integers below this are known to be valid values

    def check_shape(self, shape: Sequence[int]) -> None:
        fits = len(shape) == len(self.shape) and all(
            size == wanted or not isinstance(wanted, int)
            for size, wanted in zip(shape, self.shape, strict=True)
        )
        if self.shape and not fits:
            raise ClinferError(
                f"Input '{self.name}' has shape {list(shape)}, and the model takes {list(self.shape)}."
            )

    def filled_shape(self, rows: int, length: int) -> Shape:
        """The shape with `rows` for an open first size, and `length` for every other open size."""
        return tuple(
            size if isinstance(size, int) else length if axis else rows
            for axis, size in enumerate(self.shape)
        )


def describe(arguments: Iterable[Any]) -> tuple[TensorSpec, ...]:
    """From what a session's `get_inputs` or `get_outputs` returns."""
    specs = []
    for argument in arguments:
        if argument.type not in _FROM_ONNX:
            raise ClinferError(
                f"'{argument.name}' is a {argument.type}. Only tensors of numbers or booleans can be "
                "used here: export the model without it."
            )
        shape = tuple(None if isinstance(size, int) and size < 0 else size for size in argument.shape or ())
        specs.append(TensorSpec(argument.name, _FROM_ONNX[argument.type], shape))
    return tuple(specs)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def made_up_inputs(
    specs: Iterable[TensorSpec], shapes: Mapping[str, Shape], random: np.random.Generator
) -> Tensors:
    """Normal floats; integers that are valid as indices; and masks that hide nothing."""
    inputs = {}
    for spec in specs:
        shape = shapes[spec.name]
        values: np.ndarray
        if "mask" in spec.name.lower():
            values = np.ones(shape, spec.dtype)
        elif is_float(spec.dtype):
            values = random.standard_normal(shape, np.float32)
        else:
            values = random.integers(0, spec.choices, shape)
        inputs[spec.name] = np.asarray(values, spec.dtype)
    return inputs
