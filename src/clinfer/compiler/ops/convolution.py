"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import computed_in
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.notes import assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, new_axes
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import along, numbers, open_sizes, require, require_choice, require_shape
from clinfer.compiler.ops.registry import operator
from clinfer.compiler.ops.windows import Window, per_axis, sliding_window, split_padding

_EXACT_IN_FLOATS = 2**24 // 255**2  # products of bytes


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    require_shape(bias, [x.shape[1]], "B")
    return x + along(bias, 1, x.rank)


def convolve(x: Tensor, weight: Tensor, window: Window, group: int, dtype: Any = None) -> Tensor:
    batch, (filters, depth) = x.shape[0], weight.shape[:2]
    reason = "an input of {} doesn't fit weights of {} in {} group(s)", x.shape, weight.shape, group
    require(group > 0, *reason)
    assume_equal(x.shape[1], depth * group, *reason)
    assume_equal(filters % group, 0, *reason)
    members = filters // group
    shape = (batch, filters, *window.output)
    dtype = dtype or x.dtype
    is_short = sizes.bounds(sizes.product(window.kernel))[1] <= _EXACT_IN_FLOATS

    def plain(index: Index, inner: Index) -> tuple[Value, Value]:
        (item, channel, *place), (*tap, source) = index, inner
        return x.padded(item, source, *window.source(place, tap)), weight.at(channel, source, *tap)

    def depthwise(index: Index, tap: Index) -> Value:
        item, channel, *place = index
        term = x.padded(item, channel // members, *window.source(place, tap)) * weight.at(channel, 0, *tap)
        return term if is_short else term.cast(computed_in(dtype))

    def grouped(index: Index, inner: Index) -> tuple[Value, Value]:
        (item, part, channel, *place), (*tap, source) = index, inner
        pixel = x.padded(item, part * depth + source, *window.source(place, tap))
        return pixel, weight.at(part * members + channel, source, *tap)

    if group == 1:
        return build.contract(shape, (*window.kernel, depth), plain, dtype)
    if depth == 1:
        axes, taps = new_axes(window.kernel)
        return compute(
            shape,
            lambda *at: values.reduced("sum", depthwise(at, taps), axes).cast(computed_in(dtype)),
            dtype,
        )
    result = build.contract((batch, group, members, *window.output), (*window.kernel, depth), grouped, dtype)
    return build.reshape(result, shape)


@operator("Conv", ignores=("kernel_shape",))
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any) -> Tensor:
    window = sliding_window(x.shape[2:], weight.shape[2:], **geometry)
    return add_bias(convolve(x, weight, window, group), bias)


@operator("ConvTranspose", ignores=("kernel_shape",))
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    rank = x.rank - 2
    reason = "an input of {} doesn't fit weights of {} in {} group(s)", x.shape, weight.shape, group
    require(rank > 0 and weight.rank == x.rank and group > 0, *reason)
    assume_equal(assume_equal(x.shape[1], weight.shape[0], *reason) % group, 0, *reason)
    require_choice("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", () if auto_pad == "VALID" else pads, 2 * rank, 0)
    extra = per_axis("output_padding", output_padding, rank, 0)
    axes = []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        full = (size - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 + extra[axis]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - rank] if output_shape else size * strides[axis]
            before, after = split_padding(sizes.maximum(full - length, 0), auto_pad)
        else:
            before, after = pads[axis], pads[axis + rank]
            length = full - before - after
        axes.append((before, after, length))
    window = Window(weight.shape[2:], strides, dilations, *zip(*axes, strict=True))
    is_even = all(
        stride == 1 or (gap == 1 and taps % stride == 0)
        for taps, stride, gap in zip(window.kernel, strides, dilations, strict=True)
    )
    return add_bias((_interleaved if is_even else _overlapped)(x, weight, window, group), bias)


def _overlapped(x: Tensor, weight: Tensor, window: Window, group: int) -> Tensor:
    """Each input times each tap, and then for each output the sum of those that land on it.

    Where the stride's phases have unequal numbers of taps, filling them up with zeros would spread a NaN.
    """
    rank = len(window.strides)
    depth, members = weight.shape[0] // group, weight.shape[1]
    channels = (group, *window.kernel, members)

    def tap_weight(part: Size, *index: Size) -> Value:
        *tap, member, source = index
        return weight.at(part * depth + source, member, *tap)

    ones, zeros = (1,) * rank, (0,) * rank
    filters = compute((*channels, depth), tap_weight, weight.dtype)
    pointwise = Window(ones, ones, ones, zeros, zeros, x.shape[2:])
    terms = convolve(x, build.reshape(filters, (sizes.product(channels), depth, *ones)), pointwise, group)
    terms = build.reshape(terms, (x.shape[0], *channels, *x.shape[2:]))

    def term(index: Index, backs: Index) -> Value:
        item, channel, *place = index
        taps, steps, mask = [], [], []
        for axis, (stride, gap) in enumerate(zip(window.strides, window.dilations, strict=True)):
            shifted = place[axis] + window.before[axis]
            offset = backs[axis] * stride + shifted % stride
            taps.append(offset // gap)
            steps.append(shifted // stride - backs[axis])
            mask.append(-(offset % gap))
        mask += values.inside((*taps, *steps), (*window.kernel, *x.shape[2:]))
        part, member = (0, channel) if group == 1 else (channel // members, channel % members)
        return terms.at(item, part, *taps, member, *steps, mask=tuple(mask))

    spans = zip(window.kernel, window.strides, window.dilations, strict=True)
    extents = [sizes.ceil_div((taps - 1) * gap + 1, stride) for taps, stride, gap in spans]
    return build.reduce("sum", (x.shape[0], group * members, *window.output), extents, term, x.dtype)


def _interleaved(x: Tensor, weight: Tensor, window: Window, group: int) -> Tensor:
    """An ordinary convolution with a filter for each phase of the stride, whose results are interleaved.

    Output `stride * step + phase` takes the input `step - back` through the tap `stride * back + phase`,
    so no product is spent on the zeros that a stride puts between the inputs.
    """
    rank = len(window.strides)
    depth, members = weight.shape[0] // group, weight.shape[1]
    gaps = window.dilations  # 1 wherever there is a stride
    backs = [taps // stride for taps, stride in zip(window.kernel, window.strides, strict=True)]

    def phase_weight(part: Size, *index: Size) -> Value:
        phases, (member, source), flipped = index[:rank], index[rank : rank + 2], index[rank + 2 :]
        taps = [
            (backs[axis] - 1 - flipped[axis]) * window.strides[axis] + phases[axis] for axis in range(rank)
        ]
        return weight.at(part * depth + source, member, *taps)

    filters = compute((group, *window.strides, members, depth, *backs), phase_weight, weight.dtype)
    channels = filters.shape[: rank + 2]
    first = [window.before[axis] // window.strides[axis] for axis in range(rank)]
    steps = [
        sizes.ceil_div(window.before[axis] + window.output[axis], window.strides[axis]) - first[axis]
        for axis in range(rank)
    ]
    before = tuple((backs[axis] - 1) * gaps[axis] - first[axis] for axis in range(rank))
    ordinary = Window(tuple(backs), (1,) * rank, gaps, before, before, tuple(steps))
    phased = convolve(x, build.reshape(filters, (sizes.product(channels), depth, *backs)), ordinary, group)
    phased = build.reshape(phased, (x.shape[0], *channels, *steps))

    def interleaved(item: Size, channel: Size, *place: Size) -> Value:
        shifted = [place[axis] + window.before[axis] for axis in range(rank)]
        phase = [shifted[axis] % window.strides[axis] for axis in range(rank)]
        step = [shifted[axis] // window.strides[axis] - first[axis] for axis in range(rank)]
        part, member = (0, channel) if group == 1 else (channel // members, channel % members)
        return phased.at(item, part, *phase, member, *step)

    return compute((x.shape[0], group * members, *window.output), interleaved, x.dtype)


@operator("Col2Im")
def columns_to_image(x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    image, block = open_sizes(image_shape, low=0), numbers(block_shape)
    window = sliding_window(image, block, **geometry)
    channels = x.shape[1] // sizes.product(block)
    columns = build.reshape(x, (x.shape[0], channels, *block, *window.output))

    def term(index: Index, tap: Index) -> Value:
        places, mask = [], []
        for axis, stride in enumerate(window.strides):
            offset = index[2 + axis] + window.before[axis] - tap[axis] * window.dilations[axis]
            places.append(offset // stride)
            mask.append(-(offset % stride))
        return columns.at(*index[:2], *tap, *places, mask=(*mask, *values.inside(places, window.output)))

    return build.reduce("sum", (x.shape[0], channels, *image), block, term, x.dtype)
