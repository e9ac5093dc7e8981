"""With few rows, a product's work-groups each work out the norm before it, which saves that a launch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.indexing import ravel, stride_along
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.values import loads_in
from clinfer.compiler.schedule.groups import Group, Product, ReadSizes, buffers_of, count
from clinfer.compiler.schedule.target import Target

_FEW_ROWS, _SHORTEST = 16, 64


def fuse_prologues(steps: Sequence[Group | ReadSizes], target: Target) -> list[Group | ReadSizes]:
    users = Counter(buffer for step in steps if isinstance(step, Group) for buffer in buffers_of(step))
    fused: list[Group | ReadSizes] = []
    for step in steps:
        before = fused[-1] if fused else None
        if (
            isinstance(step, Group)
            and isinstance(step.core, Product)
            and isinstance(before, Group)
            and _makes_rows(before, step.core)
        ):
            store, product = before.stores[0], step.core
            is_private = users[store.buffer] == 2 and store.buffer not in buffers_of(replace(step, core=None))
            if is_private and target.stages_rows(product.format, int(count(product.inner))):
                fused[-1] = replace(
                    step, core=replace(product, prologue=before), nodes=(*before.nodes, *step.nodes)
                )
                continue
        fused.append(step)
    return fused


def _makes_rows(norm: Group, product: Product) -> bool:
    if norm.core or len(norm.stores) != 1 or len(norm.columns) != 1 or not product.is_one_matrix:
        return False
    (store,), rows = norm.stores, [axis for axis in norm.axes if axis not in norm.columns]
    return (
        store.buffer is product.left.source
        and store.buffer.role == "scratch"
        and not store.buffer.range_at
        and sizes.bounds(count(rows))[1] <= _FEW_ROWS
        and (count(rows), count(norm.columns)) == (count(product.rows), count(product.inner))
        and _runs_along(norm)
        and store.address == _flat([*rows, *norm.columns])
        and product.left.index[0] == _flat([*product.rows, *product.inner])
    )


def _runs_along(norm: Group) -> bool:
    """Whether it sums over whole rows, as they lie in memory."""
    reductions = [part.args for part in walk(norm.stores[0].value) if part.op in REDUCTIONS]
    return (
        bool(reductions)
        and all(
            len(axes) == 1
            and axes[0].extent == count(norm.columns)
            and all(stride_along(load.index[0], axes[0]) in (0, 1) for load in loads_in(term))
            and any(stride_along(load.index[0], axes[0]) for load in loads_in(term))
            for term, axes in reductions
        )
        and isinstance(count(norm.columns), int)
        and count(norm.columns) >= _SHORTEST
    )


def _flat(axes: Sequence[Atom]) -> Size:
    return ravel([*map(sizes.position, axes)], [axis.extent for axis in axes])
