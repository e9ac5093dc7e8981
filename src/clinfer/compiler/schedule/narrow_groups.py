"""A convolution whose groups are narrower than a vector becomes a window, with several groups a vector."""

from collections.abc import Sequence

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom, Size, position
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, compute, in_order
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.precision import is_window
from clinfer.compiler.schedule.weights import is_constant

_FEWEST_MEMBERS = 4  # with fewer, filling a vector takes more loads than it saves multiplications


def join_narrow_groups(outputs: Sequence[Tensor], lanes: int) -> None:
    for tensor in in_order(outputs):
        product = tensor.definition
        if not (isinstance(product, Contract) and product.in_floats) or product.is_exact:
            continue
        groups = [axis for axis in product.axes if axis in product.left.axes & product.right.axes]
        if len(groups) != 1 or len(product.columns) != 1 or len(product.inner) < 2:
            continue
        (group,), (column,) = groups, product.columns
        if not (sizes.is_static([group.extent, column.extent]) and is_constant(product.right)):
            continue
        is_narrow = _FEWEST_MEMBERS <= column.extent < lanes and lanes % column.extent == 0
        if is_narrow and is_window(values.reduced("sum", product.left * product.right, product.inner)):
            _join(tensor, product, group, column)


def _join(tensor: Tensor, product: Contract, group: Atom, column: Atom) -> None:
    axes, members = [axis for axis in product.axes if axis is not column], column.extent
    *lines, tap, channel = product.inner  # neighbouring windows share loads along the last reduced axis
    body = product.finished(values.reduced("sum", product.left * product.right, (*lines, channel, tap)))

    def element(*index: Size) -> Value:
        places = dict(zip(axes, index, strict=True))
        return substitute(body, places | {group: places[group] // members, column: places[group] % members})

    joined = compute(
        [axis.extent * (members if axis is group else 1) for axis in axes], element, tensor.dtype
    )
    joined.nodes, tensor.nodes = tensor.nodes, ()
    index = (axis.expr * members + column.expr if axis is group else position(axis) for axis in axes)
    tensor.define(Map(product.axes, joined.at(*index)))
