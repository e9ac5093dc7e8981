"""Rewrites of products with constant weights: scales and biases fold in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, compute, in_order
from clinfer.compiler.ir.values import Value, const, loads_in
from clinfer.compiler.schedule.peaks import peaks_of
from clinfer.compiler.schedule.precision import FAINTEST_WEIGHTS, LARGEST_HALF


def is_constant(value: Value) -> bool:
    return not value.symbols and all(load.source.is_constant for load in loads_in(value))


def orient_products(outputs: Sequence[Tensor]) -> None:
    """Put weights on the right, where they are packed. A product with one column is a plain reduction."""
    for tensor in in_order(outputs):
        product = tensor.definition
        if not isinstance(product, Contract) or not product.in_floats:
            continue
        swapped = replace(product, left=product.right, right=product.left)
        if (is_constant(product.left) and not is_constant(product.right)) and swapped.columns:
            tensor.define(swapped)
        elif not product.columns:
            tensor.define(Map(product.axes, product.body))


def tabulated(value: Value, axes: Sequence[Atom]) -> Tensor:
    return compute(
        [axis.extent for axis in axes], lambda *index: substitute(value, dict(zip(axes, index, strict=True)))
    )


def _precomputed(value: Value, order: Sequence[Atom]) -> Value:
    axes = [axis for axis in order if axis in value.axes]
    return value if value.op in ("const", "load") else tabulated(value, axes).at(*map(position, axes))


def _as_affine(value: Value, variable: Value) -> tuple[Value, Value] | None:
    """`value` as `variable * scale + shift`, both constant."""
    if value is variable:
        return const(1, value.dtype), const(0, value.dtype)
    if value.op not in ("add", "sub", "mul", "div"):
        return None
    inner, known = value.args
    if is_constant(inner) and value.op in ("add", "mul"):
        inner, known = known, inner
    found = _as_affine(inner, variable) if is_constant(known) else None
    if found is None:
        return None
    scale, shift = found
    scaled = Value.combine(value.op, scale, known) if value.op in ("mul", "div") else scale
    return scaled, Value.combine(value.op, shift, known)


def fold_scales_and_biases(outputs: Sequence[Tensor]) -> None:
    tensors = in_order(outputs)
    readers = Counter([*outputs, *(source for tensor in tensors for source in tensor.sources)])
    for tensor in tensors:
        step = tensor.definition
        if not isinstance(step, Map):
            continue
        for source in tensor.sources:
            product = source.definition
            if not isinstance(product, Contract) or readers[source] > 1 or source.shape != tensor.shape:
                continue
            index = tuple(map(position, product.axes))
            value, result = tensor.inlined(index), source.load(index)
            folded = _continued(product, value, result) if product.in_bytes else None
            if folded := folded or _with_constants(product, value, result):
                tensor.define(folded)
                tensor.nodes = (*source.nodes, *tensor.nodes)
                break


def _continued(product: Contract, value: Value, result: Value) -> Contract | None:
    """An integer sum's next step, if it is the next in `Contract.finished`. It needn't be constant."""
    if product.is_exact and value is result.cast(FLOAT32):
        return replace(product, offset=product.bias + product.offset, bias=const(0, FLOAT32))
    other = next((arg for arg in value.args if isinstance(arg, Value) and arg is not result), None)
    if (
        other is None
        or result not in value.args
        or len(value.args) != 2
        or not other.axes <= {*product.columns}
    ):
        return None
    if any(load.source is result.source for load in loads_in(other)) or not product.bias.is_number(0):
        return None
    if value.op == "add":
        return replace(product, bias=other)
    is_first = value.op == "mul" and not product.is_exact and isinstance(product.scale, int)
    return replace(product, scale=other) if is_first else None


def _with_constants(product: Contract, value: Value, result: Value) -> Contract | None:
    affine = _as_affine(value, result)
    fixed = (*product.finishing[:2], *[product.right] * product.in_floats)
    if affine is None or product.is_exact or not all(map(is_constant, fixed)):
        return None
    parts = (*affine, *product.finishing[:2])
    return _folded(product, *affine) if all(part.axes <= product.right.axes for part in parts) else None


def _folded(product: Contract, scale: Value, shift: Value) -> Contract | None:
    """A scale must be finite and keep the bias so. It joins the weights only if half can still hold them."""
    order = (*product.axes, *product.inner)
    bias = _precomputed(product.bias * scale + shift, order)
    if scale.is_number(1):
        return replace(product, bias=bias)
    scale = _precomputed(scale * product.scale, order)
    factors = np.abs(_table(scale, product))
    if not (np.isfinite(factors).all() and np.isfinite(_table(bias, product)).all()):
        return None
    if (
        np.abs(_table(product.bias, product)).max() > LARGEST_HALF
    ):  # it may cancel the sum, whose digits then count
        return None
    if not product.in_floats:
        return replace(product, bias=bias, scale=scale)
    before = column_peaks(product)
    with np.errstate(all="ignore"):
        after = before * factors
    fits = (after <= LARGEST_HALF) & ((after >= np.minimum(before, FAINTEST_WEIGHTS)) | (factors == 0))
    if fits.all() and (weights := _precomputed(product.right * scale, order)).op == "load":
        return replace(product, right=weights, bias=bias, scale=1)
    return replace(product, bias=bias, scale=scale)


def weight_axes(product: Contract) -> list[Atom]:
    return [axis for axis in product.axes if axis in product.right.axes]


def _table(value: Value, product: Contract) -> np.ndarray:
    return evaluate(tabulated(value, weight_axes(product)))


def column_peaks(product: Contract) -> np.ndarray:
    """The size of the largest weight in each sum, by `weight_axes`."""
    return peaks_of(product.right, weight_axes(product), product.inner)
