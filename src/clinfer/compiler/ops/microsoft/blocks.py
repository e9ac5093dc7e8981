"""Weights of a few bits, packed into bytes, with a scale for each block."""

from collections.abc import Callable

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, INT32, UINT8, is_float
from clinfer.compiler.ir.indexing import Index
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
from clinfer.compiler.ops.narrow_types import decode
from clinfer.compiler.ops.products import matmul
from clinfer.compiler.ops.registry import MICROSOFT, operator

_PANEL = 64  # columns whose bytes lie side by side: a cache line
_FEW_ROWS = 4  # with no more, widening the weights into memory costs more than it saves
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
    blocks = sizes.ceil_div(k, block_size)
    block_bytes, each = block_size * bits // 8, 8 // bits
    packed = _in_panels(build.reshape(packed, (n, blocks * block_bytes)))
    scales = _in_panels(build.reshape(scales, (n, blocks)))
    if zeros is not None:
        length = blocks if is_float(zeros.dtype) else sizes.ceil_div(blocks, each)
        zeros = _in_panels(build.reshape(zeros, (n, length)))
    require(x.rank, "a scalar is no matrix")
    assume_equal(x.shape[-1], k, "its input of {} doesn't fit weights of {} rows", x.shape, k)
    if groups is not None:
        assume_at_least(groups.size, k, "its g_idx is too short")

    def weight(row: Size, panel: Size, column: Size) -> Value:
        def field(tensor: Tensor, place: Size) -> Value:
            return _bits_of(tensor.at(panel, place // each, column), place, bits).cast(FLOAT32)

        block = row // block_size if groups is None else checked_index(groups.at(row), blocks, wraps=False)
        zero: Value | int = 2 ** (bits - 1)
        if zeros is not None:
            zero = zeros.at(panel, block, column) if is_float(zeros.dtype) else field(zeros, block)
        return (field(packed, row) - zero) * scales.at(panel, block, column)

    def widened(used: Size) -> Tensor:
        def element(row: Size, column: Size) -> Value:
            return weight(row, column // _PANEL, column % _PANEL)

        return matmul(x, compute((k, n * used), element, x.dtype, at_run_time=True))

    def direct(used: Size) -> Tensor:
        def term(index: Index, inner: Index) -> Value:
            first = inner[0] * block_size + inner[1] * each
            rows = [first + part for part in range(each)]
            head, *rest = (x.padded(*index[:-2], row) * weight(row, *index[-2:]) for row in rows)
            return sum(rest, head)

        shape = (*x.shape[:-1], packed.shape[0] * used, _PANEL)
        total = build.reduce("sum", shape, (blocks, block_bytes), term, x.dtype)
        return build.narrow(build.reshape(total, (*shape[:-2], shape[-2] * _PANEL)), x.rank - 1, 0, n * used)

    return plus(_by_rows(x, direct, widened) if groups is None else widened(1), bias)


def _in_panels(matrix: Tensor) -> Tensor:
    """(column, row) as (panel, row, column), so that a vector of columns is one read."""
    shape = (sizes.ceil_div(matrix.shape[0], _PANEL), matrix.shape[1], _PANEL)
    return compute(
        shape, lambda panel, row, column: matrix.padded(panel * _PANEL + column, row), matrix.dtype
    )


def _by_rows(x: Tensor, few: Callable[[Size], Tensor], many: Callable[[Size], Tensor]) -> Tensor:
    """If the rows are open, both ways are planned. The one not used gets 0, and has no columns."""
    is_many = sizes.clamp(sizes.product(x.shape[:-1]) - _FEW_ROWS, 0, 1)
    if is_many == 0:
        return few(1)
    if is_many == 1 or sizes.estimate(is_many) == 0:
        return many(1)
    small, large = few(1 - is_many), many(is_many)

    def element(*index: Size) -> Value:
        return large.at(*index, mask=(is_many - 1,)) + small.at(*index, mask=(-is_many,))

    return compute((*x.shape[:-1], small.shape[-1] + large.shape[-1]), element, x.dtype)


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
            return decode(tensor.at(*index), tensor.dtype).cast(FLOAT32)
        return _bits_of(tensor.at(*index[:-1], index[-1] // (8 // bits)), index[-1], bits).cast(FLOAT32)

    def element(*index: Size) -> Value:
        block = build.replaced(index, axis, index[axis] // block_size)
        zero = 2 ** (bits - 1) * packed if zeros is None else number(zeros, block)
        return (number(data, index) - zero) * scales.at(*block)

    table = compute(shape, element, scales.dtype, at_run_time=True)
    return gather(table, indices, axis=gather_axis)
