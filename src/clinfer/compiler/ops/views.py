"""Operators that only rearrange, cut or pad. Each is a change of index, and costs no launch of its own."""

import math
from collections.abc import Sequence
from itertools import accumulate

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT64
from clinfer.compiler.ir.indexing import is_one
from clinfer.compiler.ir.notes import assume_at_least, assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, constant
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import (
    axes_of,
    axis_of,
    choose,
    depends_on_data,
    from_the_end,
    is_negative,
    numbers,
    open_sizes,
    require,
    require_choice,
    require_rank,
    scalar,
    simplified,
)
from clinfer.compiler.ops.registry import MICROSOFT, Node, operator
from clinfer.compiler.ops.scope import Lowered


@operator("Identity", any_value=True)
def identity(x: Lowered) -> Lowered:
    return x


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return build.from_sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return compute((), lambda: math.prod(map(values.as_value, x.shape), start=values.as_value(1)), INT64)


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = open_sizes(shape, low=-1)
    reason = "shape {} can't be reshaped to {}", x.shape, asked
    require(asked.count(-1) <= 1 and all(sizes.bounds(size)[1] >= -1 for size in asked), *reason)
    given: list[Size] = []
    inferred: list[Size] = []  # for each axis, 1 if it takes what the others leave
    for axis, size in enumerate(asked):
        copied = size if allowzero or axis >= x.rank else x.shape[axis]
        if isinstance(size, int):
            length = 1 if size == -1 else size or copied
        elif depends_on_data(size) and not sizes.never_negative(size):
            length = sizes.maximum(size, 0) + is_negative(size)
            if size != copied:
                length = sizes.maximum(length, copied * (1 - sizes.minimum(length, 1)))
            given.append(length)
            inferred.append(is_negative(size))
            continue
        else:
            length = size
            if size != copied and not depends_on_data(size):
                assume_at_least(size, 1, *reason)
            assume_at_least(size, 0, *reason)
        given.append(length)
        inferred.append(int(size == -1))
    if any(flag != 0 for flag in inferred):
        rest = sizes.divide_exactly(x.size, sizes.product(given))
        rest = x.size // sizes.product(given) if rest is None else rest
        given = [
            rest if flag == 1 else length if flag == 0 else sizes.maximum(length - flag, flag * rest)
            for length, flag in zip(given, inferred, strict=True)
        ]
    return build.reshape(x, given)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.rank, f"axis {axis} is outside a tensor of {x.rank} axes")
    return build.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None, *, node: Node | None = None) -> Tensor:
    chosen = [] if axes is None else axes_of(numbers(axes), x.rank)
    if not chosen:
        assert node is not None
        chosen = [axis for axis, size in enumerate(x.shape) if node.scope.is_one(size)]
    for axis in chosen:
        assume_equal(x.shape[axis], 1, "axis {} of shape {} can't be squeezed out", axis, x.shape)
    kept = [axis for axis in range(x.rank) if axis not in chosen]

    def element(*index: Size) -> Value:
        places = dict(zip(kept, index, strict=True))
        return x.at(*(places.get(axis, 0) for axis in range(x.rank)))

    return compute([x.shape[axis] for axis in kept], element, x.dtype)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    asked = numbers(axes)
    rank = x.rank + len(asked)
    added = set(axes_of(asked, rank))
    require(len(added) == len(asked), f"its axes {asked} repeat")
    old = iter(x.shape)
    return build.reshape(x, [1 if axis in added else next(old) for axis in range(rank)])


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return build.transpose(x, range(x.rank)[::-1] if perm is None else axes_of(perm, x.rank))


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    asked = list(open_sizes(shape, low=0))
    have = (1,) * (len(asked) - x.rank) + x.shape
    asked = [1] * (x.rank - len(asked)) + asked
    result: list[Size] = []
    for size, wanted in zip(have, asked, strict=True):
        if size == 1 or wanted in (1, size) or not (depends_on_data(size) or depends_on_data(wanted)):
            result.append(wanted)
            continue
        # Which of the two is 1 shows only at run time, and no other plan could be built for it.
        length = size + is_one(size) * (wanted - size)
        assume_equal((1 - is_one(wanted)) * (wanted - length), 0, "{} can't be expanded to {}", have, asked)
        result.append(sizes.maximum(length, 0))
        x = _stretched(x, len(result) - 1 - len(have) + x.rank, result[-1])
    return build.broadcast_to(x, result)


def _stretched(x: Tensor, axis: int, length: Size) -> Tensor:
    def element(*index: Size) -> Value:
        return x.at(*build.replaced(index, axis, sizes.minimum(index[axis], x.shape[axis] - 1)))

    return compute(build.replaced(x.shape, axis, length), element, x.dtype)


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = open_sizes(repeats, low=0)
    require(len(counts) == x.rank, f"it has {len(counts)} repeats for {x.rank} axes")
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    return compute(
        shape, lambda *at: x.at(*(place % size for place, size in zip(at, x.shape, strict=True))), x.dtype
    )


@operator("Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    require(all(part.rank == first.rank for part in others), "its inputs differ in their number of axes")
    return build.concat([first, *others], axis_of(axis, first.rank))


def split_into(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    reason = "an axis of size {} can't be split into {}", x.shape[axis], lengths
    assume_equal(sizes.total(lengths), x.shape[axis], *reason)
    for length in lengths:
        assume_at_least(length, 0, *reason)
    starts = accumulate(lengths, initial=0)
    return [build.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@operator("Split", ignores=("num_outputs",))
def split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, node: Node) -> tuple[Tensor, ...]:
    axis, count = axis_of(axis, x.rank), len(node.wanted)
    if split is not None and split.size != 0:
        lengths = list(open_sizes(split, low=0))
        require(len(lengths) == count, f"it has {len(lengths)} sizes for {count} outputs")
    else:
        most = sizes.ceil_div(x.shape[axis], count)
        lengths = [most] * (count - 1) + [x.shape[axis] - most * (count - 1) if node.opset >= 18 else most]
    return tuple(split_into(x, axis, lengths))


@operator("Slice")
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts, stops = open_sizes(starts), open_sizes(ends)
    chosen = axes_of(range(len(firsts)) if axes is None else numbers(axes), x.rank)
    strides = [1] * len(firsts) if steps is None else numbers(steps)
    require(len(firsts) == len(stops) == len(set(chosen)) == len(strides), "its lists differ in length")
    require(0 not in strides, "one of its steps is 0")
    for axis, start, stop, step in zip(chosen, firsts, stops, strides, strict=True):
        size = x.shape[axis]
        step = max(-sizes.LARGEST, min(step, sizes.LARGEST))
        if step > 0:
            single = stop == start + 1 or start == -1
            start, stop = _bound(start, size, 0, size), _bound(stop, size, 0, size)
            # The bound lets it broadcast, whatever the axis's own size is.
            length = sizes.minimum(stop - start, 1) if single else sizes.ceil_div(stop - start, step)
        else:
            start, stop = _bound(start, size, 0, size - 1), _bound(stop, size, -1, size - 1)
            length = sizes.minimum(sizes.ceil_div(start - stop, -step), size)
        start, length = simplified(start), simplified(sizes.maximum(length, 0))
        if (start, length, step) != (0, size, 1):
            x = build.narrow(x, axis, start, length, 1 if length == 1 else step)
    return x


def _bound(place: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(place, int) and abs(place) >= sizes.LARGEST:  # how exporters say "to the end"
        return high if place > 0 else low
    return sizes.clamp(from_the_end(place, size), low, high)


def _reflected(place: Size, size: Size) -> Size:
    period = sizes.maximum(2 * size - 2, 1)
    return sizes.minimum(place % period, period - place % period)


_OUTSIDE = {
    "constant": lambda place, size: place,
    "edge": lambda place, size: sizes.clamp(place, 0, size - 1),
    "wrap": lambda place, size: place % size,
    "reflect": _reflected,
}


@operator("Pad")
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = open_sizes(pads)
    chosen = axes_of(range(x.rank) if axes is None else numbers(axes), x.rank)
    require(len(amounts) == 2 * len(chosen), f"it has {len(amounts)} pads for {len(chosen)} axes")
    margins = {axis: (amounts[number], amounts[number + len(chosen)]) for number, axis in enumerate(chosen)}
    fill = 0 if value is None or value.size == 0 else scalar(value).cast(x.dtype).at()
    return padded(x, {axis: pair for axis, pair in margins.items() if pair != (0, 0)}, mode, fill)


def padded(x: Tensor, margins: dict[int, tuple[Size, Size]], mode: str, fill: Value | int = 0) -> Tensor:
    """A negative margin crops, and only what is left is repeated into the other margin."""
    outside = choose("mode", mode, _OUTSIDE)
    shape, left = list(x.shape), {}
    for axis, (before, after) in margins.items():
        shape[axis] += before + after
        assume_at_least(shape[axis], 0, "it crops more than there is")
        left[axis] = x.shape[axis] + sizes.minimum(before, 0) + sizes.minimum(after, 0)
        if mode != "constant":
            assume_at_least(
                left[axis], sizes.minimum(shape[axis], 1), "there is nothing to fill the padding with"
            )

    def element(*index: Size) -> Value:
        source = list(index)
        for axis, (before, _) in margins.items():
            source[axis] = outside(index[axis] - sizes.maximum(before, 0), left[axis]) - sizes.minimum(
                before, 0
            )
        return x.padded(*source, fill=fill) if mode == "constant" else x.at(*source)

    return compute(shape, element, x.dtype) if margins else x


@operator("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    margins = {}
    chosen = axes_of(range(x.rank) if axes is None else axes, x.rank)
    for axis, length in zip(chosen, open_sizes(shape, low=0), strict=True):
        growth = length - x.shape[axis]
        before = sizes.maximum(growth, 0) // 2 - sizes.maximum(-growth, 0) // 2
        margins[axis] = before, growth - before
    return padded(x, margins, "constant")


@operator("Trilu")
@operator("Trilu", domain=MICROSOFT)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, "its input is no matrix")
    diagonal = scalar(constant(0) if k is None else k).at()

    def element(*index: Size) -> Value:
        offset = values.as_value(index[-1] - index[-2])
        return (offset >= diagonal if upper else offset <= diagonal).where(x.at(*index), 0)

    return compute(x.shape, element, x.dtype)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_rank(x, "input", 4)
    require_choice("mode", mode, "DCR", "CRD")
    require(blocksize > 0, "its block size is not positive")
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    parts = (blocksize, blocksize, depth) if mode == "DCR" else (depth, blocksize, blocksize)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = build.transpose(build.reshape(x, (batch, *parts, height, width)), order)
    return build.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_rank(x, "input", 4)
    require(blocksize > 0, "its block size is not positive")
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = build.transpose(build.reshape(x, (batch, channels, height, blocksize, width, blocksize)), order)
    return build.reshape(blocks, (batch, channels * blocksize**2, height, width))
