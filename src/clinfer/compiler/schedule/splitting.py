"""An axis that a reshape takes apart by division becomes two loops, along which the strides are steady."""

from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import Rewriter
from clinfer.compiler.ir.sizes import Atom, Expr, Size
from clinfer.compiler.ir.values import loads_in
from clinfer.compiler.schedule.groups import Group, Store

_SHORTEST_RUN = 8  # the innermost loop must still fill a vector


def split_divided_axes(group: Group, lanes: int) -> Group:
    while (found := _divided_axis(group, max(lanes, _SHORTEST_RUN))) is not None:
        group = split_axis(group, *found)
    return group


def split_axis(group: Group, axis: Atom, divisor: Size) -> Group:
    high, low = sizes.new_axis(axis.extent // divisor), sizes.new_axis(divisor)
    move, at = Rewriter({axis: high.expr * divisor + low.expr}), group.axes.index(axis)
    return replace(
        group,
        axes=(*group.axes[:at], high, low, *group.axes[at + 1 :]),
        stores=tuple(Store(item.buffer, move(item.address), move(item.value)) for item in group.stores),
    )


def _divided_axis(group: Group, shortest: int) -> tuple[Atom, Size] | None:
    loads = loads_in(*(store.value for store in group.stores))
    reads = [place for load in loads for place in (*load.index, *load.mask)]
    for place in (*(store.address for store in group.stores), *reads):
        for atom in place.atoms if isinstance(place, Expr) else ():
            if atom.kind not in ("div", "mod") or not atom.axes or sizes.axes_of(atom.extent):
                continue
            axis, divisor = getattr(atom.args[0], "atom", None), atom.extent
            if axis not in group.axes or axis in group.columns:
                continue
            long_enough = axis is not group.axes[-1] or sizes.estimate(divisor) >= shortest
            if long_enough and sizes.divide_exactly(axis.extent, divisor) not in (None, 0, 1):
                return axis, divisor
    return None
