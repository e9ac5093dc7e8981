"""Finds the products that can take quantised operands as they are stored, however the model spells them.

Activations become unsigned bytes and weights signed ones. Their zero points then move out of the sum:
Σ(a - α)(b - β) = Σab - α·Σb - β·Σ(a - α). Integers wrap alike on both sides, so that is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, INT8, INT32, UINT8, is_byte, is_float, is_raw
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.rewriting import replace_loads, substitute, walk
from clinfer.compiler.ir.signs import SIGN, unsigned, with_other_sign
from clinfer.compiler.ir.sizes import Atom, position
from clinfer.compiler.ir.tensor import (
    Blocks,
    Contract,
    Map,
    Quantised,
    Tensor,
    broadcast_index,
    compute,
    in_order,
)
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.formats import BYTES, PIECE
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.operands import with_padding_stored
from clinfer.compiler.schedule.precision import is_window
from clinfer.compiler.schedule.target import Target
from clinfer.compiler.schedule.views import through_views
from clinfer.compiler.schedule.weights import is_constant, tabulated

_DEEPEST = 2**31 // 255**2  # with more terms a sum may wrap, which only an integer operator may do


@dataclass(frozen=True)
class _Operand:
    """A product's read of a quantised tensor."""

    parts: Quantised
    load: Value

    def code(self, codes: Tensor) -> Value:
        return codes.load(broadcast_index(self.load.index, codes.shape), self.load.mask)

    def factor(self, tensor: Tensor | None, otherwise: int) -> Value:
        if tensor is None:
            return values.const(otherwise, INT32)
        return tensor.at(*self.parts.places(self.load.index, tensor))

    @property
    def scale(self) -> Value:
        return self.factor(self.parts.scale, 1).cast(FLOAT32)

    @property
    def zero(self) -> Value:
        return self.factor(self.parts.zero, 0)

    def is_steady(self, inner: Sequence[Atom]) -> bool:
        return (self.scale.axes | self.zero.axes).isdisjoint(inner)


def _operand(load: Value) -> _Operand | None:
    for item in through_views(load):
        parts = item.source.definition.quantised if isinstance(item.source.definition, Map) else None
        if parts and not (parts.scale is not None and is_raw(parts.scale.dtype)):
            return _Operand(parts, item)
    return None


def use_codes(outputs: Sequence[Tensor], target: Target) -> dict[Tensor, str]:
    """Gives the products whose quantised weights must be widened after all, each with the reason."""
    widened: dict[Tensor, str] = {}
    signs: dict[Tensor, Tensor] = {}
    for tensor in in_order(outputs):
        product = tensor.definition
        if isinstance(product, Map) and any(map(_filters, walk(product.body))):
            _fold_filters(tensor, product)
        if not isinstance(product, Contract) or tensor.is_constant:
            continue
        left, right = _operand(product.left), _operand(product.right)
        if left and left.parts.codes.is_constant and not (right and right.parts.codes.is_constant):
            product, left, right = replace(product, left=product.right, right=product.left), right, left
        reason = _why_not_bytes(product, left, right)
        if left and right and not reason:
            tensor.define(_in_bytes(product, left, right, target.operand_rules(BYTES).centre, signs))
        elif product.is_exact:
            tensor.define(Map(product.axes, product.body))
        elif right and right.parts.codes.is_constant:
            if other := _why_not_blocks(product, right):
                widened[tensor] = f"{reason}, and {other}"
            else:
                tensor.define(_in_blocks(product, right))
    return widened


def _why_not_bytes(product: Contract, left: _Operand | None, right: _Operand | None) -> str:
    if left is None or right is None:
        return "its input is not quantised"
    if not (is_byte(left.parts.codes.dtype) and is_byte(right.parts.codes.dtype)):
        return f"its operands are {left.parts.codes.dtype} and {right.parts.codes.dtype}"
    if is_float(right.zero.dtype):
        return "its zero points are not whole"
    if not (left.is_steady(product.inner) and right.is_steady(product.inner)):
        return "its scales change along the sum"
    if not product.columns or right.load.mask or (left.load.mask and left.zero.axes):
        return "it is no plain matrix product or convolution"
    if not product.is_exact and sizes.bounds(count(product.inner))[1] > _DEEPEST:
        return "its sums could pass 32 bits"
    return ""


def _in_bytes(
    product: Contract, left: _Operand, right: _Operand, centre: int, signs: dict[Tensor, Tensor]
) -> Contract:
    def as_type(operand: _Operand, dtype: np.dtype) -> tuple[Value, Value]:
        codes, zero = operand.parts.codes, operand.zero.cast(INT32)
        if codes.dtype == dtype:
            return operand.code(codes), _plain(zero)
        if codes not in signs:
            signs[codes] = unsigned(codes) if dtype == UINT8 else with_other_sign(codes)
        return operand.code(signs[codes]), _plain(zero + (SIGN if dtype == UINT8 else -SIGN))

    def summed(term: Value) -> Value:
        total = values.reduced("sum", term, product.inner)
        axes = [axis for axis in product.axes if axis in total.axes]
        return tabulated(total, axes).at(*map(position, axes))

    (a, a_zero), (b, b_zero) = as_type(left, UINT8), as_type(right, INT8)
    if a.mask and not a_zero.is_number(0):  # a kernel pads with 0
        a = _padded(a, a_zero.cast(UINT8), product)
    offset = values.const(0, INT32)
    if not a_zero.is_number(centre):
        offset += (centre - a_zero) * summed(b.cast(INT32))
    if not b_zero.is_number(0):
        offset -= b_zero * summed(a.cast(INT32) - a_zero)
    scale = 1 if product.is_exact else left.scale * right.scale
    return replace(product, left=a, right=b, scale=scale, offset=offset, centre=centre)


def _padded(load: Value, fill: Value, product: Contract) -> Value:
    if (padded := with_padding_stored(load, fill)) is not None:
        return padded
    axes = [axis for axis in (*product.axes, *product.inner) if axis in load.axes]
    return tabulated(values.holds(*load.mask).where(load, fill), axes).load([*map(position, axes)])


def _plain(value: Value) -> Value:
    """A number, if it is the same one for every channel."""
    if value.op == "const" or not is_constant(value):
        return value
    table = evaluate(tabulated(value, [*value.axes]))
    return values.const(table.flat[0], value.dtype) if (table == table.flat[0]).all() else value


def _why_not_blocks(product: Contract, right: _Operand) -> str:
    parts, columns = right.parts, product.columns
    if "int" not in parts.codes.dtype.name or ml_dtypes.iinfo(parts.codes.dtype).bits > 8:
        return f"its weights are {parts.codes.dtype}"
    if (
        len(columns) != 1
        or right.load.axes != {*columns, product.inner[0]}
        or right.load.mask
        or product.left.mask
    ):
        return "it is no product with one matrix"
    if not sizes.is_static([*(axis.extent for axis in right.load.axes)]) or right.load.symbols:
        return "its weights are cut at run time"
    if not (is_constant(right.scale) and is_constant(right.zero)):
        return "its scales are inputs"
    if (
        is_float(right.zero.dtype)
        and not np.isin(evaluate(tabulated(right.zero, [*right.zero.axes])), range(256)).all()
    ):
        return "its zero points are not whole"
    if right.is_steady(product.inner):
        return ""
    if not parts.block or right.load.index[parts.axis] != position(product.inner[0]):
        return "its blocks don't lie along the sum"
    if any(
        stride_along(place, product.inner[0]) != 0
        for axis, place in enumerate(right.load.index)
        if axis != parts.axis
    ):
        return "its blocks don't lie along the sum"
    return (
        ""
        if parts.block % PIECE == 0 or 2 * parts.block == PIECE
        else f"its blocks have {parts.block} weights"
    )


def _in_blocks(product: Contract, right: _Operand) -> Contract:
    (column,), (depth,), parts = product.columns, product.inner, right.parts
    limits = ml_dtypes.iinfo(parts.codes.dtype)
    size = int(sizes.round_up(depth.extent, PIECE)) if right.is_steady(product.inner) else parts.block
    block = sizes.new_axis(sizes.ceil_div(depth.extent, size))

    def table(value: Value, dtype: np.dtype) -> Tensor:
        return tabulated(substitute(value, {depth: position(block) * size}), (column, block)).cast(dtype)

    def raised(code: Value) -> Value:
        """A narrow type is stored as its bits."""
        return (code.bitcast(UINT8) ^ -int(limits.min)) & (2**limits.bits - 1)

    zero = _plain(right.zero if is_float(right.zero.dtype) else raised(right.zero.cast(UINT8)))
    is_whole = zero.op == "const" and float(zero.number).is_integer()
    zeros = int(zero.number) if is_whole else table(zero, zero.dtype)
    scales = table(
        right.scale, parts.scale.dtype if parts.scale is not None and is_float(parts.scale.dtype) else FLOAT32
    )
    codes = tabulated(raised(right.code(parts.codes)), (column, depth)).load((column.expr, depth.expr))
    return replace(product, right=codes, blocks=Blocks(limits.bits, size, scales, zeros))


def _filters(value: Value) -> bool:
    return value.op == "sum" and is_window(value)


def _fold_filters(tensor: Tensor, window: Map) -> None:
    """A depthwise convolution's few weights are kept as floats."""

    def folded(load: Value) -> Value:
        weights = _operand(load)
        if weights is None or not all(item.is_constant for item in weights.load.source.sources):
            return load
        source = weights.load.source
        return compute(source.shape, lambda *at: source.inlined(at), source.dtype).load(
            weights.load.index, weights.load.mask
        )

    tensor.define(replace(window, body=replace_loads(window.body, folded)))
