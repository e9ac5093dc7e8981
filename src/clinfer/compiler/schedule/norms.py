"""A norm works out and stores an input that others read too, such as a transformer's residual sum."""

from collections.abc import Sequence
from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import flat_place, stride_along
from clinfer.compiler.ir.rewriting import Rewriter, substitute, walk
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.groups import Group, Store, buffers_of, count, loads_of
from clinfer.compiler.schedule.operands import places_of

_MOST_BUFFERS = 16
_CHEAP = ("load", "const", "cast", "add", "sub", "mul", "where", "holds")  # each pass over a row repeats them


def norm_with_its_input(maker: Group, norm: Group) -> Group | None:
    (made,) = maker.stores
    if maker.core or norm.core or not norm.columns or not _is_plain(maker):
        return None
    loads = [load for load in loads_of(norm) if load.source is made.buffer]
    if (
        not _reads_own_rows(norm, maker, loads)
        or len({*buffers_of(maker), *buffers_of(norm)}) > _MOST_BUFFERS
    ):
        return None
    *rows, column = norm.axes
    row, first = places_of(flat_place(rows), maker.axes[:-1]), flat_place(rows) * column.extent

    def element(address: Size) -> Value:
        return substitute(made.value, row | {maker.axes[-1]: address - first})

    inline = Rewriter(known={load: element(load.index[0]) for load in loads})
    stores = [replace(store, value=inline(store.value)) for store in norm.stores]
    stores.append(Store(made.buffer, flat_place(norm.axes), element(flat_place(norm.axes))))
    return replace(norm, stores=tuple(stores), nodes=(*maker.nodes, *norm.nodes))


def _reads_own_rows(norm: Group, maker: Group, loads: Sequence[Value]) -> bool:
    """Whether the norm has the maker's rows, and each load runs along one."""
    if norm.columns != norm.axes[-1:]:
        return False
    *rows, column = norm.axes
    is_alike = count(norm.axes) == count(maker.axes) == maker.stores[0].buffer.size
    along = [getattr(load.index[0] - flat_place(rows) * column.extent, "atom", None) for load in loads]
    return (
        is_alike
        and column.extent == maker.axes[-1].extent
        and column in along
        and all(axis and axis.kind == "axis" and axis.extent == column.extent for axis in along)
        and not any(load.mask for load in loads)
    )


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
