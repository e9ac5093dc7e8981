"""A GPU's stable sort of rows: tiles are sorted in local memory and then merged, by the whole device."""

from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.choice import power_of_two_at_least, power_of_two_at_most
from clinfer.compiler.kernels.routines.launch import Named, NewWriter, independent_items, lanes_for
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Buffer

_MOST_HELD = 2048  # keys, in local memory
_MOST_SIFTED = 32  # by each work-item
_WAYS = 8  # runs that one launch merges


@dataclass(frozen=True)
class Keys:
    """Signed integers, in rows."""

    buffer: Buffer
    rows: Size
    length: Size
    greatest_first: bool = False

    def at(self, writer: KernelWriter, row: str, position: str) -> str:
        address = f"{row} * {writer.size(self.length)} + {position}"
        return "~" * self.greatest_first + f"({Named(writer, self.buffer).at(address)})"


def write(
    new_writer: NewWriter, keys: Keys, count: Size, order: Buffer, *, leaves_last: bool = False
) -> list[Kernel]:
    """Fills `order` with the positions of each row's first `count` keys.

    With `leaves_last`, keys at the very end of their type's order get no rank.
    """
    writer, rows, length = new_writer(), keys.rows, keys.length
    dtype = keys.buffer.dtype if writer.capabilities.has_int64 else INT32
    room = power_of_two_at_most(writer.capabilities.local_memory / (3 * dtype.itemsize))
    longest, most = sizes.bounds(length)[1], sizes.bounds(count)[1]
    tile = room = min(_MOST_HELD, room, power_of_two_at_least(longest))
    # Fewer work-items name fewer keys, and twice as many as are wanted give a close bound.
    lanes = lanes_for(
        writer, room // 2 if longest > room else int(min(room // 2, max(2 * most, room // 16, 32)))
    )
    most_sifted = 3 * lanes // 4
    if longest > room > 2 * lanes and most <= most_sifted:  # only the wanted work-items' keys are held
        tile = lanes * min(power_of_two_at_most(room / max(most, 1)), _MOST_SIFTED)
    tiles, most_tiles = sizes.ceil_div(length, tile), longest / tile
    kept = sizes.minimum(length, tiles * sizes.minimum(count, tile))
    runs = {"run_keys": Buffer("scratch", dtype, 2 * rows * kept)}
    runs["run_places"] = Buffer("scratch", INT32, 2 * rows * kept)
    shared = {"length": length, "count": count, "tile": tile, "kept": kept, "leaves_greatest": leaves_last}
    body = writer.render(
        "routines/sort_tiles.cl",
        **shared,
        **{name: most_tiles > 1 and writer.buffer(item, written=True) for name, item in runs.items()},
        order=sizes.bounds(tiles)[0] <= 1 and writer.buffer(order, written=True),
        key=lambda row, position: keys.at(writer, row, position),
        type=writer.stored_type(dtype),
        key_bytes=dtype.itemsize,
        tiles=tiles,
        room=room,
        lanes=lanes,
        most_sifted=most_sifted,
        together=1 if most <= most_sifted else sizes.clamp(tile // (2 * lanes), 1, 4),
        sifts=sizes.bounds(count)[0] <= most_sifted and tile > 2 * lanes and count != length,
    )
    sorting = writer.finish("sort", body, rows * tiles, lanes)
    if most_tiles <= 1:
        return [sorting]
    writer = new_writer()
    groups, lanes = independent_items(writer, rows * kept)
    body = writer.render(
        "routines/merge_runs.cl",
        **shared,
        **{name: writer.buffer(item, written=True) for name, item in (runs | {"order": order}).items()},
        type=writer.stored_type(dtype),
        rows=rows,
        groups=groups,
        lanes=lanes,
        ways=_WAYS,
    )
    return [sorting, writer.finish("merge", body, _merges(length, tile) * groups, lanes, turn=groups)]


def _merges(length: Size, span: int) -> Size:
    """How many launches make one run of those that each cover `span` keys."""
    if sizes.bounds(length)[1] <= span:
        return 0
    return sizes.clamp(length - span, 0, 1) + _merges(length, _WAYS * span)
