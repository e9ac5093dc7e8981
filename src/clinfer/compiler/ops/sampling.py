"""Reading an image between its pixels, at places that come from data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT32, is_float
from clinfer.compiler.ir.indexing import Index, ravel
from clinfer.compiler.ir.notes import assume_at_least, assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import (
    as_float,
    checked_index,
    choose,
    open_size,
    require,
    require_choice,
    require_rank,
    require_shape,
)
from clinfer.compiler.ops.convolution import add_bias, convolve
from clinfer.compiler.ops.registry import MICROSOFT, operator
from clinfer.compiler.ops.resize import cubic
from clinfer.compiler.ops.windows import sliding_window

Tap = tuple[Value, Value]  # a whole coordinate, still as a float, and its weight
_MOST_SAMPLES = 4096  # along one side of a bin


def _nearest_taps(coordinate: Value) -> list[Tap]:
    return [(coordinate.rint(), as_value(1, coordinate.dtype))]


def _linear_taps(coordinate: Value) -> list[Tap]:
    whole = coordinate.floor()
    return [(whole, 1 - (coordinate - whole)), (whole + 1, coordinate - whole)]


def _cubic_taps(coordinate: Value) -> list[Tap]:
    whole = coordinate.floor()
    return [(whole + step, cubic(coordinate - whole - step)) for step in (-1, 0, 1, 2)]


def _weighted(x: Tensor, leading: Index, taps: Sequence[Sequence[Tap]], *, zeros: bool) -> Iterator[Value]:
    """Each neighbour times its weight. Outside the image it is 0, or else the nearest pixel."""
    for corner in itertools.product(*taps):
        places, inside = [], as_value(True, bool)
        for (whole, _), size in zip(corner, x.shape[len(leading) :], strict=True):
            inside &= (whole >= 0) & (whole < size)
            places.append(values.lookup((whole > 0).where(whole.minimum(size), 0).cast(INT32), size))
        term = x.at(*leading, *places) * reduce(Value.__mul__, (weight for _, weight in corner))
        yield inside.where(term, 0) if zeros else term


def _reflect(coordinate: Value, low: float, span: Value) -> Value:
    folded = abs(coordinate - low).rem(2 * span)
    return (span > 0).where(low + folded.minimum(2 * span - folded), 0)


@operator("GridSample", widen=True)
@operator("GridSample", domain=MICROSOFT, widen=True)
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    rank = x.rank - 2
    require(rank > 0, "its input is no image")
    require_shape(grid, [x.shape[0], *grid.shape[1 : rank + 1], rank], "grid")
    require_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    modes: dict[str, Callable[[Value], list[Tap]]] = {
        "nearest": _nearest_taps,
        "linear": _linear_taps,
        "cubic": _cubic_taps,
    }
    taps_of = choose("mode", mode.removeprefix("bi"), modes)
    image = as_float(x)

    def taps(normalised: Value, size: Size) -> list[Tap]:
        span = as_value(size - bool(align_corners), image.dtype)
        low = 0.0 if align_corners else -0.5
        coordinate = (normalised + 1) * span / 2 + low
        if padding_mode == "reflection" and taps_of is _cubic_taps:
            return [(_reflect(whole, low, span), weight) for whole, weight in taps_of(coordinate)]
        if padding_mode == "reflection":
            coordinate = _reflect(coordinate, low, span)
        if padding_mode != "zeros" and taps_of is not _cubic_taps:
            coordinate = coordinate.clip(0, size - 1)
        return taps_of(coordinate)

    def element(item: Size, channel: Size, *place: Size) -> Value:
        point = [grid.at(item, *place, rank - 1 - axis).cast(image.dtype) for axis in range(rank)]
        around = list(map(taps, point, x.shape[2:]))
        return reduce(Value.__add__, _weighted(image, (item, channel), around, zeros=padding_mode == "zeros"))

    result = compute((*x.shape[:2], *grid.shape[1:-1]), element)
    return result if is_float(x.dtype) else result.cast(x.dtype)


@operator("RoiAlign", widen=True, since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    require_rank(x, "X", 4)
    require_shape(rois, [batch_indices.size, 4], "rois")
    require_choice("mode", mode, "avg", "max")
    shift = choose(
        "coordinate mode", coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0}
    )
    bins = (output_height, output_width)

    def start(roi: Size, axis: int) -> Value:
        return rois.at(roi, 1 - axis) * spatial_scale - shift

    def bin_size(roi: Size, axis: int) -> Value:
        extent = rois.at(roi, 3 - axis) * spatial_scale - shift - start(roi, axis)
        return (extent if shift else extent.maximum(1)) / bins[axis]

    def samples(roi: Size, axis: int) -> Value:
        return as_value(sampling_ratio, x.dtype) if sampling_ratio > 0 else bin_size(roi, axis).ceil()

    most: Size = sampling_ratio
    if sampling_ratio <= 0:
        counts = compute(rois.shape[:1], lambda roi: samples(roi, 0).maximum(samples(roi, 1)))
        counts = (counts > 0).where(counts.minimum(_MOST_SAMPLES + 1), 0)
        most = open_size(build.reduce_axes("greatest", counts, [0]).maximum(1).cast(INT32), low=0)
    assume_at_least(_MOST_SAMPLES, most, "a bin would take more than {} samples a side", _MOST_SAMPLES)

    def term(index: Index, sample: Index) -> Value:
        roi, channel, *place = index
        used, inside, taps = as_value(True, bool), as_value(True, bool), []
        for axis, size in enumerate(x.shape[2:]):
            step, count = bin_size(roi, axis), samples(roi, axis)
            coordinate = (
                start(roi, axis) + step * place[axis] + (as_value(sample[axis], x.dtype) + 0.5) * step / count
            )
            used &= count > sample[axis]
            inside &= (coordinate >= -1) & (coordinate <= size)
            taps.append(_linear_taps(coordinate.clip(0, size - 1)))
        item = checked_index(batch_indices.at(roi), x.shape[0], wraps=False)
        corners = _weighted(x, (item, channel), taps, zeros=False)
        if mode == "max":
            return used.where(inside.where(reduce(Value.maximum, corners), 0), -np.inf)
        return (used & inside).where(reduce(Value.__add__, corners) / (samples(roi, 0) * samples(roi, 1)), 0)

    shape = (rois.shape[0], x.shape[1], *bins)
    if 0 in shape:
        return build.full(shape, 0, x.dtype)
    result = build.reduce("sum" if mode == "avg" else "greatest", shape, [most, most], term)
    return result if mode == "avg" else result.equals(-np.inf).where(0, result)


operator("RoiAlign", widen=True)(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@operator("DeformConv", widen=True, ignores=("kernel_shape",))
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Any,
) -> Tensor:
    """The samples are laid out as channels, tap after tap, and a 1×1 convolution sums them."""
    window = sliding_window(x.shape[2:], weight.shape[2:], **geometry)
    (batch, channels), rank, area = x.shape[:2], x.rank - 2, sizes.product(window.kernel)
    require(offset_group > 0, "it has no offset groups")
    assume_equal(
        channels % offset_group, 0, "{} channels don't make {} offset groups", channels, offset_group
    )
    require_shape(offset, [batch, offset_group * area * rank, *window.output], "offset")
    if mask is not None:
        require_shape(mask, [batch, offset_group * area, *window.output], "mask")

    require(group > 0, "it has no groups")
    depth = weight.shape[1]
    assume_equal(channels, group * depth, "{} channels don't fit weights of {}", channels, weight.shape)

    def sample(item: Size, part: Size, *rest: Size) -> Value:
        tap, channel, place = rest[:rank], part * depth + rest[rank], rest[rank + 1 :]
        slot = channel // (channels // offset_group) * area + ravel(tap, window.kernel)
        taps = [
            _linear_taps(offset.at(item, slot * rank + axis, *place) + regular)
            for axis, regular in enumerate(window.source(place, tap))
        ]
        value = reduce(Value.__add__, _weighted(x, (item, channel), taps, zeros=True))
        return value if mask is None else value * mask.at(item, slot, *place)

    samples = compute((batch, group, *window.kernel, depth, *window.output), sample)
    samples = build.reshape(samples, (batch, group * area * depth, *window.output))
    filters = build.transpose(weight, [0, *range(2, x.rank), 1])
    filters = build.reshape(filters, (weight.shape[0], area * depth, *[1] * rank))
    return add_bias(convolve(samples, filters, sliding_window(window.output, [1] * rank), group), bias)
