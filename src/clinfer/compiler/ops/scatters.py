"""Writing at indices that the model computes."""

from collections.abc import Sequence

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT32, INT64, computed_in, is_float
from clinfer.compiler.ir.indexing import ravel
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import (
    axis_of,
    checked_index,
    open_sizes,
    require,
    require_choice,
    require_shape,
)
from clinfer.compiler.ops.gathers import require_aligned
from clinfer.compiler.ops.registry import operator
from clinfer.compiler.ops.routines import around, scatter
from clinfer.compiler.ops.windows import per_axis


def _combined(data: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    require_choice("reduction", reduction, "none", "add", "mul", "max", "min", "mean")
    if reduction != "mean":
        return scatter(data, places, updates, reduction)
    wide = computed_in(data.dtype) if is_float(data.dtype) or data.dtype.itemsize == 8 else INT64
    total = scatter(data.cast(wide), places, updates.cast(wide), "add")
    count = scatter(build.full(data.shape, 1, wide), places, build.full(updates.shape, 1, wide), "add")
    mean = total / count
    return (mean if is_float(wide) else mean - (total.rem(count) < 0).cast(wide)).cast(data.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = axis_of(axis, data.rank)
    require_aligned(data, indices, axis)
    require_shape(updates, indices.shape, "updates")
    if 0 in indices.shape:
        return data
    shape = build.replaced(data.shape, axis, indices.shape[axis])  # the indices may cover only a corner
    trailing = data.shape[axis + 1 :]
    # PyTorch spells a scatter of whole slices by expanding its indices.
    in_slices = (
        sizes.is_static(trailing)
        and indices.shape[axis + 1 :] == trailing
        and not any(indices.varies[axis + 1 :])
    )
    marked = (*shape[: axis + 1], *[1] * len(trailing)) if in_slices else shape

    def place(*index: Size) -> Value:
        mask = values.inside(index, indices.shape)
        found = checked_index(indices.at(*index, mask=mask), data.shape[axis], mask=mask)
        return values.holds(*mask).where(as_value(found, INT32), -1)

    places = build.reshape(compute(marked, place), around(marked, axis))
    updates = build.reshape(compute(shape, updates.padded, updates.dtype), around(shape, axis))
    lines = build.reshape(data, around(data.shape, axis))
    return build.reshape(_combined(lines, places, updates, reduction), data.shape)


@operator("ScatterND")
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(
        indices.rank and int(indices.shape[-1]) <= data.rank, "its indices have more parts than it has axes"
    )
    depth = int(indices.shape[-1])
    require_shape(updates, (*indices.shape[:-1], *data.shape[depth:]), "updates")
    if 0 in updates.shape:
        return data

    def place(*index: Size) -> Value:
        found = [checked_index(indices.at(*index, part), data.shape[part]) for part in range(depth)]
        return as_value(ravel(found, data.shape[:depth]), INT32)

    places = compute(indices.shape[:-1], place)
    width = sizes.product(data.shape[depth:])
    rows = build.reshape(data, (1, sizes.product(data.shape[:depth]), width))
    updates = build.reshape(updates, (1, places.size, width))
    return build.reshape(
        _combined(rows, build.reshape(places, (1, places.size, 1)), updates, reduction), data.shape
    )


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = axis_of(axis, cache.rank)
    require_choice("mode", mode, "linear", "circular")
    room, length = cache.shape[axis], update.shape[axis]
    require_shape(update, build.replaced(cache.shape, axis, length), "update")
    assume_at_least(room, length, "its update is longer than its cache")
    if write_indices is not None:
        require_shape(write_indices, cache.shape[:1], "write_indices")

    def element(*index: Size) -> Value:
        start = as_value(0) if write_indices is None else write_indices.at(index[0])
        if mode == "linear":
            offset = as_value(index[axis] - checked_index(start, room - length + 1, wraps=False))
        else:
            offset = (index[axis] + room - start.rem(room)).rem(room)
        fresh = update.at(*build.replaced(index, axis, values.lookup(offset, length)))
        return ((offset >= 0) & (offset < length)).where(fresh, cache.at(*index))

    return compute(cache.shape, element, cache.dtype)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = x.rank - 2
    require_shape(indices, x.shape, "I")
    pads, strides = per_axis("pads", pads, 2 * rank, 0), per_axis("strides", strides, rank, 1)
    image = [
        (size - 1) * strides[axis] + kernel_shape[axis] - pads[axis] - pads[axis + rank]
        for axis, size in enumerate(x.shape[2:])
    ]
    shape = (*x.shape[:2], *image) if output_shape is None else open_sizes(output_shape, low=0)
    zeros = build.full([sizes.product(shape)], 0, x.dtype)
    flat = scatter_elements(zeros, build.reshape(indices, [x.size]), build.reshape(x, [x.size]))
    return build.reshape(flat, shape)
