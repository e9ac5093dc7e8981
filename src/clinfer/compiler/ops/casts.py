"""Conversions between types."""

import numpy as np

from clinfer.compiler.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT32, computed_in, is_raw
from clinfer.compiler.ir.tensor import Tensor, elementwise
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import require, require_choice, type_of
from clinfer.compiler.ops.narrow_types import decode, encode
from clinfer.compiler.ops.registry import operator


def convert(x: Tensor, dtype: np.dtype, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """Like `Tensor.cast`, for the types of 8 bits or fewer as well."""

    def element(value: Value) -> Value:
        value = decode(value, x.dtype) if is_raw(x.dtype) else value
        return encode(value, dtype, saturate, round_mode) if is_raw(dtype) else value.cast(dtype)

    return x if x.dtype == dtype else elementwise(element, x, dtype=dtype)


@operator("Cast", note="not to or from strings")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    require_choice("round_mode", round_mode, "up", "down", "nearest")
    return convert(x, type_of(to), saturate=bool(saturate), round_mode=round_mode)


@operator("CastLike", note="not to or from strings")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    require_choice("round_mode", round_mode, "up", "down", "nearest")
    return convert(x, like.dtype, saturate=bool(saturate), round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target = type_of(to)
    require(target.itemsize == x.dtype.itemsize, f"{x.dtype} and {target} differ in width")
    unsigned = np.dtype(f"u{target.itemsize}")

    def element(value: Value) -> Value:
        if x.dtype == BFLOAT16:
            bits = (value.bitcast(UINT32) >> 16).cast(unsigned)
        elif x.dtype == FLOAT16:
            bits = encode(value, FLOAT16, saturate=False)
        else:
            bits = value.cast(unsigned) if x.dtype.kind == "b" else value.bitcast(unsigned)
        if target == BFLOAT16:
            return (bits.cast(UINT32) << 16).bitcast(FLOAT32)
        if target == FLOAT16:
            return decode(bits, FLOAT16)
        return bits.cast(target) if target.kind == "b" else bits.bitcast(computed_in(target))

    return x if x.dtype == target else elementwise(element, x, dtype=target)
