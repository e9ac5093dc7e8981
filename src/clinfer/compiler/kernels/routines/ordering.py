"""Sorting, non-maximum suppression, and drawing a token."""

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.routines.launch import lanes_for, name_buffers
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Routine
from clinfer.runtime.decoding import ChatColumn


def write_sort(writer: KernelWriter, routine: Routine) -> Kernel:
    (keys,) = routine.call.inputs
    rows, length = keys.shape
    lanes = lanes_for(writer, sizes.ceil_div(length, 2))
    body = writer.render(
        "routines/heap_select.cl" if lanes == 1 else "routines/bitonic_sort.cl",
        **name_buffers(writer, routine, ["keys"], ["result", "scratch"]),
        type=writer.stored_type(keys.dtype),
        length=length,
        count=routine.call.results[0].shape[1],
        lanes=lanes,
        key_bytes=keys.dtype.itemsize if writer.capabilities.has_int64 else 4,
    )
    return writer.finish("sort", body, rows, lanes)


def write_suppress(writer: KernelWriter, routine: Routine) -> Kernel:
    batch, classes, count = routine.call.inputs[1].shape
    lanes = lanes_for(writer, count)
    body = writer.render(
        "routines/suppress_in_order.cl" if writer.capabilities.family == "cpu" else "routines/suppress.cl",
        **name_buffers(writer, routine, ["corners", "keys", "threshold"], ["picks", "scratch"]),
        classes=classes,
        count=count,
        limit=routine.call.results[0].shape[2],
        width=writer.capabilities.vector_width,
        lanes=lanes,
    )
    return writer.finish("suppress", body, batch * classes, lanes)


def write_draw(writer: KernelWriter, routine: Routine) -> Kernel:
    chats, count = routine.call.inputs[0].shape
    lanes = lanes_for(writer, count)
    names = name_buffers(writer, routine, ["scores", "chats"], ["tokens"])
    body = writer.render("routines/draw.cl", **names, count=count, lanes=lanes, columns=ChatColumn)
    return writer.finish("draw", body, chats, lanes)
