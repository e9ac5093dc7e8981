"""A model's first groups, each cut into pieces that need only the same piece of a large input.

A group is cut along its outermost axis, which is usually a batch. It may read what an earlier one stored only
at `place * stride + rest`, where the stride spans the buffer and nothing else depends on the place. Addresses
stay inside their buffers at the first place and at the last, so `rest` is within one stride.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.rewriting import Rewriter
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.ir.values import Mask, Value
from clinfer.compiler.schedule.groups import Buffer, Group, Product, Routine, Store, Window, loads_of


def separable(groups: Sequence[Group], source: Buffer, pieces: int) -> Iterator[Group]:
    """The first groups, for as long as they can be cut."""
    arriving = {source}
    for group in groups:
        axes = _outermost(group)
        if not axes or any(axis.extent % pieces or axis.extent == pieces for axis in axes):
            return
        reads = [(load.source, load.index[0], load.mask) for load in loads_of(group)]
        writes = [(store.buffer, store.address, store.mask) for store in group.stores]
        if any(buffer.role != "scratch" or buffer.range_at for buffer, _, _ in writes):
            return
        arriving.update(buffer for buffer, _, _ in writes)
        if not all(_spans(axes, *access) for access in (*reads, *writes) if access[0] in arriving):
            return
        yield group


def piece_of(group: Group, number: int, pieces: int, own: Mapping[Buffer, Buffer]) -> Group:
    """`own` has the buffers that hold one piece at a time, by those that they stand for."""

    def within(buffer: Buffer, address: Size) -> tuple[Buffer, Size]:
        return (own[buffer], address - number * own[buffer].size) if buffer in own else (buffer, address)

    def moved(value: Value) -> Value:
        if value.op != "load":
            return value
        buffer, address = within(value.source, value.index[0])
        return values.load(buffer, [address], value.mask, value.dtype)

    def visit(node: Any) -> Any:
        match node:
            case Atom():
                return axes.get(node, node)
            case Value():
                return rewrite(node)
            case Store(buffer, address, value, mask):
                return Store(*within(buffer, rewrite(address)), rewrite(value), mask)
            case Group() | Product() | Attention() | Window():
                return replace(node, **{item.name: visit(getattr(node, item.name)) for item in fields(node)})
        return tuple(map(visit, node)) if type(node) is tuple else node

    axes = {axis: sizes.new_axis(axis.extent // pieces) for axis in _outermost(group)}
    rewrite = Rewriter({old: new.expr + number * new.extent for old, new in axes.items()}, moved)
    return visit(group)


def _outermost(group: Group) -> Collection[Atom]:
    """A window has an axis of its own for the product's images."""
    match group.core:
        case Product(window=window, rows=rows, batch=batch, prologue=None) if not batch:
            return {*rows[:1]} if not window else {rows[0], group.axes[0]} if len(rows) > 2 else ()
        case Attention(axes=axes):
            return axes[:1]
        case Product() | Routine():
            return ()
    return {*group.axes[:1]} - {*group.columns}


def _spans(axes: Collection[Atom], buffer: Buffer, address: Size, mask: Mask) -> bool:
    used = [axis for axis in axes if axis in sizes.axes_of(address)]
    if len(used) != 1 or any(used[0] in sizes.axes_of(margin) for margin in mask):
        return False
    return (stride_along(address, used[0]) or 0) * used[0].extent == buffer.size
