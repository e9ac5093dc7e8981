"""3x3 convolutions on a CPU, through Winograd's transforms."""

import itertools
from dataclasses import dataclass

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.values import tidy_mask
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.cpu.product import (
    define_steps,
    panel_names,
    panel_shape,
    step_cost,
    steps_at_once,
    tallest_tile,
    zeros,
)
from clinfer.compiler.kernels.emitter import Emitter
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, function_text
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.compiler.schedule.operands import places_of
from clinfer.compiler.schedule.winograd import OF_PATCH, OF_SUMS, PATCH, TAPS, TILE
from clinfer.device.capabilities import Capabilities

_POINTS = PATCH * PATCH
_MOST_PRIVATE_BYTES = 768 << 10  # they lie on a thread's stack
_TRANSFORM_COST = 400  # of one vector of a patch, in multiplications


@dataclass(frozen=True)
class WinogradTiles(Choice):
    variant = "cpu-winograd"
    tile_rows: int  # patches whose sums are in registers together
    strip_tiles: int  # such tiles for one work-item, at most
    parts: int  # work-items that share a strip's panels, and each transform its patches

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = ProductHoles(writer, group)
        product, names = holes.product, panel_names(holes, writer.capabilities)
        *_, height, breadth = (axis.extent for axis in product.rows)
        tiles = sizes.ceil_div(_patches(product), self.tile_rows)
        strips = sizes.ceil_div(tiles, self.strip_tiles)
        device, width, vectors = writer.capabilities, names["width"], names["vectors"]
        unroll = steps_at_once(self.tile_rows * vectors, holes.channels)
        turn_bytes, channel_width = (
            4 * unroll * width * vectors,
            widest_dividing(holes.channels, device.vector_width),
        )
        define_steps(
            writer,
            holes,
            self.tile_rows,
            holes.channels,
            unroll,
            is_dense=True,
            left="const float",
            weights="__global const float",
            fetched_lines=device.has_prefetch * -(-turn_bytes // (64 * self.strip_tiles)),
        )
        writer.define(
            "transforms",
            function_text(
                "cpu/winograd_parts.cl",
                width=width,
                vectors=vectors,
                channel_width=channel_width,
                of_patch=_OF_PATCH,
                of_sums=_OF_SUMS,
            ),
        )
        body = writer.render(
            "cpu/winograd.cl",
            **names,
            tile_rows=self.tile_rows,
            strip_tiles=self.strip_tiles,
            parts=self.parts,
            unroll=unroll,
            turn_bytes=turn_bytes,
            tiles=tiles,
            strips=strips,
            patches=_patches(product),
            height=height,
            breadth=breadth,
            down=sizes.ceil_div(height, TILE),
            across=sizes.ceil_div(breadth, TILE),
            channel_width=channel_width,
            point_at_pixel=_point_at_pixel(writer, product),
        )
        return writer.finish("winograd", body, strips * self.parts, 1)


def _patches(product: Product) -> Size:
    *batch, height, breadth = product.rows
    return count(batch) * sizes.ceil_div(height.extent, TILE) * sizes.ceil_div(breadth.extent, TILE)


def _point_at_pixel(writer: KernelWriter, product: Product) -> str:
    """Statements that set `pixel` to the channels that the first tap reads for `image`, `y` and `x`."""
    out = Emitter(writer)
    *batch, height, breadth = product.rows
    places = places_of(out.variable("image", count(batch)), batch) | dict.fromkeys(product.inner, 0)
    reached = []  # the last patches hang over what any tap reads, where the mask says nothing
    for name, axis in (("y", height), ("x", breadth)):
        places[axis] = out.variable(name, axis.extent + PATCH)
        reached.append(axis.extent + TAPS - 2 - places[axis])
    address, *mask = substitute((product.left.index[0], *product.left.mask), places)
    inside = out.condition(tidy_mask([*mask, *reached]))
    padding = writer.buffer(zeros(int(product.inner[-1].extent)))
    out.line(f"pixel = {inside} ? {writer.buffer(product.left.source)} + ({out.index(address)}) : {padding};")
    return out.text()


def _combinations(matrix: np.ndarray) -> tuple[str, ...]:
    """Each row as a sum of multiples of the variables term0, term1 and so on."""
    sums = []
    for row in matrix.astype(np.float32):
        terms = sorted((abs(factor) != 1, number, factor) for number, factor in enumerate(row) if factor)
        text = " ".join(
            f"{'-' if factor < 0 else '+'} {f'{abs(factor)!s}f * ' * int(scaled)}term{number}"
            for scaled, number, factor in terms
        )
        sums.append(text.removeprefix("+ "))
    return tuple(sums)


_OF_PATCH, _OF_SUMS = _combinations(OF_PATCH), _combinations(OF_SUMS)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    product = group.core
    assert isinstance(product, Product)
    channels, columns = int(product.inner[-1].extent), int(count(product.columns))
    width, vectors = panel_shape(columns, capabilities)
    panels, tallest = -(-columns // (width * vectors)), tallest_tile(vectors, capabilities)
    known = isinstance(_patches(product), int)
    patches = int(_patches(product)) if known else -(-work // (TILE * TILE))
    patch_bytes = 4 * _POINTS * (channels + width * vectors)
    most_patches = min(capabilities.cache_bytes * 3 // 2, _MOST_PRIVATE_BYTES) // patch_bytes
    # In multiplications, to fetch one weight from the core's own cache, from the shared one or from memory.
    excess = 4 * _POINTS * channels * columns / capabilities.cache_bytes
    fetch = vectors * width * (0.25 if excess <= 0.5 else 0.8 if excess <= 8 else 1.6)
    costs: Costs = {}
    for tile_rows, strip_tiles, parts in itertools.product(
        range(tallest // 2, tallest + 1) if known else [tallest],
        (1, 2, 3, 4, 5, 6) if known else (1, 3),
        [parts for parts in range(1, panels + 1) if panels % parts == 0],
    ):
        if strip_tiles > 1 and strip_tiles * tile_rows > most_patches:
            continue
        tiles = -(-patches // tile_rows)
        strips = -(-tiles // strip_tiles)
        longest = -(-tiles // strips)
        multiplying = longest * step_cost(tile_rows, vectors)
        overflows = longest * tile_rows * patch_bytes > capabilities.cache_bytes * 3 // 4
        panel = _POINTS * channels * (max(multiplying, fetch) + fetch / 4) * (1.1 if overflows else 1)
        transforms = longest * tile_rows * (channels / width + panels // parts * vectors) * _TRANSFORM_COST
        waves = -(-strips * parts // capabilities.compute_units) + 0.1
        costs[WinogradTiles(tile_rows, strip_tiles, parts)] = waves * (panels // parts * panel + transforms)
    return costs
