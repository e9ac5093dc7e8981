"""A pooling or depthwise filter runs inside the product before it, whose wide result then stays on chip."""

from dataclasses import replace

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32, is_float
from clinfer.compiler.ir.indexing import flat_place, ravel, stride_along
from clinfer.compiler.ir.rewriting import Rewriter, walk
from clinfer.compiler.ir.sizes import Atom, Size, axes_of, position
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.groups import (
    Group,
    Product,
    Slide,
    Window,
    count,
    pixel_at,
)
from clinfer.compiler.schedule.target import Target

_LONGEST_REACH = 5


def product_with_window(first: Group, second: Group, target: Target) -> Group | None:
    """Nothing else reads what the first stores."""
    product, (pixel,) = first.core, first.stores
    if not isinstance(product, Product) or not _makes_images(product, first):
        return None
    if not second.windowed or len(second.axes) < 3:
        return None
    parts = list(walk(*(store.value for store in second.stores)))
    windows = [part for part in parts if part.op in REDUCTIONS]
    reads = [part for part in parts if part.op == "load" and part.source is pixel.buffer]
    if (
        len(windows) != 1
        or len(reads) != 1
        or {reads[0].dtype, pixel.value.dtype} != {FLOAT32}
        or pixel.buffer.dtype not in (FLOAT16, FLOAT32)
    ):
        return None
    ((term, taps),), (read,) = (window.args for window in windows), reads
    *images, line, column, channel = second.axes
    others = [load for load in loads_in(term) if load is not read]
    if (
        len(taps) != 2
        or not read.axes >= {*taps}
        or any(not load.axes <= {*taps, channel} for load in others)
    ):
        return None
    height, width, channels = (axis.extent for axis in (*product.rows[-2:], *product.columns))
    down, across = _slide(read, line, taps[0], width * channels), _slide(read, column, taps[1], channels)
    if not (down and across) or (count(images), channel.extent) != (count(product.rows[:-2]), channels):
        return None
    place = [
        position(axis) * slide.stride + position(tap) - slide.padding
        for axis, tap, slide in zip((line, column), taps, (down, across), strict=True)
    ]
    address = ravel([flat_place(images), *place, position(channel)], [count(images), height, width, channels])
    if read.index[0] != address or {*read.mask} != {*values.inside(place, (height, width))}:
        return None
    core = replace(product, window=Window(pixel.value, (down, across)))
    from_chip = Rewriter(known={read: pixel_at(place[0], place[1], position(channel))})
    stores = tuple(replace(store, value=from_chip(store.value)) for store in second.stores)
    both = Group(second.axes, (), core, stores, (*first.nodes, *second.nodes))
    return both if target.slides_window(first, both) else None


def _makes_images(product: Product, group: Group) -> bool:
    (pixel,) = group.stores
    return (
        not (product.batch or product.paired or product.winograd or product.prologue or product.window)
        and is_float(product.format.sums)
        and not product.format.bits
        and len(product.rows) >= 2
        and len(product.columns) == 1
        and isinstance(count(product.columns), int)
        and not pixel.mask
        and pixel.address == flat_place([*product.rows, *product.columns])
        and pixel.buffer.size == count([*product.rows, *product.columns])
    )


def _slide(read: Value, axis: Atom, tap: Atom, pitch: Size) -> Slide | None:
    """A guess, which the caller checks against the address."""
    stride = sizes.divide_exactly(stride_along(read.index[0], axis) or 0, pitch)
    if not isinstance(stride, int) or not isinstance(tap.extent, int):
        return None
    starts = [
        axis.expr * stride + tap.expr - margin for margin in read.mask if axes_of(margin) == {axis, tap}
    ]
    padding = next((start for start in starts if isinstance(start, int)), 0)
    return Slide(stride, tap.extent, padding) if 0 < stride <= tap.extent <= _LONGEST_REACH else None
