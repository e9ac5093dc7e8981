"""Floats and integers that OpenCL lacks, to and from their bit patterns by integer arithmetic."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, INT32, UINT8, UINT32, is_float, is_raw
from clinfer.compiler.ir.indexing import ravel
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value, const

_MANTISSA, _BIAS = 23, 127  # of float32


def is_narrow_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name and dtype.kind not in "iu"


def _code_of(number: float, dtype: np.dtype) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number, FLOAT32).astype(dtype).view(f"u{dtype.itemsize}"))


def _holds(number: float, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.array_equal(np.float32(number).astype(dtype).astype(FLOAT32), number, equal_nan=True))


def decode(code: Value, dtype: np.dtype) -> Value:
    """A float32, or an int32 for an integer type."""
    if is_narrow_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return ((code.cast(INT32) - int(limits.min)) & (2**limits.bits - 1)) + int(limits.min)
    code = code.cast(UINT32)
    layout = ml_dtypes.finfo(dtype)
    if not layout.nmant:  # a bare exponent
        power = code.equals(0).where(1 << _MANTISSA - 1, code << _MANTISSA).bitcast(FLOAT32)
        return code.equals(255).where(np.nan, power)
    sign_bit = 1 << layout.bits - 1
    magnitude = code & (sign_bit - 1)
    normal = (magnitude << _MANTISSA - layout.nmant) + (_BIAS - 1 + layout.minexp << _MANTISSA)
    subnormal = magnitude.cast(FLOAT32) * float(layout.smallest_subnormal)
    result = (magnitude < 1 << layout.nmant).where(subnormal, normal.bitcast(FLOAT32))
    largest = _code_of(float(layout.max), dtype)
    result = (magnitude > largest).where(np.nan, result)
    if _holds(np.inf, dtype):
        result = magnitude.equals(largest + 1).where(np.inf, result)
    if dtype.name.endswith("uz"):
        result = code.equals(sign_bit).where(np.nan, result)
    return (code & sign_bit).equals(0).where(result, -result)


def number_in(tensor: Tensor, index: Sequence[Size]) -> Value:
    """An element of any type, as a float32."""
    value = tensor.at(*index)
    return (decode(value, tensor.dtype) if is_raw(tensor.dtype) else value).cast(FLOAT32)


def weight_in(tensor: Tensor, index: Sequence[Size]) -> Value:
    """As `number_in`, for a tensor that kernels read. Its codes share bytes, as they do in a file."""
    bits = ml_dtypes.iinfo(tensor.dtype).bits if is_narrow_integer(tensor.dtype) else 8
    if bits == 8 or not tensor.is_constant or tensor.is_small:
        return number_in(tensor, index)
    each, flat = 8 // bits, build.reshape(tensor, [tensor.size])

    def byte(number: Size) -> Value:
        codes = [flat.padded(number * each + part).cast(INT32) & (2**bits - 1) for part in range(each)]
        return sum((code << part * bits for part, code in enumerate(codes[1:], 1)), codes[0]).cast(UINT8)

    packed, place = compute([sizes.ceil_div(tensor.size, each)], byte), ravel(index, tensor.shape)
    code = packed.at(place // each).cast(INT32) >> values.as_value(place % each * bits, INT32)
    return decode((code & (2**bits - 1)).cast(UINT8), tensor.dtype).cast(FLOAT32)


def encode(number: Value, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Value:
    """The bit pattern of the nearest number, ties to even. An integer keeps its low bits."""
    if is_narrow_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        # ONNX leaves a float that is out of range undefined. Like its evaluator, do as ml_dtypes does.
        if is_float(number.dtype) and not _code_of(int(limits.max) + 2, dtype):
            number = ((number > int(limits.min) - 1) & (number < int(limits.max) + 1)).where(number, 0)
        return (number.cast(INT32) & (2**limits.bits - 1)).cast(UINT8)
    number = number.cast(FLOAT32)
    layout = ml_dtypes.finfo(dtype)
    bits = number.bitcast(UINT32)
    magnitude = bits & 0x7FFFFFFF
    if not layout.nmant:
        return _encode_exponent(magnitude, saturate, round_mode).cast(UINT8)
    dropped = _MANTISSA - layout.nmant
    rounded = (magnitude + ((1 << dropped - 1) - 1) + ((magnitude >> dropped) & 1)) >> dropped
    normal = rounded - (_BIAS - 1 + layout.minexp << layout.nmant)
    tiny = float(layout.smallest_normal)
    subnormal = (abs(number).minimum(tiny) / float(layout.smallest_subnormal)).rint().cast(UINT32)
    code = (abs(number) < tiny).where(subnormal, normal)
    largest = _code_of(float(layout.max), dtype)
    beyond = largest if saturate or not _holds(np.nan, dtype) else largest + 1  # infinity, or else NaN
    code = code.minimum(beyond)
    signed = code | (bits >> 31 << layout.bits - 1)
    if dtype.name.endswith("uz"):  # the pattern of -0 is their NaN
        signed = code.equals(0).where(code, signed)
    not_a_number = const(_code_of(np.nan, dtype), UINT32)
    if _holds(np.nan, dtype):
        not_a_number |= bits >> 31 << layout.bits - 1
    return (magnitude > 0x7F800000).where(not_a_number, signed).cast(f"u{dtype.itemsize}")


def _encode_exponent(magnitude: Value, saturate: bool, round_mode: str) -> Value:
    carry = {"up": (1 << _MANTISSA) - 1, "down": 0, "nearest": 1 << _MANTISSA - 1}[round_mode]
    smallest = 1 << _MANTISSA - 1  # 2^-127 is a subnormal float32
    code = (magnitude + carry) >> _MANTISSA
    if round_mode == "nearest":
        code = (magnitude < smallest + smallest // 2).where(0, code)
    code = (magnitude <= smallest).where(0, code)
    code = code.minimum(254) if saturate else (magnitude < smallest).where(255, code.minimum(255))
    return (magnitude > 0x7F800000).where(255, code)
