"""Products of two activations whose shapes would leave a device's tiles empty, or most of it idle."""

import math
from collections.abc import Sequence

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.rewriting import at_open_sizes_of_one
from clinfer.compiler.ir.sizes import Atom, Size, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, in_order, new_axes
from clinfer.compiler.schedule.depths import partial_sums
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.target import Traits
from clinfer.compiler.schedule.weights import is_constant

_MANY_MATRICES, _FEW_ROWS, _FEW_COLUMNS = 64, 8, 16
_TILE, _STEP = 64, 64
_SHALLOWEST_PART, _FEWEST_PARTS = 512, 8


def reshape_thin_products(outputs: Sequence[Tensor], traits: Traits) -> set[Tensor]:
    """Gives the partial sums, which may cancel, and so must be stored in fp32."""
    partial = set()
    for tensor in in_order(outputs):
        product = tensor.definition
        if not (isinstance(product, Contract) and product.in_floats and len(product.inner) == 1):
            continue
        if product.is_exact or product.paired or is_constant(product.right):
            continue
        shared = product.left.axes & product.right.axes
        batch = count(tuple(axis for axis in product.axes if axis in shared))
        rows = count(tuple(axis for axis in product.axes if axis not in product.right.axes))
        columns, (depth,) = count(product.columns), product.inner
        is_tiny = sizes.bounds(rows)[1] <= _FEW_ROWS and sizes.bounds(columns)[1] <= _FEW_COLUMNS
        if is_tiny and sizes.estimate(batch) >= _MANY_MATRICES:  # packing would pad each to a whole tile
            tensor.define(Map(product.axes, product.body))
        elif sizes.is_static([rows, columns]):
            tiles = batch * math.ceil(int(rows) / _TILE) * math.ceil(int(columns) / _TILE)
            if _may_gain_by_parts(tiles, depth.extent, traits):
                partial.add(_cut(tensor, product, depth, _parts(tiles, depth.extent, traits)))
    return partial


def _may_gain_by_parts(tiles: Size, depth: Size, traits: Traits) -> bool:
    """A deep product with few results, as when channels attend to each other over all of an image."""
    is_image = any(len(factors) > 1 for factors in sizes.terms_of(depth))
    likely_depth = _FEWEST_PARTS * _SHALLOWEST_PART if is_image else sizes.estimate(depth)
    return _parts(sizes.estimate(at_open_sizes_of_one(tiles)), likely_depth, traits) >= _FEWEST_PARTS


def _parts(tiles: Size, depth: Size, traits: Traits) -> Size:
    """They follow the sizes of each run, so a large batch has no more partial sums than results."""
    return sizes.maximum(sizes.minimum(traits.lanes // sizes.maximum(tiles, 1), depth // _SHALLOWEST_PART), 1)


def _cut(tensor: Tensor, product: Contract, depth: Atom, parts: Size) -> Tensor:
    share = sizes.round_up(sizes.ceil_div(depth.extent, parts), _STEP)
    parts = sizes.ceil_div(depth.extent, share) if isinstance(share, int) else parts
    sums = partial_sums(tensor, product, parts, share)
    axes, part = new_axes([parts])
    total = values.reduced("sum", sums.at(*part, *map(position, product.axes)), axes)
    tensor.define(Map(product.axes, product.finished(total)))
    return sums
