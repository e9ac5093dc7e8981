"""Resize, one axis at a time. Coordinates are exact fractions, so no pixel turns on a rounding error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT64, highest, is_float, lowest
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import (
    as_float,
    axes_of,
    choose,
    numbers,
    opaque,
    open_sizes,
    require,
    require_choice,
    require_shape,
)
from clinfer.compiler.ops.registry import operator

_SMALL_SLOPE = 64  # with a larger one, a coordinate may not fit 32 bits
Filter = Callable[[Value], Value]


@dataclass(frozen=True)
class _Axis:
    axis: int
    size: Size
    length: Size  # of the result
    up: Size  # the scale is up / down
    down: Size


@dataclass(frozen=True)
class _Line:
    """Position `place` of the result lies at `(slope * place + offset) / divisor` in the input."""

    slope: Size
    offset: Size
    divisor: Size
    fits_32_bits: bool = False

    def split(self, place: Size, shift: Size = 0) -> tuple[Value, Value, Size]:
        """The whole part, and the rest as numerator and denominator. `shift` is added to the numerator."""
        offset, divisor = self.offset + shift, sizes.maximum(self.divisor, 1)
        if self.fits_32_bits:
            top = self.slope * place + offset
            return as_value(top // divisor), as_value(top % divisor), divisor
        numerator = opaque(place) * self.slope + offset
        rest = numerator.rem(divisor)
        return numerator / divisor - (rest < 0).cast(INT64), (rest < 0).where(rest + divisor, rest), divisor

    def point(self, place: Size, dtype: np.dtype) -> tuple[Value, Value]:
        whole, rest, divisor = self.split(place)
        return whole, rest.cast(dtype) / divisor

    def nearest(self, place: Size, mode: str) -> Value:
        half = {"round_prefer_floor": (self.divisor - 1) // 2, "round_prefer_ceil": self.divisor // 2}
        shift = choose("nearest_mode", mode, {"floor": 0, "ceil": self.divisor - 1, **half})
        return self.split(place, sizes.maximum(shift, 0))[0]


@dataclass(frozen=True)
class _Crop:
    """The same for a region that is given as data."""

    coordinates: Tensor

    def point(self, place: Size, dtype: np.dtype) -> tuple[Value, Value]:
        coordinate = self.coordinates.at(place).cast(dtype)
        return coordinate.floor().cast(INT64), coordinate - coordinate.floor()

    def nearest(self, place: Size, mode: str) -> Value:
        whole, rest = self.point(place, self.coordinates.dtype)
        ups = {
            "floor": rest > 1,
            "ceil": rest > 0,
            "round_prefer_floor": rest > 0.5,
            "round_prefer_ceil": rest >= 0.5,
        }
        return whole + choose("nearest_mode", mode, ups).cast(INT64)


def _line(mode: str, axis: _Axis, *, of_image: bool) -> _Line:
    size, length, up, down = axis.size, axis.length, axis.up, axis.down
    several = sizes.clamp(length - 1, 0, 1)
    lines = {
        "half_pixel": _Line(2 * down, down - up, 2 * up),
        "half_pixel_symmetric": _Line(2 * down, down - up + size * up - length * down, 2 * up),
        "pytorch_half_pixel": _Line(2 * down, (down - up) * several, 2 * up),
        "tf_half_pixel_for_nn": _Line(2 * down, down, 2 * up),
        "asymmetric": _Line(down, 0, up),
        "align_corners": _Line(size - 1, 0, length - 1),
    }
    line = choose("coordinate_transformation_mode", mode, lines)
    reach = line.slope * length + sizes.maximum(line.offset, -line.offset) + line.divisor
    if sizes.is_static([line.slope, line.offset, line.divisor]):
        fits = (
            line.slope <= _SMALL_SLOPE or sizes.bounds(reach)[1] <= sizes.LARGEST
        ) and values.fits_an_index(reach)
    elif fits := of_image:  # a signal may well be too long for that
        assume_at_least(sizes.LARGEST, reach, "its coordinates need more than 32 bits")
    return replace(line, fits_32_bits=fits)


def _crop(start: Value, end: Value, axis: _Axis) -> _Crop:
    def coordinate(place: Size) -> Value:
        steps = as_value(axis.length - 1, start.dtype)
        spread = (end - start) * (axis.size - 1) * place / steps + start * (axis.size - 1)
        return (steps > 0).where(spread, (start + end) * (axis.size - 1) / 2)

    return _Crop(compute([axis.length], coordinate))


def triangle(distance: Value) -> Value:
    return (1 - abs(distance)).maximum(0)


def cubic(distance: Value, sharpness: float = -0.75) -> Value:
    """Keys's kernel."""
    gap = abs(distance)
    inside, beyond = gap.minimum(1), gap.clip(1, 2) - 2
    near = ((sharpness + 2) * inside - (sharpness + 3)) * inside * inside + 1
    return (gap <= 1).where(near, (beyond + 1) * beyond * beyond * sharpness)


def _pick(x: Tensor, axis: _Axis, source: _Line | _Crop, mode: str) -> Tensor:
    def element(*index: Size) -> Value:
        place = values.lookup(source.nearest(index[axis.axis], mode), axis.size)
        return x.at(*build.replaced(index, axis.axis, place))

    return compute(build.replaced(x.shape, axis.axis, axis.length), element, x.dtype)


def _blend(
    x: Tensor, axis: _Axis, source: _Line | _Crop, kernel: Filter, radius: int, antialias: int, exclude: int
) -> Tensor:
    widens = antialias and not sizes.never_negative(axis.up - axis.down)
    reach = sizes.maximum(sizes.ceil_div(radius * axis.down, axis.up), radius) if widens else radius

    def weight(place: Size, tap: Size) -> Value:
        whole, rest = source.point(place, x.dtype)
        step = tap + 1 - reach
        squeeze = (as_value(axis.up, x.dtype) / axis.down).minimum(1) if widens else 1
        result = kernel((step - rest) * squeeze)
        return ((whole + step >= 0) & (whole + step < axis.size)).where(result, 0) if exclude else result

    weights = compute([axis.length, 2 * reach], weight)
    if widens or exclude:
        total = build.reduce_axes("sum", weights, [1])
        weights = weights / total.equals(0).where(1, total)

    def term(index: Index, tap: Index) -> Value:
        place = index[axis.axis]
        neighbour = values.lookup(source.point(place, x.dtype)[0] + (tap[0] + 1 - reach), axis.size)
        share = weights.at(place, tap[0]) if widens or exclude else weight(place, tap[0])
        return x.at(*build.replaced(index, axis.axis, neighbour)) * share

    shape = build.replaced(x.shape, axis.axis, axis.length)
    if widens:
        return build.reduce("sum", shape, [2 * reach], term)
    return compute(shape, lambda *at: reduce(Value.__add__, (term(at, (tap,)) for tap in range(2 * radius))))


def _fraction(scale: float) -> Fraction:
    """The simple fraction that a float32 stands for: 0.7 of 10 pixels is 7."""
    require(0 < scale < 2**24, f"its scale {scale} is out of range")
    simple = Fraction(scale).limit_denominator(4096)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _resized_axes(
    x: Tensor, chosen: Sequence[int], scales: Tensor | None, lengths: Tensor | None, policy: str
) -> list[_Axis]:
    given = [item for item in (lengths, scales) if item is not None and item.size != 0]
    require(len(given) == 1, "it needs either scales or sizes")
    require_shape(given[0], [len(chosen)], "scales or sizes")
    if given[0] is scales:
        ratios = [_fraction(scale) for scale in numbers(given[0])]
        return [
            _Axis(axis, x.shape[axis], x.shape[axis] * up // down, up, down)
            for axis, (up, down) in zip(chosen, map(Fraction.as_integer_ratio, ratios), strict=True)
        ]
    asked = dict(zip(chosen, open_sizes(given[0], low=0), strict=True))
    pick = choose(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    )
    if pick is None:
        return [
            _Axis(axis, x.shape[axis], length, *_reduced(length, x.shape[axis]))
            for axis, length in asked.items()
        ]
    ratio = pick(Fraction(int(length), int(x.shape[axis])) for axis, length in asked.items())
    return [
        _Axis(
            axis, x.shape[axis], int(ratio * int(x.shape[axis]) + Fraction(1, 2)), *ratio.as_integer_ratio()
        )
        for axis in chosen
    ]


def _reduced(up: Size, down: Size) -> tuple[Size, Size]:
    if isinstance(up, int) and isinstance(down, int) and down:
        return Fraction(up, down).as_integer_ratio()
    factor = sizes.divide_exactly(up, down)
    return (factor, 1) if isinstance(factor, int) else (up, down)


@operator("Resize", since=11, widen=True)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    require_choice("mode", mode, "nearest", "linear", "cubic")
    chosen = axes_of(range(x.rank) if axes is None else axes, x.rank)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    kernel, radius = (triangle, 1) if mode == "linear" else (partial(cubic, sharpness=cubic_coeff_a), 2)
    result = x if mode == "nearest" else as_float(x)
    outside = []
    for number, axis in enumerate(_resized_axes(x, chosen, scales, lengths, keep_aspect_ratio_policy)):
        assume_at_least(axis.size, sizes.minimum(axis.length, 1), "an empty axis can't be stretched")
        source: _Line | _Crop
        if crops:
            require(roi is not None and int(roi.size) == 2 * len(chosen), "its roi needs two numbers an axis")
            assert roi is not None
            source = _crop(roi.at(number), roi.at(number + len(chosen)), axis)
            beyond = (source.coordinates < 0) | (source.coordinates > axis.size - 1)
            outside.append(build.reshape(beyond, [axis.length] + [1] * (x.rank - axis.axis - 1)))
        elif axis.up == axis.down and axis.length == axis.size:
            continue
        else:
            source = _line(coordinate_transformation_mode, axis, of_image=x.rank > 3)
        if mode == "nearest":
            result = _pick(result, axis, source, nearest_mode)
        else:
            result = _blend(result, axis, source, kernel, radius, antialias, exclude_outside)
    for beyond in outside:
        result = beyond.where(extrapolation_value, result)
    if not is_float(x.dtype) and mode != "nearest":
        result = result.rint().clip(lowest(x.dtype), highest(x.dtype))
    return result.cast(x.dtype)


@operator("Resize", "Upsample", widen=True)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    """Before opset 11: no half pixels, and the nearest pixel is rounded up where an axis shrinks."""
    mode = "linear" if mode == "bilinear" else mode
    require_shape(scales, [x.rank], "scales")
    for axis, scale in enumerate(numbers(scales)):
        x = resize(
            x,
            scales=build.narrow(scales, 0, axis, 1),
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor" if scale >= 1 else "ceil",
        )
    return x
