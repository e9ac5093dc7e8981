"""Products of one matrix with several weights (Q, K and V) become slices of one wider product."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.arithmetic import MEANINGS
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, in_order
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.views import through_views
from clinfer.compiler.schedule.weights import is_constant, tabulated

_LEAST_SIBLINGS = 3  # two are often a gated pair, which `pairs` merges


def merge_sibling_products(outputs: Sequence[Tensor]) -> None:
    for siblings in families_of(in_order(outputs)):
        if len(siblings) >= _LEAST_SIBLINGS:
            merge(siblings)


def families_of(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """The products with one matrix of weights each, by what they multiply."""
    families: dict[tuple, list[Tensor]] = defaultdict(list)
    shared: dict[tuple, tuple[Atom, ...]] = {}
    for tensor in tensors:
        product = tensor.definition
        if not isinstance(product, Contract) or len(product.inner) != 1 or not is_constant(product.right):
            continue
        if product.right.axes == {product.axes[-1], product.inner[0]} and product.columns:
            own = (*product.axes[:-1], *product.inner)
            axes = shared.setdefault(tuple(axis.extent for axis in own), own)
            *_, left = through_views(
                substitute(product.left, dict(zip(own, map(position, axes), strict=True)))
            )
            blocks = product.blocks
            packing = blocks and (
                blocks.bits,
                blocks.size,
                blocks.scales.dtype,
                getattr(blocks.zeros, "dtype", blocks.zeros),
            )
            families[left, axes, tensor.dtype, product.right.dtype, packing].append(tensor)
    return [*families.values()]


def merge(siblings: Sequence[Tensor]) -> Tensor | None:
    products = [tensor.definition for tensor in siblings if isinstance(tensor.definition, Contract)]
    first, own = products[0], [item.axes[-1] for item in products]
    column = sizes.new_axis(sizes.total(axis.extent for axis in own))
    finishing = [
        _joined(parts, own, column) for parts in zip(*(item.finishing for item in products), strict=True)
    ]
    bias, scale, offset = finishing
    if bias is None or scale is None or offset is None:
        return None
    weights = build.concat([tabulated(item.right, (item.axes[-1], *item.inner)) for item in products], 0)
    wide = replace(
        first,
        axes=(*first.axes[:-1], column),
        right=weights.load((column.expr, first.inner[0].expr)),
        bias=bias,
        scale=1 if scale.is_number(1) else scale,
        offset=0 if offset.is_number(0) else offset,
    )
    if first.blocks:
        tables = [(item.blocks.scales, item.blocks.zeros) for item in products if item.blocks]
        scales, zeros = (
            build.concat(parts, 0) if isinstance(parts[0], Tensor) else parts[0]
            for parts in zip(*tables, strict=True)
        )
        wide = replace(wide, blocks=replace(first.blocks, scales=scales, zeros=zeros))
    merged = Tensor((*siblings[0].shape[:-1], column.extent), siblings[0].dtype, wide)
    merged.nodes = tuple(node for tensor in siblings for node in tensor.nodes)
    start: sizes.Size = 0
    for tensor in siblings:
        tensor.define(build.narrow(merged, merged.rank - 1, start, tensor.shape[-1]).definition)
        tensor.nodes = ()
        start += tensor.shape[-1]
    return merged


def _joined(parts: Sequence[Value], own: Sequence[Atom], column: Atom) -> Value | None:
    """One expression for all the columns, if the siblings' own differ only in their constants."""
    if len(set(parts)) == 1 and not parts[0].axes:
        return parts[0]
    if all(is_constant(part) and part.axes <= {axis} for part, axis in zip(parts, own, strict=True)):
        return build.concat([tabulated(part, [axis]) for part, axis in zip(parts, own, strict=True)], 0).at(
            column.expr
        )
    if all(part.op == "load" and isinstance(part.source.definition, Map) for part in parts):
        return _joined([part.source.inlined(part.index) for part in parts], own, column)
    op = parts[0].op
    if op not in MEANINGS or any(part.op != op for part in parts):
        return None
    operands = [_joined(each, own, column) for each in zip(*(part.args for part in parts), strict=True)]
    return None if any(item is None for item in operands) else Value.combine(op, *operands)
