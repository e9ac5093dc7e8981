"""Keeps the worth of a product's columns whose weights are all tiny, where it can show.

Half loses such weights, and a CPU zeroes subnormal ones, as Intel's take a hundred times as long over one.
That is far below rounding beside an ordinary weight, or once the column's results are summed with ordinary
ones. It shows where they first reach an output, a logarithm, a divisor, a comparison or huge weights.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import new_axis, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, constant, in_order
from clinfer.compiler.ir.values import Value, holds
from clinfer.compiler.schedule.precision import FAINTEST_WEIGHTS
from clinfer.compiler.schedule.weights import column_peaks, is_constant, tabulated, weight_axes

DWARFING = 2.0**-64  # beside a weight this large, a subnormal one is far below rounding
_MAGNIFYING = ("log", "pow", "sqrt", "lt", "le", "eq", "cast", "bitcast", "floor", "ceil", "rem")


def exposed_products(outputs: Sequence[Tensor]) -> dict[Tensor, np.ndarray]:
    """Those whose faint columns would show, each with its columns' peaks."""
    exposed, found = set(outputs), {}
    for tensor in reversed(in_order(outputs)):
        definition = tensor.definition
        if isinstance(definition, Contract) and definition.in_floats and is_constant(definition.right):
            peaks = column_peaks(definition)
            if tensor in exposed:
                found[tensor] = peaks
            magnifies = peaks.max() > 1 / FAINTEST_WEIGHTS
        else:
            magnifies = (
                tensor in exposed
                or not isinstance(definition, Map)
                or any(map(_magnifies, walk(definition.body)))
            )
        if magnifies:
            exposed.update(tensor.sources)
    return found


def _magnifies(value: Value) -> bool:
    """A sigmoid's divisor, which is a sum, is never small."""
    by_small = value.op == "div" and value.args[1].op not in ("const", "add")
    return value.reads_data and (by_small or value.op in _MAGNIFYING)


def is_faint_for_half(peaks: np.ndarray) -> bool:
    return bool(((peaks > 0) & (peaks < FAINTEST_WEIGHTS)).any())


def lift_subnormal_columns(tensor: Tensor, peaks: np.ndarray) -> None:
    if (is_faint := peaks < DWARFING).any():
        _divide_columns(tensor, np.where(is_faint, DWARFING, 1))


def level_columns(tensor: Tensor) -> None:
    """With each peak just under a half, no product of a weight and a half is much fainter than that half."""
    assert isinstance(tensor.definition, Contract)
    _, exponents = np.frexp(column_peaks(tensor.definition))
    _divide_columns(tensor, np.ldexp(2.0, exponents.clip(-40, 40)))


def _divide_columns(tensor: Tensor, powers_of_two: np.ndarray) -> None:
    """With a scale of its own, the product's bias is left as it is too."""
    product = tensor.definition
    assert isinstance(product, Contract)
    scale = constant(powers_of_two, np.float32).load([*map(position, weight_axes(product))])
    axes = [*weight_axes(product), *product.inner]
    weights = tabulated(product.right / scale, axes).load([*map(position, axes)])
    scale, bias, columns = scale * product.scale, product.bias, weight_axes(product)
    if bias.axes and is_constant(scale + bias) and (scale + bias).axes <= {*columns}:
        # One table for both, since each argument slows a launch.
        which = new_axis(2)
        both = tabulated(holds(which.expr - 1).where(bias, scale), [which, *columns])
        scale, bias = (both.load([number, *map(position, columns)]) for number in (0, 1))
    tensor.define(replace(product, right=weights, scale=scale, bias=bias))
