"""Groups that can be cut into equal pieces, each of which needs only its own piece of the buffers."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.rewriting import Rewriter
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.groups import Buffer, Group, Product, Routine, Store, Window


def piece_of(group: Group, pieces: int, parts: Mapping[Buffer, Buffer]) -> Group | None:
    """The one group that serves for each piece along the outermost axis, given that piece's `parts`.

    All pieces must come out alike, once their addresses count from their own parts. The first and the
    last both stay inside the whole buffer, which proves that no address leaves its part.
    """
    outermost = _outermost(group)
    if not outermost or any(axis.extent % pieces or axis.extent == pieces for axis in outermost):
        return None
    axes = {axis: sizes.new_axis(axis.extent // pieces) for axis in outermost}
    first = _piece(group, 0, axes, parts)
    return first if all(_piece(group, number, axes, parts) == first for number in range(1, pieces)) else None


def _outermost(group: Group) -> Collection[Atom]:
    """A window has an axis of its own for the product's images."""
    match group.core:
        case Product(window=window, rows=rows, batch=batch, prologue=None) if not batch:
            return {*rows[:1]} if not window else {rows[0], group.axes[0]} if len(rows) > 2 else ()
        case Attention(axes=axes) if len(axes) > 2:
            return axes[:1]
        case Product() | Attention() | Routine():
            return ()
    return {*group.axes[:1]} - {*group.columns}


def _piece(group: Group, number: int, axes: Mapping[Atom, Atom], parts: Mapping[Buffer, Buffer]) -> Group:
    def within(buffer: Buffer, address: Size) -> tuple[Buffer, Size]:
        return (
            (parts[buffer], address - number * parts[buffer].size) if buffer in parts else (buffer, address)
        )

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
                return Store(*within(buffer, rewrite(address)), rewrite(value), rewrite(mask))
            case Group() | Product() | Attention() | Window():
                return replace(node, **{item.name: visit(getattr(node, item.name)) for item in fields(node)})
        return tuple(map(visit, node)) if type(node) is tuple else node

    rewrite = Rewriter({old: new.expr + number * new.extent for old, new in axes.items()}, moved)
    return visit(group)
