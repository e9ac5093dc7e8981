"""The pixels that the windows of a tile's rows cover: its halo, which a work-group can hold all at once.

An image is cut into upright strips, whose rows follow each other. A strip with the pixels around it,
padding included, is a plane. Planes lie one after another, and a halo is one run of them.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.indexing import stride_along, unravel
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom, Size, position
from clinfer.compiler.ir.values import Mask, Value
from clinfer.compiler.kernels.emitter import Emitter
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.compiler.schedule.operands import places_of

_Place = TypeVar("_Place", Size, np.ndarray)
_RUN = 8  # rows that are read at once, and meet in no bank if they are neighbours


class Line(NamedTuple):
    """How windows lie along one axis of an image."""

    windows: int = 1
    taps: int = 1
    dilation: int = 1

    @property
    def pixels(self) -> int:
        return self.windows + (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class Plane:
    down: Line
    across: Line

    @staticmethod
    def of(product: Product) -> "Plane | None":
        """Of a whole image, for a convolution of stride 1 along one or two axes of known length."""
        taps = product.inner[:-1]
        if not 0 < len(taps) <= min(len(product.rows), 2) or not isinstance(count(product.inner), int):
            return None
        pairs = zip(product.rows[-len(taps) :], taps, strict=True)
        lines = [line for axis, tap in pairs if (line := _line_along(product.left, axis, tap))]
        return Plane(*[Line(), *lines][-2:]) if len(lines) == len(taps) else None

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    def corner_of(self, row: _Place) -> _Place:
        """The first pixel of a row's window."""
        down, across = self.down, self.across
        plane, line = row // (down.windows * across.windows), row // across.windows % down.windows
        return (plane * down.pixels + line) * across.pixels + row % across.windows

    def reach_of(self, tap: Size) -> Size:
        """From a window's first pixel."""
        down, across = self.down, self.across
        return tap // across.taps * down.dilation * across.pixels + tap % across.taps * across.dilation


@functools.lru_cache(256)
def strip_for(image: Plane, rows: int) -> tuple[int, Plane]:
    """The shortest halo that serves every tile of so many rows, and its plane."""
    options, whole = [], image.across.windows
    for width in (width for width in (*range(_RUN, min(whole, 8 * _RUN), _RUN), whole) if whole % width == 0):
        plane = Plane(image.down, image.across._replace(windows=width))
        # The last places at which a tile can start in a plane include each place in a line.
        area = image.down.windows * width
        step = math.gcd(area, rows)
        firsts = np.arange(max(area - step * (width + rows), 0), area, step)
        farthest = int((plane.corner_of(firsts + rows - 1) - plane.corner_of(firsts)).max())
        options.append((farthest + int(plane.reach_of(image.taps - 1)) + 1, plane))
    return min(options, key=lambda option: option[0])


def _line_along(left: Value, axis: Atom, tap: Atom) -> Line | None:
    """If a step to the next tap is so many steps to the next window. With strides a halo saves too little."""
    steps = [[stride_along(place, own) for own in (axis, tap)] for place in (*left.index, *left.mask)]
    window_step, tap_step = steps[0]
    if not (isinstance(window_step, int) and isinstance(tap_step, int) and 0 < window_step <= tap_step):
        return None
    dilation = tap_step // window_step
    agree = all(own is not None and own * dilation == other for own, other in steps)
    return (
        Line(int(axis.extent), int(tap.extent), dilation) if agree and isinstance(axis.extent, int) else None
    )


class Halo:
    """`group` is the given one with its rows in the order of the strips."""

    def __init__(self, writer: KernelWriter, group: Group, rows: int) -> None:
        product = group.core
        assert isinstance(product, Product)
        image = Plane.of(product)
        assert image
        self._writer, self._product = writer, product
        self.pixels, self.plane = strip_for(image, rows)
        self._axes = product.rows[1 - len(product.inner) :]
        width = self.plane.across.windows
        strip, step = sizes.new_axis(image.across.windows // width), sizes.new_axis(width)
        self._outer = (*product.rows[: -len(self._axes)], strip)
        moved = {self._axes[-1]: position(strip) * width + position(step)}
        stores = tuple(
            replace(item, address=substitute(item.address, moved), value=substitute(item.value, moved))
            for item in group.stores
        )
        in_order = (*self._outer, *self._axes[:-1], step)
        core = replace(product, rows=in_order, left=substitute(product.left, moved))
        self.group = replace(group, core=core, stores=stores)

    def find_corner(self, row: str, target: str) -> str:
        out = Emitter(self._writer)
        out.line(
            f"{target} = {out.index(self.plane.corner_of(out.variable(row, count(self._product.rows))))};"
        )
        return out.text()

    def find_reach(self, tap: str, target: str) -> str:
        out = Emitter(self._writer)
        out.line(f"{target} = {out.index(self.plane.reach_of(out.variable(tap, self.plane.taps)))};")
        return out.text()

    def load_of(self, pixel: Size, batch: Size) -> tuple[Size, Mask]:
        """Where a pixel's channels start, and whether it has any."""
        product, down, across = self._product, self.plane.down, self.plane.across
        plane, y, x = unravel(pixel, (sizes.LARGEST, down.pixels, across.pixels))
        fixed = places_of(plane, self._outer) | places_of(batch, product.batch)
        fixed |= dict.fromkeys((*self._axes, *product.inner), 0)
        x += fixed[self._outer[-1]] * across.windows
        along = [*zip(reversed(self._axes), (x, y), strict=False)]

        def at_pixel(size: Size) -> Size:
            steps = ((stride_along(size, axis) or 0) * place for axis, place in along)
            return substitute(size, fixed) + sizes.total(steps)

        mask = [*map(at_pixel, product.left.mask), count(self._outer) - 1 - plane]
        return at_pixel(product.left.index[0]), values.tidy_mask(mask)

    def locate(self, pixel: str, offset: str, is_inside: str) -> str:
        out = Emitter(self._writer)
        batch = out.variable("batch", count(self._product.batch))
        address, mask = self.load_of(out.variable(pixel, sizes.LARGEST), batch)
        out.line(f"{offset} = {out.index(address)};")
        out.line(f"{is_inside} = {out.condition(mask) or 1};")
        return out.text()
