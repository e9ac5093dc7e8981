"""Gives each product operands that its kernel can read: strided on the left, packed on the right."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.indexing import is_multiple, separate, stride_along, unravel
from clinfer.compiler.ir.rewriting import masked, substitute
from clinfer.compiler.ir.sizes import Atom, Size, axes_of, position
from clinfer.compiler.ir.tensor import Attention, Blocks, Contract, Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.formats import SINGLES, Format
from clinfer.compiler.schedule.groups import Factors, Product, count
from clinfer.compiler.schedule.target import Matrix, Target
from clinfer.compiler.schedule.views import dimension_along, through_views
from clinfer.compiler.schedule.weights import tabulated
from clinfer.compiler.schedule.winograd import transformed_filters
from clinfer.compiler.schedule.zeros import may_skip_zeros

_SHORT_RUN = 16  # with fewer channels than this, stepping from tap to tap costs more than a copy


def places_of(flat: Size, axes: Sequence[Atom]) -> dict[Atom, Size]:
    return dict(zip(axes, unravel(flat, [axis.extent for axis in axes]), strict=True))


def prepare_product(contract: Contract, target: Target, format: Format) -> Product:
    alignment = target.operand_rules(format).alignment
    readable = [
        load
        for load in through_views(contract.left)
        if _is_readable(load, contract.inner, alignment) and not (format.bits and load.mask)
    ]
    channels = contract.inner[-1]
    short = len(contract.inner) > 1 and sizes.estimate(channels.extent) < _SHORT_RUN
    if readable and not (short and readable[-1].mask and not alignment):
        contract = replace(contract, left=readable[-1])
    elif not alignment and (padded := with_padding_stored(contract.left)) is not None:
        contract = replace(contract, left=padded)
    else:
        fits_a_word = format.left.itemsize * alignment == 4  # a pixel's few channels are then one step
        contract = _with_runs_stored(contract, max(alignment, 1), short and not fits_a_word)
    columns = contract.columns
    batch = tuple(axis for axis in contract.axes if axis in contract.right.axes and axis not in columns)
    rows = tuple(axis for axis in contract.axes if axis not in batch + columns and axis.extent != 1)
    skips_zeros = target.traits.skips_zeros and format == SINGLES and may_skip_zeros(contract)
    may_transform = target.traits.has_winograd and format == SINGLES and not batch
    if (
        may_transform
        and (filters := transformed_filters(contract, rows, columns, skips_zeros=skips_zeros)) is not None
    ):
        points, depth, width = filters.shape
        packed = target.pack(Matrix(points, depth, width, filters.padded), format)
        first = packed.load((0,) * packed.rank)
        return Product(batch, rows, columns, contract.inner, contract.left, first, format, winograd=True)

    def element(batch_index: Size, depth: Size, column: Size) -> Value:
        places = places_of(batch_index, batch) | places_of(depth, contract.inner) | places_of(column, columns)
        mask = values.inside((depth, column), (count(contract.inner), count(columns)))
        return masked(substitute(contract.right, places), mask)

    packed = target.pack(Matrix(count(batch), count(contract.inner), count(columns), element), format)
    first = packed.load((0,) * packed.rank)
    product = Product(
        batch, rows, columns, contract.inner, contract.left, first, format, paired=contract.paired
    )
    if skips_zeros:
        return replace(product, skips_zeros=True)
    return (
        replace(product, factors=_factors(contract.blocks, target.traits.panel))
        if contract.blocks
        else product
    )


def _factors(blocks: Blocks, panel: int) -> Factors:
    """Stored as [panel of columns][block][column], so that they lie in the order of their use."""
    columns, length = blocks.scales.shape
    column, block = sizes.new_axis(sizes.round_up(columns, panel)), sizes.new_axis(length)

    def packed(table: Tensor | int) -> Value:
        if isinstance(table, int):
            return values.const(table, FLOAT32)
        shape = (sizes.ceil_div(columns, panel), length, panel)
        panels = compute(shape, lambda first, own, part: table.padded(first * panel + part, own), table.dtype)
        return panels.load((column.expr // panel, position(block), column.expr % panel)).cast(FLOAT32)

    return Factors(column, block, blocks.size, packed(blocks.scales), packed(blocks.zeros))


def prepare_attention(attention: Attention) -> Attention:
    def deepest(load: Value, axis: Atom) -> Value:
        plain = [
            item for item in through_views(load) if not item.mask and dimension_along(item, axis) is not None
        ]
        if plain:
            return plain[-1]
        axes = [*sorted(load.axes - {axis}, key=lambda item: item.serial), axis]
        return tabulated(load, axes).load([position(item) for item in axes])

    return replace(
        attention,
        query=deepest(attention.query, attention.depth),
        key=deepest(attention.key, attention.depth),
        value=deepest(attention.value, attention.axes[-1]),
    )


def _is_readable(load: Value, inner: tuple[Atom, ...], alignment: int) -> bool:
    channels = inner[-1]
    if any(separate(place, frozenset(inner)) is None for place in (*load.index, *load.mask)):
        return False
    if any(map(sizes.reads_data, load.index)):
        return False
    dimension = dimension_along(load, channels)
    if dimension is None:
        return False
    aligned = (load.index[dimension] - channels.expr, load.source.shape[dimension], channels.extent)
    return all(is_multiple(size, max(alignment, 1)) for size in aligned)


def _axes_in(places: Iterable[Size]) -> frozenset[Atom]:
    return frozenset().union(*map(axes_of, places))


def with_padding_stored(load: Value, fill: Value | int = 0) -> Value | None:
    """A load without a mask, from a copy of the tensor that has the padding around it."""
    steps = [stride_along(place, axis) for place in load.index for axis in load.axes]
    if not all(isinstance(step, int) and step >= 0 for step in steps):
        return None
    if not load.mask or load.mask != values.inside(load.index, load.source.shape):
        return None
    first = substitute(load.index, dict.fromkeys(load.axes, 0))
    last = substitute(load.index, {axis: axis.extent - 1 for axis in load.axes})
    copy = compute(
        [sizes.maximum(end - start + 1, 0) for start, end in zip(first, last, strict=True)],
        lambda *index: load.source.padded(
            *(place + start for place, start in zip(index, first, strict=True)), fill=fill
        ),
    )
    return copy.load([place - start for place, start in zip(load.index, first, strict=True)])


def _with_runs_stored(contract: Contract, alignment: int, short: bool) -> Contract:
    """Copy the left operand so that its last inner axes become one run, padded to the alignment."""
    left, inner = contract.left, contract.inner
    few = sizes.estimate(count(inner)) <= 2 * _SHORT_RUN
    for length in range(len(inner) if few else 1 + short, len(inner) + 1):
        folded = inner[-length:]
        gathered = [place for place in (*left.index, *left.mask) if not axes_of(place).isdisjoint(folded)]
        if _axes_in(gathered).isdisjoint(inner[:-length]):
            break
    outer = [axis for axis in contract.axes if axis in _axes_in(gathered)]
    kept = [number for number, place in enumerate(left.index) if axes_of(place).isdisjoint(folded)]
    run = sizes.new_axis(sizes.round_up(count(folded), alignment))

    def element(*index: Size) -> Value:
        places = dict(zip(outer, index[len(kept) : -1], strict=True)) | places_of(index[-1], folded)
        source_index = dict(enumerate(substitute(left.index, places))) | dict(zip(kept, index, strict=False))
        mask = substitute(tuple(margin for margin in left.mask if margin in gathered), places)
        return left.source.at(*source_index.values(), mask=(*mask, count(folded) - 1 - index[-1]))

    shape = [*(left.source.shape[number] for number in kept), *(axis.extent for axis in outer), run.extent]
    copy: Tensor = compute(shape, element, left.source.dtype)
    return replace(
        contract,
        inner=(*inner[:-length], run),
        left=copy.load(
            [*(left.index[number] for number in kept), *map(position, outer), run.expr],
            tuple(margin for margin in left.mask if margin not in gathered),
        ),
        right=masked(
            substitute(contract.right, places_of(run.expr, folded)), (count(folded) - 1 - run.expr,)
        ),
    )
