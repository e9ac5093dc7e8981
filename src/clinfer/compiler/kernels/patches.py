"""A product with a window on a GPU: its tile's rows are a patch of the image, and stay in local memory.

Neighbouring patches overlap by the window's reach, and each works out the shared pixels for itself.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.indexing import unravel
from clinfer.compiler.ir.rewriting import Rewriter, reductions_in, substitute
from clinfer.compiler.ir.sizes import Size, position
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import registers
from clinfer.compiler.kernels.emitter import Emitter
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import Buffer, Group, Product, Slide, Store, count
from clinfer.compiler.schedule.operands import places_of
from clinfer.device.capabilities import Capabilities

_SKEW = 4  # floats between two pixels, which would otherwise start in the same bank
_LEAST_GUESS = 14  # at an open side's windows. Patches made for fewer would be mostly overlap
_MOST_TERMS = 75  # of the windows that a work-item takes together


def bytes_of_patch(rows: int, columns: int) -> int:
    return 4 * rows * (columns + _SKEW)


class Side(NamedTuple):
    """Of a patch."""

    windows: int
    pixels: int
    is_whole: bool  # it spans the image, and so needs no room for padding


@dataclass(frozen=True)
class Extent:
    """Of an image along one axis. An open one is a guess."""

    slide: Slide
    pixels: int
    windows: int
    is_known: bool

    @staticmethod
    def of(slide: Slide, pixels: Size, windows: Size) -> "Extent":
        if isinstance(pixels, int) and isinstance(windows, int):
            return Extent(slide, max(pixels, 1), max(windows, 1), True)
        guess = max(sizes.estimate(windows), _LEAST_GUESS)
        return Extent(slide, guess * slide.stride, guess, False)

    def side(self, windows: int) -> Side:
        reached = (windows - 1) * self.slide.stride + self.slide.reach
        is_whole = self.is_known and windows == self.windows and self.pixels <= reached
        return Side(windows, self.pixels if is_whole else reached, is_whole)

    def sides(self) -> list[Side]:
        """Those that cut it evenly."""
        lengths = {math.ceil(self.windows / parts) for parts in range(1, self.windows + 1)}
        return [*map(self.side, sorted(lengths))]


@dataclass(frozen=True)
class Sliding:
    """What the shapes and the costs of patches depend on."""

    down: Extent
    across: Extent
    width: int  # of a vector of channels

    @staticmethod
    def of(group: Group, device: Capabilities) -> "Sliding":
        product = group.core
        assert isinstance(product, Product) and product.window
        pixels, windows = ([axis.extent for axis in axes] for axes in (product.rows[-2:], group.axes[-3:-1]))
        down, across = map(Extent.of, product.window.slides, pixels, windows)
        width = widest_dividing(group.axes[-1].extent, 2 if registers.are_few(device) else 4)
        return Sliding(down, across, width)

    @property
    def taps(self) -> int:
        return self.down.slide.reach * self.across.slide.reach

    def fits(self, rows: int) -> bool:
        return self.down.side(1).pixels * self.across.side(1).pixels <= rows

    def patches(self, pixels: int, rows: int) -> int:
        """For so many pixels in all images, and a tile of `rows`."""
        return math.ceil(pixels / self.down.pixels / self.across.pixels * _best_shape(self, rows)[0])

    def work(self, rows: int, columns: int, threads: int) -> tuple[int, int]:
        """A work-item's instructions for a patch, and how many windows it takes together for the fewest."""
        _, down, across = _best_shape(self, rows)
        (stride, height, _), length = self.down.slide, self.across.slide.reach

        def instructions(together: int) -> int:
            items = math.ceil(down.windows / together) * across.windows * columns // self.width
            reads = ((together - 1) * stride + height) * length * 3
            sums = together * (height * length + 5) * self.width
            return math.ceil(items / threads) * (reads + sums + height * length + 40)

        return min((instructions(own), own) for own in range(1, min(_MOST_TERMS // (height * length), 7) + 1))


@functools.lru_cache(256)
def _best_shape(sliding: Sliding, rows: int) -> tuple[int, Side, Side]:
    """The fewest patches that cover an image, and their sides."""
    return min(
        (
            math.ceil(sliding.down.windows / down.windows)
            * math.ceil(sliding.across.windows / across.windows),
            down,
            across,
        )
        for down in sliding.down.sides()
        for across in sliding.across.sides()
        if down.pixels * across.pixels <= rows
    )


class Patches:
    """`product` is a plain one, whose every tile of rows is a patch. `slide` makes the results."""

    def __init__(self, writer: KernelWriter, group: Group, rows: int, columns: int) -> None:
        core = group.core
        assert isinstance(core, Product) and core.window
        self._writer, self._group, self._rows, self._columns = writer, group, rows, columns
        self._sliding, self._slides = Sliding.of(group, writer.capabilities), core.window.slides
        self._sides = _best_shape(self._sliding, rows)[1:]
        self._image = [axis.extent for axis in core.rows[-2:]]
        self._grid = [count(core.rows[:-2])]
        self._grid += [
            sizes.ceil_div(axis.extent, side.windows)
            for axis, side in zip(group.axes[-3:-1], self._sides, strict=True)
        ]
        self._tile = Buffer("local", FLOAT32, rows * (columns + _SKEW))

        patch, row = sizes.new_axis(sizes.product(self._grid)), sizes.new_axis(rows)
        image, *corner = unravel(position(patch), self._grid)
        within = row.expr // self._sides[1].pixels, row.expr % self._sides[1].pixels
        places = places_of(image, core.rows[:-2])
        for axis, origin, step in zip(core.rows[-2:], self._origins(corner), within, strict=True):
            places[axis] = sizes.clamp(origin + step, 0, axis.extent - 1)  # what lies outside is never read
        address = row.expr * (columns + _SKEW) + position(core.columns[0]) % columns
        self.product = Group(
            (patch, row, *core.columns),
            (),
            replace(core, rows=(patch, row), left=substitute(core.left, places), window=None),
            (Store(self._tile, address, substitute(core.window.pixel, places)),),
            group.nodes,
        )

    @staticmethod
    def of(writer: KernelWriter, group: Group, rows: int, columns: int) -> "Patches | None":
        has_window = isinstance(group.core, Product) and group.core.window
        return Patches(writer, group, rows, columns) if has_window else None

    def _origins(self, corner: list[Size]) -> list[Size]:
        """The first line and column of the patch at this place in the grid."""
        return [
            0 if side.is_whole else place * side.windows * slide.stride - slide.padding
            for place, side, slide in zip(corner, self._sides, self._slides, strict=True)
        ]

    def slide(self, threads: int) -> str:
        """Statements for each `thread`, once the tile at `first_row` and `first_column` is in `patch`."""
        out, stores = Emitter(self._writer, self._sliding.width), self._group.stores
        down, across = self._sides
        *images, line, column, channel = self._group.axes
        together = self._sliding.work(self._rows, self._columns, threads)[1]
        items = [math.ceil(down.windows / together), across.windows, self._columns // out.width]
        (window,) = reductions_in(*(store.value for store in stores))
        out.line("barrier(CLK_LOCAL_MEM_FENCE);")
        out.line(f"const {self._writer.index_type} own_patch = first_row / {self._rows};")
        out.line(f"const int own_panel = first_column / {self._columns};")
        image, *corner = unravel(out.variable("own_patch", sizes.product(self._grid)), self._grid)
        panels = sizes.ceil_div(channel.extent, self._columns)
        first_channel = out.variable("own_panel", panels) * self._columns
        top, left = self._origins(corner)

        def from_tile(value: Value) -> Value:
            if value.op != "hole" or value.args[0] != "pixel":
                return value
            y, x, own_channel = value.args[1:]
            pixel = (y - top) * across.pixels + x - left
            address = pixel * (self._columns + _SKEW) + own_channel - first_channel
            mask = (*values.inside((y, x), self._image), down.pixels - 1 - (y - top))
            return values.load(self._tile, [address], mask, FLOAT32)

        out.line("#pragma nounroll")
        with out.loop("item", math.prod(items), "thread", step=threads) as item:
            block, step, vector = unravel(item, items)
            x, first = corner[1] * across.windows + step, first_channel + vector * out.width
            if inside := out.condition(values.inside((x, first), (column.extent, channel.extent))):
                out.line(f"if (!({inside})) continue;")
            shared = places_of(image, images) | {column: x, channel: first + out.lane}
            lines = [block * together + number for number in range(together)]
            points = [shared | {line: corner[0] * down.windows + own} for own in lines]
            sums = [Rewriter(replace=from_tile)(out.placed(window, point)) for point in points]
            for total in sums:
                out.value(total)
            for own, point, total in zip(lines, points, sums, strict=True):
                mask = values.inside((own, point[line]), (down.windows, line.extent))
                with out.block(f"if ({out.condition(mask) or 1})"):
                    out.store(out.placed_stores(stores, point, {window: total}))
        return out.text()
