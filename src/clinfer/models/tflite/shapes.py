"""Operators that move values without changing them."""

import itertools
from typing import Any

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.models.tflite.builder import TO_CHANNELS_FIRST, Builder, Value, axis_in, converts, ints, like
from clinfer.models.tflite.reader import Operator, Tensor

_END = np.iinfo(np.int64).max


@converts("SHAPE")
def shape(graph: Builder, operator: Operator, values: Tensor) -> Value:
    sizes = graph.node("Shape", graph.read(values))
    return Value(graph.cast(sizes, operator.outputs[0].dtype))


@converts("RESHAPE")
def reshape(graph: Builder, operator: Operator, values: Tensor, sizes: Tensor | None = None) -> Value:
    if sizes is not None and sizes.rank == 1:
        wanted = graph.indices(sizes)
    else:  # older files keep the shape among the options
        wanted = np.array(
            operator.option("NewShapeAsNumpy") if operator.option("NewShapeLength") else [], np.int64
        )
    return Value(graph.node("Reshape", graph.read(values), wanted))


@converts("SQUEEZE")
def squeeze(graph: Builder, operator: Operator, values: Tensor) -> Value:
    axes = [ints(*operator.option("SqueezeDimsAsNumpy"))] if operator.option("SqueezeDimsLength") else []
    return Value(graph.node("Squeeze", graph.read(values), *axes))


@converts("EXPAND_DIMS")
def expand_dims(graph: Builder, operator: Operator, values: Tensor, axis: Tensor) -> Value:
    return Value(graph.node("Unsqueeze", graph.read(values), ints(graph.constant(axis).item())))


@converts("TRANSPOSE")
def transpose(graph: Builder, operator: Operator, values: Tensor, order: Tensor) -> Value:
    value = graph.as_it_is(values)
    axes = [axis_in(axis % values.rank, value.channels_first) for axis in graph.constant(order).tolist()]
    return Value(graph.node("Transpose", value.name, perm=axes))


@converts("CONCATENATION")
def concatenation(graph: Builder, operator: Operator, *parts: Tensor) -> Value:
    first = graph.prefers_channels_first(*parts)
    names = [graph.read(part, first) for part in parts]
    return Value(graph.node("Concat", *names, axis=axis_in(operator.option("Axis"), first)), first)


@converts("PACK")
def pack(graph: Builder, operator: Operator, *parts: Tensor) -> Value:
    axis = operator.option("Axis")
    slices = [graph.node("Unsqueeze", graph.read(part), ints(axis)) for part in parts]
    return Value(graph.node("Concat", *slices, axis=axis))


@converts("UNPACK")
def unpack(graph: Builder, operator: Operator, values: Tensor) -> list[Value]:
    whole, axis = graph.read(values), operator.option("Axis")
    places = (np.array(index, np.int64) for index in range(len(operator.outputs)))
    return [Value(graph.node("Gather", whole, place, axis=axis)) for place in places]


@converts("SPLIT", "SPLIT_V")
def split(graph: Builder, operator: Operator, *tensors: Tensor) -> list[Value]:
    values, axis_tensor = (tensors[1], tensors[0]) if operator.name == "SPLIT" else (tensors[0], tensors[2])
    value, axis = graph.as_it_is(values), graph.constant(axis_tensor).item()
    along, sizes = axis_in(axis, value.channels_first), [output.shape[axis] for output in operator.outputs]
    if None in sizes and operator.name == "SPLIT_V":
        raise UnsupportedError(f"{graph.label} splits an axis of open size unevenly")
    if None in sizes:
        whole = graph.node("Gather", graph.node("Shape", value.name), ints(along))
        share = graph.node("Div", whole, ints(len(sizes)))
        edges: list[Any] = [graph.node("Mul", share, ints(part)) for part in range(len(sizes) + 1)]
    else:
        edges = [*map(ints, itertools.accumulate((size or 0 for size in sizes), initial=0))]
    return [
        Value(graph.node("Slice", value.name, start, end, ints(along)), value.channels_first)
        for start, end in itertools.pairwise(edges)
    ]


@converts("SLICE")
def slice_by_size(graph: Builder, operator: Operator, values: Tensor, begin: Tensor, size: Tensor) -> Value:
    value, starts, sizes = graph.as_it_is(values), graph.indices(begin), graph.indices(size)
    to_the_end = graph.node("Less", sizes, ints(0))
    ends = graph.node("Where", to_the_end, ints(_END), graph.node("Add", starts, sizes))
    axes = ints(*(axis_in(axis, value.channels_first) for axis in range(values.rank)))
    return Value(graph.node("Slice", value.name, starts, ends, axes), value.channels_first)


@converts("STRIDED_SLICE")
def strided_slice(
    graph: Builder, operator: Operator, values: Tensor, begins: Tensor, ends: Tensor, strides: Tensor
) -> Value:
    """As numpy's indexing: each entry is a range, a single index, a new axis or an ellipsis."""
    steps = graph.constant(strides).tolist()

    def marked(mask: str, entry: int) -> bool:
        return bool(operator.option(f"{mask}Mask") >> entry & 1)

    first = graph.prefers_channels_first(values) and not (
        operator.option("ShrinkAxisMask") or operator.option("NewAxisMask")
    )
    result, axis, rank = graph.read(values, first), 0, values.rank
    for entry, step in enumerate(steps):
        begin, end = graph.entry(begins, entry), graph.entry(ends, entry)
        if marked("Ellipsis", entry):
            axis = rank - sum(not marked("NewAxis", later) for later in range(entry + 1, len(steps)))
        elif marked("NewAxis", entry):
            result, axis, rank = graph.node("Unsqueeze", result, ints(axis)), axis + 1, rank + 1
        elif marked("ShrinkAxis", entry):
            place = graph.node("Squeeze", ints(0) if marked("Begin", entry) else begin)
            result, rank = graph.node("Gather", result, place, axis=axis), rank - 1
        else:
            end = graph.node("Add", begin, end) if operator.option("Offset") else end
            begin = ints(0 if step > 0 else _END) if marked("Begin", entry) else begin
            end = ints(_END if step > 0 else -_END) if marked("End", entry) else end
            result = graph.node("Slice", result, begin, end, ints(axis_in(axis, first)), ints(step))
            axis += 1
    return Value(result, first)


@converts("PAD", "PADV2")
def pad(
    graph: Builder, operator: Operator, values: Tensor, widths: Tensor, filler: Tensor | None = None
) -> Value:
    value = graph.as_it_is(values)
    axes = TO_CHANNELS_FIRST if value.channels_first else range(values.rank)
    amounts = graph.margins(widths, axes)
    number = like(operator, graph.constant(filler).item() if filler else 0)
    return Value(graph.node("Pad", value.name, amounts, number), value.channels_first)


@converts("MIRROR_PAD")
def mirror_pad(graph: Builder, operator: Operator, values: Tensor, widths: Tensor) -> Value:
    value, amounts = graph.as_it_is(values), graph.constant(widths).astype(np.int64)
    amounts = amounts[list(TO_CHANNELS_FIRST)] if value.channels_first else amounts
    if not operator.option("Mode"):
        return Value(graph.node("Pad", value.name, amounts.T.ravel(), mode="reflect"), value.channels_first)
    result = value.name  # a mirror that repeats the edge, which ONNX lacks
    for axis, (before, after) in enumerate(amounts.tolist()):
        head = [graph.node("Slice", result, *map(ints, (before - 1, -_END, axis, -1)))] if before else []
        tail = [graph.node("Slice", result, *map(ints, (-1, -after - 1, axis, -1)))] if after else []
        result = graph.node("Concat", *head, result, *tail, axis=axis) if head or tail else result
    return Value(result, value.channels_first)


@converts("GATHER")
def gather(graph: Builder, operator: Operator, values: Tensor, positions: Tensor) -> Value:
    axis, batched = operator.option("Axis"), operator.option("BatchDims")
    if not batched:
        return Value(graph.node("Gather", graph.read(values), graph.read(positions), axis=axis))
    if batched != axis:
        raise UnsupportedError(f"{graph.label} has axes between its batch axes and the one that it indexes")
    places = graph.node("Unsqueeze", graph.cast(graph.read(positions), np.int64), ints(-1))
    return Value(graph.node("GatherND", graph.read(values), places, batch_dims=batched))


@converts("TILE")
def tile(graph: Builder, operator: Operator, values: Tensor, repeats: Tensor) -> Value:
    return Value(graph.node("Tile", graph.read(values), graph.indices(repeats)))


@converts("GATHER_ND")
def gather_nd(graph: Builder, operator: Operator, values: Tensor, positions: Tensor) -> Value:
    return Value(graph.node("GatherND", graph.read(values), graph.cast(graph.read(positions), np.int64)))


@converts("BROADCAST_TO", "FILL")
def broadcast(graph: Builder, operator: Operator, *tensors: Tensor) -> Value:
    values, sizes = tensors if operator.name == "BROADCAST_TO" else tensors[::-1]
    return Value(graph.node("Expand", graph.read(values), graph.indices(sizes)))


@converts("REVERSE_V2")
def reverse(graph: Builder, operator: Operator, values: Tensor, axes: Tensor) -> Value:
    bounds = np.array([(-1, -_END, axis, -1) for axis in graph.constant(axes).ravel().tolist()], np.int64)
    return Value(graph.node("Slice", graph.read(values), *bounds.T))


@converts("ZEROS_LIKE")
def zeros_like(graph: Builder, operator: Operator, values: Tensor) -> Value:
    value = graph.as_it_is(values)
    return Value(
        graph.node("Expand", like(operator, 0), graph.node("Shape", value.name)), value.channels_first
    )


@converts("RANGE")
def count(graph: Builder, operator: Operator, *bounds: Tensor) -> Value:
    return Value(graph.node("Range", *(graph.read(bound) for bound in bounds)))


@converts("BROADCAST_ARGS")
def common_shape(graph: Builder, operator: Operator, left: Tensor, right: Tensor) -> Value:
    spread = graph.node(
        "Expand", graph.node("Expand", like(operator, 0), graph.indices(left)), graph.indices(right)
    )
    return Value(graph.cast(graph.node("Shape", spread), operator.outputs[0].dtype))


@converts("ONE_HOT")
def one_hot(
    graph: Builder, operator: Operator, places: Tensor, depth: Tensor, on: Tensor, off: Tensor
) -> Value:
    """ONNX's own would count a negative place from the end."""
    axis = operator.option("Axis") % (places.rank + 1)
    every = np.arange(graph.constant(depth).item(), dtype=places.dtype).reshape(
        -1, *[1] * (places.rank - axis)
    )
    is_hot = graph.node("Equal", graph.node("Unsqueeze", graph.read(places), ints(axis)), every)
    return Value(graph.node("Where", is_hot, graph.read(on), graph.read(off)))


@converts("WHERE")
def true_places(graph: Builder, operator: Operator, condition: Tensor) -> Value:
    return Value(graph.node("Transpose", graph.node("NonZero", graph.read(condition)), perm=(1, 0)))


@converts("SCATTER_ND")
def scatter_nd(graph: Builder, operator: Operator, places: Tensor, updates: Tensor, sizes: Tensor) -> Value:
    zeros, where = graph.node("Expand", like(operator, 0), graph.indices(sizes)), graph.read(places)
    return Value(
        graph.node("ScatterND", zeros, graph.cast(where, np.int64), graph.read(updates), reduction="add")
    )


@converts("EMBEDDING_LOOKUP")
def look_up(graph: Builder, operator: Operator, rows: Tensor, table: Tensor) -> Value:
    return Value(graph.node("Gather", graph.read(table), graph.read(rows)))
