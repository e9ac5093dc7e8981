"""Elementwise operators, products and reductions."""

from typing import Any

import numpy as np

from clinfer.models.tflite.builder import Builder, Value, axis_in, converts, ints, like
from clinfer.models.tflite.reader import Operator, Tensor

CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_NAMED_ALIKE = (
    *("ABS", "NEG", "SIGN", "CEIL", "FLOOR", "ROUND"),
    *("COS", "SIN", "EXP", "LOG", "SQRT", "ELU", "RELU", "TANH"),
)
_RENAMED = {"LOGISTIC": "Sigmoid", "HARD_SWISH": "HardSwish", "LOGICAL_NOT": "Not"}
_UNARY = {name: name.title() for name in _NAMED_ALIKE} | _RENAMED
_BINARY = {name: name.title() for name in ("ADD", "SUB", "MUL", "DIV", "POW", "EQUAL", "GREATER", "LESS")} | {
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "PRELU": "PRelu",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS_EQUAL": "LessOrEqual",
    "SQUARED_DIFFERENCE": "Sub",
    "NOT_EQUAL": "Equal",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}
_SMALLEST_NORM = 1e-6


def activate(graph: Builder, operator: Operator, name: str, value: Value) -> Value:
    """A function of one value, by its TensorFlow Lite name."""
    if name in CLIPS:
        result = graph.node("Clip", value.name, *(like(operator, end) for end in CLIPS[name]))
    elif name == "LEAKY_RELU":
        result = graph.node("LeakyRelu", value.name, alpha=float(operator.option("Alpha")))
    elif name == "GELU":
        result = graph.node(
            "Gelu", value.name, approximate="tanh" if operator.option("Approximate") else "none"
        )
    elif name == "RSQRT":
        result = graph.node("Reciprocal", graph.node("Sqrt", value.name))
    elif name == "SQUARE":
        result = graph.node("Mul", value.name, value.name)
    else:
        result = graph.node(_UNARY[name], value.name)
    return Value(result, value.channels_first)


@converts(*_UNARY, *CLIPS, "LEAKY_RELU", "GELU", "RSQRT", "SQUARE")
def unary(graph: Builder, operator: Operator, values: Tensor) -> Value:
    return activate(graph, operator, operator.name, graph.as_it_is(values))


@converts(*_BINARY)
def binary(graph: Builder, operator: Operator, left: Tensor, right: Tensor) -> Value:
    first = graph.prefers_channels_first(left, right) and max(left.rank, right.rank) == 4
    result = graph.node(_BINARY[operator.name], graph.read(left, first), graph.read(right, first))
    if operator.name == "SQUARED_DIFFERENCE":
        result = graph.node("Mul", result, result)
    return Value(graph.node("Not", result) if operator.name == "NOT_EQUAL" else result, first)


@converts("FLOOR_DIV", "FLOOR_MOD")
def floor_division(graph: Builder, operator: Operator, left: Tensor, right: Tensor) -> Value:
    dividend, divisor = graph.read(left), graph.read(right)
    if like(operator, 0).dtype.kind == "f":
        quotient = graph.node("Floor", graph.node("Div", dividend, divisor))
    elif operator.name == "FLOOR_MOD":
        return Value(graph.node("Mod", dividend, divisor))
    else:  # ONNX divides integers towards zero, but its Mod has the divisor's sign
        multiple = graph.node("Sub", dividend, graph.node("Mod", dividend, divisor))
        quotient = graph.node("Div", multiple, divisor)
    if operator.name == "FLOOR_DIV":
        return Value(quotient)
    return Value(graph.node("Sub", dividend, graph.node("Mul", quotient, divisor)))


@converts("ATAN2")
def angle(graph: Builder, operator: Operator, rise: Tensor, run: Tensor) -> Value:
    y, x, zero = graph.read(rise), graph.read(run), like(operator, 0)
    slope = graph.node("Where", graph.node("Equal", y, zero), zero, graph.node("Div", y, x))
    turn = graph.node("Where", graph.node("Less", y, zero), like(operator, -np.pi), like(operator, np.pi))
    behind = graph.node("Where", graph.node("Less", x, zero), turn, zero)
    return Value(graph.node("Add", graph.node("Atan", slope), behind))


@converts("ADD_N")
def add_all(graph: Builder, operator: Operator, *terms: Tensor) -> Value:
    first = graph.prefers_channels_first(*terms)
    return Value(graph.node("Sum", *(graph.read(term, first) for term in terms)), first)


@converts("SELECT", "SELECT_V2")
def select(graph: Builder, operator: Operator, condition: Tensor, chosen: Tensor, other: Tensor) -> Value:
    where = graph.read(condition)
    if operator.name == "SELECT" and condition.rank == 1 < chosen.rank:  # it picks along the first axis
        where = graph.node("Unsqueeze", where, ints(*range(1, chosen.rank)))
    return Value(graph.node("Where", where, graph.read(chosen), graph.read(other)))


@converts("CAST", "QUANTIZE", "DEQUANTIZE", "DENSIFY")
def change_storage(graph: Builder, operator: Operator, values: Tensor) -> Value:
    """Every value is already a dense array of real numbers, and each quantised result is rounded anyway."""
    value, target = graph.as_it_is(values), like(operator, 0).dtype
    return Value(graph.cast(value.name, target), value.channels_first)


@converts("FULLY_CONNECTED")
def fully_connected(
    graph: Builder, operator: Operator, values: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Value:
    rows = graph.read(values)
    if not operator.option("KeepNumDims"):
        rows = graph.node("Reshape", rows, ints(-1, weights.shape[1] or 0))
    product = graph.node("MatMul", rows, graph.permuted(weights, (1, 0)))
    return Value(graph.node("Add", product, graph.read(bias)) if bias else product)


@converts("BATCH_MATMUL")
def batch_matmul(graph: Builder, operator: Operator, left: Tensor, right: Tensor) -> Value:
    def operand(side: Tensor, adjoint: str) -> str | np.ndarray:
        swapped = [*range(side.rank - 2), side.rank - 1, side.rank - 2]
        return graph.permuted(side, swapped) if operator.option(adjoint) else graph.read(side)

    return Value(graph.node("MatMul", operand(left, "AdjX"), operand(right, "AdjY")))


@converts("SOFTMAX", "LOG_SOFTMAX")
def softmax(graph: Builder, operator: Operator, values: Tensor) -> Value:
    value, beta = graph.as_it_is(values), operator.option("Beta", 1)
    scaled = value.name if beta == 1 else graph.node("Mul", value.name, like(operator, beta))
    kind = "Softmax" if operator.name == "SOFTMAX" else "LogSoftmax"
    return Value(graph.node(kind, scaled, axis=axis_in(-1, value.channels_first)), value.channels_first)


@converts("L2_NORMALIZATION")
def l2_normalisation(graph: Builder, operator: Operator, values: Tensor) -> Value:
    norm = graph.node("ReduceL2", graph.read(values), ints(-1))
    return Value(
        graph.node("Div", graph.read(values), graph.node("Max", norm, like(operator, _SMALLEST_NORM)))
    )


@converts(*_REDUCTIONS)
def reduce(graph: Builder, operator: Operator, values: Tensor, axes: Tensor) -> Value:
    chosen = sorted({axis % values.rank for axis in graph.constant(axes).ravel().tolist()})
    keep = bool(operator.option("KeepDims"))
    # Without its rows and columns an image is the same in either layout.
    first = graph.prefers_channels_first(values) and (keep or {1, 2} <= set(chosen))
    moved = ints(*(axis_in(axis, first) for axis in chosen))
    result = graph.node(
        _REDUCTIONS[operator.name],
        graph.read(values, first),
        moved,
        keepdims=int(keep),
        noop_with_empty_axes=1,
    )
    return Value(result, first and keep)


@converts("ARG_MAX", "ARG_MIN")
def arg_extreme(graph: Builder, operator: Operator, values: Tensor, axis: Tensor) -> Value:
    kind = "ArgMax" if operator.name == "ARG_MAX" else "ArgMin"
    found = graph.node(kind, graph.read(values), axis=graph.constant(axis).item(), keepdims=0)
    return Value(graph.cast(found, operator.outputs[0].dtype))


@converts("TOPK_V2")
def top_k(graph: Builder, operator: Operator, values: Tensor, count: Tensor) -> list[Value]:
    largest, places = graph.top(graph.read(values), ints(graph.constant(count).item()))
    return [Value(largest), Value(graph.cast(places, operator.outputs[1].dtype))]


@converts("CUMSUM")
def cumulative_sum(graph: Builder, operator: Operator, values: Tensor, axis: Tensor) -> Value:
    ends: dict[str, Any] = {name.lower(): int(operator.option(name)) for name in ("Exclusive", "Reverse")}
    return Value(graph.node("CumSum", graph.read(values), np.array(graph.constant(axis).item()), **ends))
