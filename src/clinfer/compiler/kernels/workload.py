"""The least arithmetic and memory traffic that a group needs: its place on the roofline."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import MEANINGS, REDUCTIONS
from clinfer.compiler.ir.ragged import ragged_length, usual_length
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.groups import Buffer, Group, Product, Routine, buffers_of, count, loads_of


def flops_of(group: Group) -> Size:
    core = group.core
    if isinstance(core, Product) and core.window:
        pixels = count((*core.rows, *core.columns))
        return 2 * pixels * count(core.inner) + flops_of(replace(group, core=None))
    if isinstance(core, Product):
        return 2 * count(group.axes) * count(core.inner)
    if isinstance(core, Attention):
        return 2 * count(core.axes[:-1]) * core.keys.extent * (core.depth.extent + core.axes[-1].extent)
    if isinstance(core, Routine) and core.call.kind == "recurrence":
        return 2 * core.results[0].size * core.call.results[3].shape[2]  # each state meets each gate
    parts = list(walk(*(store.value for store in group.stores)))
    arithmetic = [part for part in parts if part.op in MEANINGS]
    terms = [part.args[0].axes | set(part.args[1]) for part in parts if part.op in REDUCTIONS]
    return sizes.total(map(_counter(parts), (*(part.axes for part in arithmetic), *terms)))


def _counter(parts: Iterable[Value]) -> Callable[[Iterable[Atom]], Size]:
    """How many of the points along some axes a group with these values visits."""
    reductions = (part for part in parts if part.op in REDUCTIONS)
    usual = {item.args[1][0]: usual_length(item) for item in reductions if ragged_length(item) is not None}
    return lambda axes: sizes.product(usual.get(axis, axis.extent) for axis in axes)


def bytes_of(group: Group) -> Size:
    """Each buffer once, but of a table only the rows that are looked up."""
    lookups = [load for load in loads_of(group) if sizes.reads_data(load.index[0])]
    visited = _counter(walk(*(store.value for store in group.stores)) if lookups else ())
    gathered = {load.source: visited(load.axes) for load in lookups}
    gathered |= {store.buffer: count(group.axes) for store in group.stores if sizes.reads_data(store.address)}
    return sizes.total(
        gathered.get(buffer, buffer.size) * buffer.dtype.itemsize for buffer in buffers_of(group)
    )


def tables_of(group: Group) -> list[Buffer]:
    """The buffers that it reads at places which come from data."""
    loads = loads_in(*(store.value for store in group.stores))
    return [load.source for load in loads if sizes.reads_data(load.index[0])]
