"""Whether a model's outputs are probabilities already, from the nodes that compute them."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from clinfer.device import cache
from clinfer.models.sources import ModelSource

if TYPE_CHECKING:
    from clinfer.compiler.graph import linked

Bounds = tuple[float, float]

_ANY = -math.inf, math.inf
_ROUNDING = 0.01  # three thirds in half precision, or a step of 8 bits
_LARGEST_CONSTANT = 1 << 16
_SQUASHING = {"Softmax", "Sigmoid", "HardSigmoid", "Hardmax", "QLinearSoftmax", "QLinearSigmoid"}
# These move, pick or average their first input's values. Quantising only changes how they are stored.
_KEEPING = {
    *("Identity", "Cast", "CastLike", "Dropout", "QuantizeLinear", "DequantizeLinear"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "ReduceMean", "ReduceMax", "ReduceMin"),
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
}


def which_are_probabilities(source: ModelSource) -> list[bool]:
    """For each output. The answer is cached, since a warm start doesn't parse the model."""
    key = cache.cache_key(source.digest(), Path(__file__).read_bytes())
    if (stored := cache.read("plans", key)) is not None:
        return [*map(bool, stored)]
    from clinfer.compiler.graph import load_model

    verdicts = [*map(is_within_0_and_1, _bounds_of_outputs(load_model(source).graph, {}))]
    cache.write("plans", key, [bytes(verdicts)])
    return verdicts


def is_within_0_and_1(bounds: Bounds) -> bool:
    return bounds[0] >= -_ROUNDING and bounds[1] <= 1 + _ROUNDING


def _bounds_of_outputs(graph: "linked.Graph", known: dict["linked.Value | None", Bounds]) -> list[Bounds]:
    for value in graph.initializers.values():
        tensor = value.constant
        if tensor is not None and "float" in tensor.dtype.name and 0 < tensor.size <= _LARGEST_CONSTANT:
            known[value] = float(tensor.min()), float(tensor.max())
    for node in graph.nodes:
        if node.op_type == "If":
            branches = [_bounds_of_outputs(branch, known) for branch in node.graphs]
            known.update(zip(node.outputs, map(_union, zip(*branches, strict=True)), strict=True))
        else:
            bounds = _bounds_of(node, [known.get(value, _ANY) for value in node.inputs])
            known.update(dict.fromkeys(node.outputs, bounds))
    return [known.get(value, _ANY) for value in graph.outputs]


def _bounds_of(node: "linked.Node", inputs: list[Bounds]) -> Bounds:
    match node.op_type, inputs:
        case kind, _ if kind in _SQUASHING:
            return 0, 1
        case kind, [first, *_] if kind in _KEEPING:
            return first
        case "Concat" | "Mean" | "Max" | "Min", _:
            return _union(inputs)
        case "Where", [_, *choices]:
            return _union(choices)
        case "LogSoftmax", _:
            return -math.inf, 0
        case "Exp", [(_, high)]:
            return 0, 1 if high <= 0 else math.inf
        case "Add" | "Sum", _:
            return sum(low for low, _ in inputs), sum(high for _, high in inputs)
        case "Sub", [(low, high), (least, most)]:
            return low - most, high - least
        case "Mul", [(low, high), (least, most)] if min(low, least) >= 0:
            return low * least, high * most
        case "Div", [(low, _), _] if low >= 0 and _divides_by_its_sum(node):
            return 0, 1
        case "Div", [(low, high), (least, most)] if low >= 0 and least > 0:
            return low / most, high / least
        case "Clip", [(low, high), *limits]:
            least = node.get("min", [*limits, _ANY][0][0])
            most = node.get("max", [*limits, _ANY, _ANY][1][1])
            return max(low, least), min(high, most)
    return _ANY


def _divides_by_its_sum(node: "linked.Node") -> bool:
    """As a softmax that is written out does."""
    share, total = node.inputs
    source = None if total is None else total.producer
    while source is not None and source.op_type in ("Unsqueeze", "Expand", "Reshape") and source.inputs[0]:
        source = source.inputs[0].producer
    return source is not None and source.op_type == "ReduceSum" and source.inputs[0] is share


def _union(several: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*several, strict=True)
    return min(lows), max(highs)
