"""A small, deep product before a norm is cut along its depth. The norm adds up the parts."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.rewriting import masked, reductions_in, substitute
from clinfer.compiler.ir.sizes import Size, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, in_order
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.target import Traits
from clinfer.compiler.schedule.weights import is_constant

_TILE_ROWS, _TILE_COLUMNS, _STEP = 64, 64, 64  # of what a work-group does well
_SHALLOWEST, _FEWEST_ROWS = 384, 32


def cut_depths(outputs: Sequence[Tensor], traits: Traits, spared: Collection[Tensor]) -> set[Tensor]:
    """Gives the partial sums, which may cancel, and so must be stored in fp32."""
    partial = set()
    tensors, readers = in_order(outputs), defaultdict[Tensor, list[Tensor]](list)
    for tensor in tensors:
        for source in tensor.sources:
            readers[source].append(tensor)
    for tensor in tensors:
        product = tensor.definition
        if not isinstance(product, Contract) or tensor in spared:
            continue
        if (parts := _parts(product, traits)) > 1 and _ends_in_a_norm(tensor, readers, outputs):
            partial.add(_cut(tensor, product, parts))
    return partial


def _parts(product: Contract, traits: Traits) -> int:
    is_plain = product.in_floats and not (product.blocks or product.paired or product.left.mask)
    if not (is_plain and is_constant(product.right) and product.columns == product.axes[-1:]):
        return 1
    rows, columns, depth = count(product.axes[:-1]), count(product.columns), count(product.inner)
    if len(product.inner) > 1 or not sizes.is_static([rows, columns, depth]) or rows < _FEWEST_ROWS:
        return 1
    tiles = math.ceil(int(rows) / _TILE_ROWS) * math.ceil(int(columns) / _TILE_COLUMNS)
    even = (parts for parts in (4, 3, 2) if depth % (parts * _STEP) == 0 and depth >= parts * _SHALLOWEST)
    return next((parts for parts in even if tiles * parts <= traits.lanes), 1)


def _ends_in_a_norm(
    tensor: Tensor, readers: Mapping[Tensor, list[Tensor]], outputs: Sequence[Tensor]
) -> bool:
    """Through elementwise steps that nothing else reads, so that no other kernel has to add the parts."""
    while tensor not in outputs and all(isinstance(item.definition, Map) for item in readers[tensor]):
        if any(_sums_rows_of(item, tensor) for item in readers[tensor]):
            return True
        if len(readers[tensor]) != 1 or readers[tensor][0].size != tensor.size:
            return False
        (tensor,) = readers[tensor]
    return False


def _sums_rows_of(reader: Tensor, tensor: Tensor) -> bool:
    assert isinstance(reader.definition, Map)
    lengths = [count(part.args[1]) for part in reductions_in(reader.definition.body)]
    return lengths == [tensor.shape[-1]] and reader.size * lengths[0] == tensor.size


def partial_sums(tensor: Tensor, product: Contract, parts: Size, share: Size) -> Tensor:
    """With a first axis for the parts, each of which takes `share` of the depth, or what is left of it."""
    (depth,) = product.inner

    def operands(index: Index, inner: Index) -> tuple[Value, Value]:
        place = index[0] * share + inner[0]
        places = dict(zip(product.axes, index[1:], strict=True)) | {depth: place}
        left, right = substitute((product.left, product.right), places)
        mask = values.inside([place], [depth.extent])
        return masked(left, mask), masked(right, mask)

    sums = build.contract((parts, *tensor.shape), [share], operands, FLOAT32)
    sums.nodes = tensor.nodes
    return sums


def _cut(tensor: Tensor, product: Contract, parts: int) -> Tensor:
    sums = partial_sums(tensor, product, parts, count(product.inner) // parts)
    first, *rest = (sums.at(part, *map(position, product.axes)) for part in range(parts))
    tensor.define(Map(product.axes, product.finished(sum(rest, first))))
    return sums
