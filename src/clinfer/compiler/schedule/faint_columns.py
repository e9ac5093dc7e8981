"""Keeps the worth of a product's columns whose weights are all subnormal, where it can show.

Subnormal weights are zeroed on a CPU, as Intel's take a hundred times as long over one. That is far below
rounding beside an ordinary weight, or once the column's results are summed with ordinary ones. Where they
can reach an output, a logarithm, a divisor or a comparison first, the column is scaled up instead.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, constant, in_order
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.weights import column_peaks, is_constant, tabulated, weight_axes

DWARFING = 2.0**-64  # beside a weight this large, a subnormal one is far below rounding
_MAGNIFYING = ("log", "pow", "sqrt", "lt", "le", "eq", "cast", "bitcast", "floor", "ceil", "rem")


def lift_faint_columns(outputs: Sequence[Tensor]) -> None:
    exposed = set(outputs)
    for tensor in reversed(in_order(outputs)):
        definition = tensor.definition
        if isinstance(definition, Contract) and is_constant(definition.right):
            if tensor in exposed and not definition.is_exact:
                _lift(tensor, definition)
        elif (
            tensor in exposed
            or not isinstance(definition, Map)
            or any(map(_magnifies, walk(definition.body)))
        ):
            exposed.update(tensor.sources)


def _magnifies(value: Value) -> bool:
    """A sigmoid's divisor, which is a sum, is never small."""
    by_small = value.op == "div" and value.args[1].op not in ("const", "add")
    return value.reads_data and (by_small or value.op in _MAGNIFYING)


def _lift(tensor: Tensor, product: Contract) -> None:
    """With a scale of its own, the product's bias is left as it is too."""
    is_faint = column_peaks(product) < DWARFING
    if is_faint.any():
        scale = constant(np.where(is_faint, DWARFING, 1), np.float32).load(
            [*map(position, weight_axes(product))]
        )
        axes = [*weight_axes(product), *product.inner]
        weights = tabulated(product.right / scale, axes).load([*map(position, axes)])
        tensor.define(replace(product, right=weights, scale=scale * product.scale))
