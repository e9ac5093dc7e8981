"""A norm works out and stores an input that others read too, such as a transformer's residual sum."""

from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.rewriting import Rewriter, substitute, walk
from clinfer.compiler.ir.values import loads_in
from clinfer.compiler.schedule.groups import Group, Store, buffers_of, count, flat_place, loads_of
from clinfer.compiler.schedule.operands import places_of

_MOST_BUFFERS = 16
_CHEAP = ("load", "const", "cast", "add", "sub", "mul", "where", "holds")  # each pass over a row repeats them


def norm_with_its_input(maker: Group, norm: Group) -> Group | None:
    (made,) = maker.stores
    if maker.core or norm.core or len(norm.columns) != 1 or not _is_plain(maker):
        return None
    loads = [load for load in loads_of(norm) if load.source is made.buffer]
    *rows, column = norm.axes
    is_whole = norm.columns == (column,) and count(norm.axes) == count(maker.axes) == made.buffer.size
    if not (
        is_whole
        and column.extent == maker.axes[-1].extent
        and flat_place(norm.axes) in (load.index[0] for load in loads)
    ):
        return None
    first = flat_place(rows) * column.extent
    along = [getattr(load.index[0] - first, "atom", None) for load in loads]
    if any(load.mask for load in loads) or not all(
        axis and axis.kind == "axis" and axis.extent == column.extent for axis in along
    ):
        return None
    if len({*buffers_of(maker), *buffers_of(norm)}) > _MOST_BUFFERS:
        return None
    row = places_of(flat_place(rows), maker.axes[:-1])
    known = {load: substitute(made.value, row | {maker.axes[-1]: load.index[0] - first}) for load in loads}
    kept = Store(
        made.buffer, flat_place(norm.axes), substitute(made.value, row | {maker.axes[-1]: column.expr})
    )
    stores = (replace(store, value=Rewriter(known=known)(store.value)) for store in norm.stores)
    return replace(norm, stores=(*stores, kept), nodes=(*maker.nodes, *norm.nodes))


def _is_plain(maker: Group) -> bool:
    """Elementwise along rows that it reads and writes as they lie."""
    (made,) = maker.stores
    if (
        not maker.axes
        or made.buffer.role != "scratch"
        or made.buffer.range_at
        or made.buffer.dtype.kind != "f"
    ):
        return False
    last, loads = maker.axes[-1], loads_in(made.value)
    return (
        made.address == flat_place(maker.axes)
        and all(part.op in _CHEAP for part in walk(made.value))
        and not any(sizes.reads_data(load.index[0]) or load.source is made.buffer for load in loads)
        and all(stride_along(load.index[0], last) in (0, 1) for load in loads)
    )
