"""The tables and launch sizes that take one size of frame to the model's input."""

from dataclasses import dataclass

import numpy as np

from clinfer.device.memory import Allocation
from clinfer.device.transfer import Link
from clinfer.vision.launcher import ints, upload_table
from clinfer.vision.placement import Placement
from clinfer.vision.taps import Taps, taps_for
from clinfer.vision.upload import Rows

TILING = {"BAND": 8, "TILE": 128, "SPAN": 1024}  # see resample_tiles.cl
_WORTH_THINNING = 0.8  # a frame is uploaded whole if more of its rows than this are read


@dataclass(frozen=True)
class Resampling:
    tables: tuple[Allocation, ...]
    sizes: tuple[bytes, ...]
    rows: tuple[Rows, ...]  # of each plane, those that any tap reads
    whole_rows: Allocation  # where the kernel finds each row, if all were uploaded
    thinned_rows: Allocation  # and if only `rows` were
    tile_columns: int  # 0 where the kernel of tiles can't serve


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
    tables = across.starts, across.weights, down.starts, down.weights
    sizes = (
        ints(across.count, down.count),
        ints(len(across.starts), len(down.starts)),
        ints(*placement.target[::-1]),
        ints(*placement.content),
        ints(2 if columns_first else int(antialias)),  # enum Passes
    )
    every = np.arange(placement.frame[0])
    chroma_shift = int(planes > 1)
    whole = thinned = upload_table(link, np.stack([every, every >> chroma_shift], 1).astype(np.int32))
    rows: tuple[Rows, ...] = (None,) * planes
    read = np.unique(np.unique(down.starts)[:, None] + np.arange(down.count))
    if len(read) < _WORTH_THINNING * len(every):
        chroma = np.unique(read >> chroma_shift)
        places = [np.searchsorted(read, every), np.searchsorted(chroma, every >> chroma_shift)]
        rows, thinned = (
            (read, chroma, chroma)[:planes],
            upload_table(link, np.stack(places, 1).astype(np.int32)),
        )
    uploaded = tuple(upload_table(link, table) for table in tables)
    return Resampling(uploaded, sizes, rows, whole, thinned, 0 if columns_first else _tile_columns(across))


def _tile_columns(across: Taps) -> int:
    """The widest tile whose source pixels fit the kernel's buffer."""
    columns = TILING["TILE"]
    while columns >= 4:
        edges = np.arange(0, len(across.starts), columns)
        reach = np.maximum.reduceat(across.starts, edges) - (np.minimum.reduceat(across.starts, edges) & ~1)
        if reach.max() + across.count <= TILING["SPAN"]:
            return columns
        columns //= 2
    return 0
