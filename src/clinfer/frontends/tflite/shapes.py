"""Operators that move values without changing them."""

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.frontends.tflite.builder import TO_CHANNELS_FIRST, Builder, Value, axis_in, converts, ints, like
from clinfer.frontends.tflite.reader import Operator, Tensor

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
    return Value(
        graph.node(
            "Concat", *(graph.node("Unsqueeze", graph.read(part), ints(axis)) for part in parts), axis=axis
        )
    )


@converts("UNPACK")
def unpack(graph: Builder, operator: Operator, values: Tensor) -> list[Value]:
    return [
        Value(
            graph.node("Gather", graph.read(values), np.array(index, np.int64), axis=operator.option("Axis"))
        )
        for index in range(len(operator.outputs))
    ]


@converts("SPLIT", "SPLIT_V")
def split(graph: Builder, operator: Operator, *tensors: Tensor) -> list[Value]:
    values, axis_tensor = (tensors[1], tensors[0]) if operator.name == "SPLIT" else (tensors[0], tensors[2])
    value, axis = graph.as_it_is(values), graph.constant(axis_tensor).item()
    parts, start = [], 0
    for output in operator.outputs:
        if (size := output.shape[axis]) is None:
            raise UnsupportedError(f"{graph.label} splits an axis of open size")
        bounds = ints(start), ints(start + size), ints(axis_in(axis, value.channels_first))
        parts.append(Value(graph.node("Slice", value.name, *bounds), value.channels_first))
        start += size
    return parts


@converts("SLICE")
def slice_by_size(graph: Builder, operator: Operator, values: Tensor, begin: Tensor, size: Tensor) -> Value:
    value, starts = graph.as_it_is(values), graph.constant(begin).astype(np.int64)
    ends = np.where(graph.constant(size) < 0, _END, starts + graph.constant(size))
    axes = ints(*(axis_in(axis, value.channels_first) for axis in range(values.rank)))
    return Value(graph.node("Slice", value.name, starts, ends, axes), value.channels_first)


@converts("STRIDED_SLICE")
def strided_slice(graph: Builder, operator: Operator, values: Tensor, *bounds: Tensor) -> Value:
    """As numpy's indexing: each entry is a range, a single index, a new axis or an ellipsis."""
    entries = list(zip(*(graph.constant(bound).tolist() for bound in bounds), strict=True))

    def marked(mask: str, entry: int) -> bool:
        return bool(operator.option(f"{mask}Mask") >> entry & 1)

    ranges = []
    dropped: list[int] = []
    added: list[int] = []
    axis = 0
    for entry, (begin, end, step) in enumerate(entries):
        if marked("Ellipsis", entry):
            axis = values.rank - sum(not marked("NewAxis", later) for later in range(entry + 1, len(entries)))
            continue
        if marked("NewAxis", entry):
            added.append(axis - len(dropped) + len(added))
            continue
        end += begin if operator.option("Offset") else 0
        begin = (0 if step > 0 else _END) if marked("Begin", entry) else begin
        end = (_END if step > 0 else -_END) if marked("End", entry) else end
        if marked("ShrinkAxis", entry):
            end, step = begin + 1 or _END, 1
            dropped.append(axis)
        ranges.append((begin, end, axis, step))
        axis += 1
    first = graph.prefers_channels_first(values) and not dropped and not added
    result = graph.read(values, first)
    if ranges:
        moved = [(begin, end, axis_in(axis, first), step) for begin, end, axis, step in ranges]
        result = graph.node("Slice", result, *np.array(moved, np.int64).T)
    result = graph.node("Squeeze", result, ints(*dropped)) if dropped else result
    return Value(graph.node("Unsqueeze", result, ints(*added)) if added else result, first)


@converts("PAD", "PADV2", "MIRROR_PAD")
def pad(
    graph: Builder, operator: Operator, values: Tensor, widths: Tensor, filler: Tensor | None = None
) -> Value:
    value, amounts = graph.as_it_is(values), graph.constant(widths).astype(np.int64)
    amounts = amounts[list(TO_CHANNELS_FIRST)] if value.channels_first else amounts
    if operator.name != "MIRROR_PAD":
        number = like(operator, graph.constant(filler).item() if filler else 0)
        return Value(graph.node("Pad", value.name, amounts.T.ravel(), number), value.channels_first)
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
    if batched := operator.option("BatchDims"):
        if batched != operator.option("Axis"):
            raise UnsupportedError(
                f"{graph.label} has axes between its batch axes and the one that it indexes"
            )
        places = graph.node("Unsqueeze", graph.cast(graph.read(positions), np.int64), ints(-1))
        return Value(graph.node("GatherND", graph.read(values), places, batch_dims=batched))
    return Value(
        graph.node("Gather", graph.read(values), graph.read(positions), axis=operator.option("Axis"))
    )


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
