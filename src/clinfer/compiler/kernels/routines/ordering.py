"""Sorting, non-maximum suppression, and drawing a token."""

from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.kernels.routines import merge_sort
from clinfer.compiler.kernels.routines.launch import Named, NewWriter, lanes_for, name_buffers
from clinfer.compiler.kernels.writer import Kernel, function_text
from clinfer.compiler.schedule.groups import Buffer, Routine
from clinfer.runtime.decoding import ChatColumn


def write_sort(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (keys,) = new_writer(), routine.call.inputs
    (rows, length), count = keys.shape, routine.call.results[0].shape[1]
    if writer.capabilities.family != "cpu":
        ranked = merge_sort.Keys(routine.inputs[0], rows, length)
        return merge_sort.write(new_writer, ranked, count, routine.results[0])
    body = writer.render(
        "routines/heap_select.cl",
        **name_buffers(writer, routine, ["keys"], ["result"]),
        scratch=Named.written(writer, Buffer("scratch", INT32, 2 * keys.size)),
        length=length,
        count=count,
        key_bytes=keys.dtype.itemsize if writer.capabilities.has_int64 else 4,
    )
    return [writer.finish("sort", body, rows, 1)]


def write_suppress(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (batch, classes, count) = new_writer(), routine.call.inputs[1].shape
    rows, lanes = batch * classes, lanes_for(writer, count)
    order = Buffer("scratch", INT32, rows * count)
    names = name_buffers(writer, routine, ["corners", "keys", "threshold"], ["picks"])
    shape = {"classes": classes, "count": count, "limit": routine.call.results[0].shape[2]}
    if writer.capabilities.family == "cpu":
        width, heap = writer.capabilities.vector_width, Named.written(writer, order)
        body = writer.render("routines/suppress_in_order.cl", **names, **shape, scratch=heap, width=width)
        return [writer.finish("suppress", body, rows, 1)]
    keys = merge_sort.Keys(routine.inputs[1], rows, count, greatest_first=True)
    body = writer.render("routines/suppress.cl", **names, **shape, order=Named(writer, order), lanes=lanes)
    overlapping = function_text("routines/overlapping.cl", count=min(lanes, 32))
    return [
        *merge_sort.write(new_writer, keys, count, order, leaves_last=True),
        writer.finish("suppress", body, rows, lanes, preamble=overlapping),
    ]


def write_draw(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, (chats, count) = new_writer(), routine.call.inputs[0].shape
    lanes = lanes_for(writer, count)
    names = name_buffers(writer, routine, ["scores", "chats"], ["tokens"])
    body = writer.render("routines/draw.cl", **names, count=count, lanes=lanes, columns=ChatColumn)
    return [writer.finish("draw", body, chats, lanes)]
