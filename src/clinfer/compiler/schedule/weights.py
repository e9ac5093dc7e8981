"""Rewrites of products with constant weights: scales and biases fold in, and siblings merge."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.rewriting import loads_in, substitute
from clinfer.compiler.ir.sizes import Atom, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, compute, in_order
from clinfer.compiler.ir.values import Value, const
from clinfer.compiler.schedule.precision import FAINTEST_WEIGHTS, LARGEST_HALF
from clinfer.compiler.schedule.views import through_views

_LEAST_SIBLINGS = 3  # two are often a gated pair, which is better off with one in the other's epilogue


def is_constant(value: Value) -> bool:
    return not value.symbols and all(load.source.is_constant for load in loads_in(value))


def columns_of(product: Contract) -> tuple[Atom, ...]:
    return tuple(
        axis for axis in product.axes if axis in product.right.axes and axis not in product.left.axes
    )


def orient_products(outputs: Sequence[Tensor]) -> None:
    """Put weights on the right, where they are packed. A product with one column is a plain reduction."""
    for tensor in in_order(outputs):
        product = tensor.definition
        if not isinstance(product, Contract):
            continue
        swapped = replace(product, left=product.right, right=product.left)
        if (is_constant(product.left) and not is_constant(product.right)) and columns_of(swapped):
            tensor.define(swapped)
        elif not columns_of(product):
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
        varying = [source for source in tensor.sources if not source.is_constant]
        if not isinstance(step, Map) or len(varying) != 1:
            continue
        source = varying[0]
        product = source.definition
        if not isinstance(product, Contract) or readers[source] > 1 or source.shape != tensor.shape:
            continue
        index = tuple(map(position, product.axes))
        affine = _as_affine(tensor.inlined(index), source.load(index))
        if affine is None or product.is_exact or not is_constant(product.right):
            continue
        scale, shift = affine
        if (scale.axes | shift.axes) <= product.right.axes and (folded := _folded(product, scale, shift)):
            tensor.define(folded)
            tensor.nodes = (*source.nodes, *tensor.nodes)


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
    weights = evaluate(tabulated(product.right, [*weight_axes(product), *product.inner]))
    inner = tuple(range(-len(product.inner), 0))
    return np.maximum(weights.max(inner), -weights.min(inner))


def merge_sibling_products(outputs: Sequence[Tensor]) -> None:
    """Products of one matrix with several weights (Q, K and V) become slices of one wider product."""
    families: dict[tuple, list[Tensor]] = defaultdict(list)
    shared: dict[tuple, tuple[Atom, ...]] = {}
    for tensor in in_order(outputs):
        product = tensor.definition
        if not isinstance(product, Contract) or len(product.inner) != 1 or not is_constant(product.right):
            continue
        is_plain = product.right.axes == {product.axes[-1], product.inner[0]} and isinstance(
            product.scale, int
        )
        if is_plain and columns_of(product):
            own = (*product.axes[:-1], *product.inner)
            axes = shared.setdefault(tuple(axis.extent for axis in own), own)
            *_, left = through_views(
                substitute(product.left, dict(zip(own, map(position, axes), strict=True)))
            )
            families[left, axes, tensor.dtype].append(tensor)
    for siblings in families.values():
        if len(siblings) >= _LEAST_SIBLINGS:
            _merge(siblings)


def _merge(siblings: list[Tensor]) -> None:
    products = [tensor.definition for tensor in siblings if isinstance(tensor.definition, Contract)]
    weights = build.concat([tabulated(item.right, (item.axes[-1], *item.inner)) for item in products], 0)
    biases = build.concat([tabulated(item.bias, item.axes[-1:]) for item in products], 0)
    first, column = products[0], sizes.new_axis(weights.shape[0])
    wide = replace(
        first,
        axes=(*first.axes[:-1], column),
        right=weights.load((column.expr, first.inner[0].expr)),
        bias=biases.at(column.expr),
    )
    merged = Tensor((*siblings[0].shape[:-1], column.extent), siblings[0].dtype, wide)
    merged.nodes = tuple(node for tensor in siblings for node in tensor.nodes)
    start: sizes.Size = 0
    for tensor in siblings:
        tensor.define(build.narrow(merged, merged.rank - 1, start, tensor.shape[-1]).definition)
        tensor.nodes = ()
        start += tensor.shape[-1]
