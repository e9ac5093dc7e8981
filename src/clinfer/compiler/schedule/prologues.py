"""With few rows, a product's work-groups each work out the norm before it, which saves that a launch."""

from dataclasses import replace

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import flat_place, stride_along
from clinfer.compiler.ir.rewriting import reductions_in
from clinfer.compiler.ir.values import loads_in
from clinfer.compiler.schedule.groups import Group, Product, buffers_of, count
from clinfer.compiler.schedule.target import Target

_FEW_ROWS, _SHORTEST = 16, 64


def product_with_prologue(norm: Group, step: Group, target: Target) -> Group | None:
    """Nothing else reads what the norm stores."""
    product = step.core
    if not isinstance(product, Product) or not _makes_rows(norm, product):
        return None
    is_private = norm.stores[0].buffer not in buffers_of(replace(step, core=None))
    if not is_private or not target.stages_rows(product.format, int(count(product.inner))):
        return None
    return replace(step, core=replace(product, prologue=norm), nodes=(*norm.nodes, *step.nodes))


def _makes_rows(norm: Group, product: Product) -> bool:
    if norm.core or len(norm.columns) != 1 or not product.is_one_matrix:
        return False
    (store,), rows = norm.stores, [axis for axis in norm.axes if axis not in norm.columns]
    return (
        store.buffer is product.left.source
        and sizes.bounds(count(rows))[1] <= _FEW_ROWS
        and (count(rows), count(norm.columns)) == (count(product.rows), count(product.inner))
        and _runs_along(norm)
        and store.address == flat_place([*rows, *norm.columns])
        and product.left.index[0] == flat_place([*product.rows, *product.inner])
    )


def _runs_along(norm: Group) -> bool:
    """Whether it sums over whole rows, as they lie in memory."""
    reductions = [part.args for part in reductions_in(norm.stores[0].value)]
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
