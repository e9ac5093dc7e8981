"""Weights of a few bits, packed into bytes, with a scale for each block."""

import ml_dtypes
import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, INT32, UINT8, is_float
from clinfer.compiler.ir.notes import assume_at_least, assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, constant
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import (
    axis_of,
    checked_index,
    choose,
    require,
    require_choice,
    require_shape,
)
from clinfer.compiler.ops.gathers import gather
from clinfer.compiler.ops.microsoft.fused import plus
from clinfer.compiler.ops.narrow_types import number_in, weight_in
from clinfer.compiler.ops.products import matmul, transposed
from clinfer.compiler.ops.quantisation import dequantised
from clinfer.compiler.ops.registry import MICROSOFT, operator

_UNSIGNED = {2: np.dtype(ml_dtypes.uint2), 4: np.dtype(ml_dtypes.uint4), 8: UINT8}
_FLOAT4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_NORMAL_FLOAT4 = [
    -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip
_LEVELS = {0: [*_FLOAT4, *(-level for level in _FLOAT4)], 1: _NORMAL_FLOAT4}


def _bits_of(byte: Value, place: Size, bits: int) -> Value:
    """Number `place` of a row, from its byte. Each byte holds several, from its low bits up."""
    each, whole = 8 // bits, byte.cast(INT32)
    return whole if each == 1 else (whole >> values.as_value(place % each * bits, INT32)) & (2**bits - 1)


@operator("MatMulNBits", domain=MICROSOFT, ignores=("accuracy_level",))
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
) -> Tensor:
    require_choice("number of bits", bits, 2, 4, 8)
    require(block_size > 0 and block_size * bits % 8 == 0, f"its block size {block_size} is no whole bytes")
    blocks, unsigned = int(sizes.ceil_div(k, block_size)), _UNSIGNED[bits]
    require(x.rank, "a scalar is no matrix")
    assume_equal(x.shape[-1], k, "its input of {} doesn't fit weights of {} rows", x.shape, k)
    codes = _unpacked(_as_matrix(packed, n, blocks * block_size * bits // 8, "B"), k, bits)
    scales = _as_matrix(scales, n, blocks, "scales")
    if zeros is None:
        zeros = constant(2 ** (bits - 1), unsigned)
    elif is_float(zeros.dtype):
        zeros = _as_matrix(zeros, n, blocks, "zero_points")
    else:
        zeros = _unpacked(_as_matrix(zeros, n, sizes.ceil_div(blocks * bits, 8), "zero_points"), blocks, bits)
    if groups is None:
        return plus(matmul(x, transposed(dequantised(codes, scales, zeros, x.dtype, 1, block_size))), bias)
    assume_at_least(groups.size, k, "its g_idx is too short")

    def weight(row: Size, column: Size) -> Value:
        block = checked_index(groups.at(row), blocks, wraps=False)
        zero = number_in(zeros, (column, block)[: zeros.rank])
        return (number_in(codes, (column, row)) - zero) * scales.at(column, block)

    return plus(matmul(x, compute((k, n), weight, x.dtype, at_run_time=True)), bias)


def _as_matrix(tensor: Tensor, rows: int, length: Size, name: str) -> Tensor:
    assume_equal(
        tensor.size, rows * length, f"its {name} of {{}} should have {rows} x {length} elements", tensor.shape
    )
    return build.reshape(tensor, (rows, length))


def _unpacked(packed: Tensor, length: int, bits: int) -> Tensor:
    """Each byte holds several codes, from its low bits up."""
    parts = compute(
        (*packed.shape, 8 // bits),
        lambda row, byte, part: (packed.at(row, byte) >> values.as_value(part * bits, UINT8)) & (2**bits - 1),
        _UNSIGNED[bits],
    )
    return build.narrow(build.reshape(parts, (packed.shape[0], packed.shape[1] * 8 // bits)), 1, 0, length)


@operator("MatMulBnb4", domain=MICROSOFT, ignores=("training_mode",))
def matmul_bitsandbytes(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    trans_b: int = 1,
) -> Tensor:
    """Each half of a byte, the high one first, picks one of 16 levels."""
    require(block_size > 0, "its block size is not positive")
    levels = constant(choose("quant_type", quant_type, _LEVELS), FLOAT32)
    packed = build.reshape(packed, [sizes.ceil_div(n * k, 2)])
    scales = build.reshape(scales, [sizes.ceil_div(n * k, block_size)])

    def weight(row: Size, column: Size) -> Value:
        place = column * k + row if trans_b else row * k + column
        code = _bits_of(packed.at(place // 2), place + 1, 4)
        return levels.at(values.lookup(code, 16)) * scales.at(place // block_size)

    return matmul(x, compute((k, n) if trans_b else (n, k), weight, x.dtype, at_run_time=True))


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require_choice("number of bits", bits, 2, 4, 8)
    require(block_size > 0, "its block size is not positive")
    axis, packed = axis_of(quantize_axis, data.rank), data.dtype == UINT8
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits if packed else 1))
    blocks = build.replaced(shape, axis, sizes.ceil_div(shape[axis], block_size))
    require_shape(scales, blocks, "scales")
    if zeros is not None:
        require_shape(
            zeros, (*blocks[:-1], sizes.ceil_div(blocks[-1] * bits, 8)) if packed else blocks, "zero_points"
        )

    def number(tensor: Tensor, index: tuple[Size, ...]) -> Value:
        if not packed:
            return weight_in(tensor, index)
        return _bits_of(tensor.at(*index[:-1], index[-1] // (8 // bits)), index[-1], bits).cast(FLOAT32)

    def element(*index: Size) -> Value:
        block = build.replaced(index, axis, index[axis] // block_size)
        zero = 2 ** (bits - 1) * packed if zeros is None else number(zeros, block)
        return (number(data, index) - zero) * scales.at(*block)

    table = compute(shape, element, scales.dtype, at_run_time=True)
    return gather(table, indices, axis=gather_axis)
