"""Types as stored and as computed in."""

from functools import cache

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT32 = np.dtype(np.int32)
UINT32 = np.dtype(np.uint32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


@cache  # numpy works out a type's name in Python
def is_raw(dtype: np.dtype) -> bool:
    """Types of 8 bits or fewer that OpenCL lacks. They move as one byte each, and only casts decode them."""
    return dtype.itemsize == 1 and dtype.name not in ("bool", "int8", "uint8")


@cache
def computed_in(stored: np.dtype) -> np.dtype:
    if stored in (FLOAT16, BFLOAT16):
        return FLOAT32
    return UINT8 if is_raw(stored) else stored


def is_float(dtype: np.dtype) -> bool:
    return dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)


def lowest(dtype: np.dtype) -> float:
    return -np.inf if is_float(dtype) else 0 if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: np.dtype) -> float:
    return np.inf if is_float(dtype) else 1 if dtype == BOOL else int(np.iinfo(dtype).max)


def is_byte(dtype: np.dtype) -> bool:
    return dtype in (INT8, UINT8)


def is_long(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8
