"""The tables and launch sizes that take one size of frame to the model's input."""

import math
from dataclasses import dataclass

import numpy as np

from clinfer.device.copying import Rows
from clinfer.device.kernel import ints, upload_table
from clinfer.device.memory import Allocation
from clinfer.device.transfer import Link
from clinfer.vision.preprocessing.placement import Placement
from clinfer.vision.preprocessing.taps import MOST_LANES, Taps, taps_for

_WORTH_THINNING = 0.8  # a frame is uploaded whole if more of its rows than this are read


@dataclass(frozen=True)
class Resampling:
    tables: tuple[Allocation, ...]
    sizes: tuple[bytes, ...]
    rows: tuple[Rows, ...]  # of each plane, those that any tap reads
    whole_rows: Allocation  # where the kernel finds each row, if all were uploaded
    thinned_rows: Allocation  # and if only `rows` were
    tiles: int  # for resample_tiles.cl, or 0 where that can't serve
    tile: bytes


def tiling_for(link: Link) -> dict[str, int]:
    """The definitions of resample_tiles.cl. Its rings are 170 kB, of which a usual frame uses a third."""
    lanes = 16 if link.memory.capabilities.vector_width >= 16 else 8
    return {"LANES": lanes, "BAND": 64, "RING": 256, "LINES": 10240 // lanes}


def plan_resampling(
    link: Link, placement: Placement, planes: int, filter: str, antialias: bool
) -> Resampling:
    enlarges = any(new > old for new, old in zip(placement.resized, placement.frame, strict=True))
    down, across = (
        taps_for(*axis, filter=filter, antialias=antialias, enlarges=enlarges)
        for axis in zip(placement.frame, placement.resized, placement.shift, placement.target, strict=True)
    )
    fewer_rows, fewer_columns = np.subtract(placement.frame, placement.resized)
    # Pillow 13's rule. Only a cubic overshoots, so with the other filters the order changes nothing.
    columns_first = antialias and filter == "bicubic" and fewer_rows > max(2 * fewer_columns, 0)
    read = np.unique(np.unique(down.starts)[:, None] + np.arange(down.count))
    row_starts = np.searchsorted(read, down.starts).astype(np.int32)
    tables = across.starts, across.weights, row_starts, down.weights
    sizes = (
        ints(across.count, down.count),
        ints(len(across.starts), len(down.starts)),
        ints(*placement.target[::-1]),
        ints(*placement.content),
        ints(2 if columns_first else int(antialias)),  # enum Passes
    )

    def places(first: np.ndarray, chroma: np.ndarray) -> Allocation:
        return upload_table(
            link, np.pad(np.stack([first, chroma], 1), ((0, MOST_LANES), (0, 0)), "edge").astype(np.int32)
        )

    rows: tuple[Rows, ...] = (None,) * planes
    whole = thinned = places(read, read >> (planes > 1))
    if len(read) < _WORTH_THINNING * placement.frame[0]:
        chroma, chroma_places = np.unique(read >> (planes > 1), return_inverse=True)
        rows, thinned = (read, chroma, chroma)[:planes], places(np.arange(len(read)), chroma_places)
    uploaded = tuple(upload_table(link, table) for table in tables)
    tiles, tile = (0, b"") if columns_first else _tiles(across, down, placement.target, tiling_for(link))
    return Resampling(uploaded, sizes, rows, whole, thinned, tiles, tile)


def _tiles(across: Taps, down: Taps, size: tuple[int, int], tiling: dict[str, int]) -> tuple[int, bytes]:
    """A ring holds a window of taps and what is made past it: the rest of four pixels, or of the lanes."""
    pixels, lines = 1 << (across.count + 2).bit_length(), 1 << (down.count + tiling["LANES"] - 2).bit_length()
    if pixels > tiling["RING"] or lines > tiling["LINES"]:
        return 0, b""
    blocks = math.ceil(size[1] / tiling["LANES"])
    each = math.ceil(blocks / math.ceil(blocks / (tiling["LINES"] // lines)))
    tiles = math.ceil(size[0] / tiling["BAND"]) * math.ceil(blocks / each)
    return tiles, ints(each, pixels - 1, lines - 1, 0)
