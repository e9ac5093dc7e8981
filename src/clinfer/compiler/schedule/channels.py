"""A GPU's product reads whole vectors of channels. The layers before it make spare ones, which saves a copy.

A spare channel repeats the last, so it shows no value that the model doesn't make, until the product's
operand turns it into 0.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.rewriting import Rewriter, masked, substitute
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Contract, Map, Tensor, compute, in_order
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.views import dimension_along
from clinfer.compiler.schedule.weights import is_constant

_MOST_STEPS = 16  # from a product back to the one before
_Wider = dict[tuple[Tensor, int], Tensor]


class _Unfit(Exception):
    pass


def add_spare_channels(outputs: Sequence[Tensor], alignment: int) -> None:
    tensors = in_order(outputs)
    readers: dict[Tensor, set[Tensor | None]] = defaultdict(set, {tensor: {None} for tensor in outputs})
    for tensor in tensors:
        for source in tensor.sources:
            readers[source].add(tensor)
    for tensor in tensors:
        product = tensor.definition
        if not (isinstance(product, Contract) and _is_plain(product)) or tensor.is_constant:
            continue
        extent = product.inner[-1].extent
        if not isinstance(extent, int) or extent < alignment or extent % alignment == 0:
            continue
        made: _Wider = {}
        try:
            left = _wider_source(product.left, product.inner[-1], sizes.round_up(extent, alignment), made)
        except _Unfit:
            continue
        replaced = {item for item, _ in made if not item.is_constant}
        if replaced and all(readers[item] <= {tensor, *replaced} for item in replaced):
            _read_spare_channels(tensor, product, left)


def _is_plain(product: Contract) -> bool:
    return product.in_floats and not (product.is_exact or product.paired) and is_constant(product.right)


def _read_spare_channels(tensor: Tensor, product: Contract, wider: Tensor) -> None:
    *taps, channel = product.inner
    along = _dimension(product.left, channel)
    own = sizes.new_axis(wider.shape[along])
    operand = compute(
        wider.shape,
        lambda *at: values.holds(channel.extent - 1 - at[along]).where(wider.at(*at), 0.0),
        wider.dtype,
    )
    left, right = substitute((product.left, product.right), {channel: own.expr})
    tensor.define(
        replace(
            product,
            inner=(*taps, own),
            left=operand.load(left.index, left.mask),
            right=masked(right, (channel.extent - 1 - own.expr,)),
        )
    )


def _dimension(load: Value, axis: Atom) -> int:
    along = dimension_along(load, axis)
    if along is None or load.index[along] != axis.expr or load.source.shape[along] != axis.extent:
        raise _Unfit
    return along


def _wider_source(load: Value, axis: Atom, extent: Size, made: _Wider, steps: int = 0) -> Tensor:
    """The load's source, with more of the channels that `axis` steps through."""
    tensor, along = load.source, _dimension(load, axis)
    if (tensor, along) not in made:
        made[tensor, along] = _wider(tensor, along, extent, made, steps)
    return made[tensor, along]


def _wider(tensor: Tensor, along: int, extent: Size, made: _Wider, steps: int) -> Tensor:
    shape, definition = build.replaced(tensor.shape, along, extent), tensor.definition
    if tensor.is_constant:
        last = tensor.shape[along] - 1
        return compute(
            shape,
            lambda *at: tensor.at(*build.replaced(at, along, sizes.minimum(at[along], last))),
            tensor.dtype,
        )
    if steps > _MOST_STEPS or not isinstance(definition, Map | Contract):
        raise _Unfit
    axis, own = definition.axes[along], sizes.new_axis(extent)
    if isinstance(definition, Map):
        is_fit = not (definition.quantised or definition.at_run_time) and definition.body.dtype == FLOAT32
    else:
        is_fit = _is_plain(definition) and axis in definition.columns
    if not is_fit:
        raise _Unfit
    known = {
        load: _wider_source(load, axis, extent, made, steps + 1).load(
            substitute(load.index, {axis: own.expr}), load.mask
        )
        for load in loads_in(*definition.expressions)
        if axis in load.axes
    }
    move = Rewriter({axis: own.expr}, known=known)
    axes = tuple(own if item is axis else item for item in definition.axes)
    if isinstance(definition, Map):
        definition = Map(axes, move(definition.body))
    else:
        right, bias, scale = move(definition.right), move(definition.bias), move(definition.scale)
        definition = replace(definition, axes=axes, right=right, bias=bias, scale=scale)
    wider = Tensor(shape, tensor.dtype, definition)
    wider.nodes = tensor.nodes
    return wider
