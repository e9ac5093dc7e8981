"""Keeps ONNX Runtime's sums of bytes exact.

Without VNNI it adds pairs of unsigned × signed products in 16 bits, which saturate. Unsigned weights take an
exact path. Its own switch for that needs the optimiser, and fails on a zero point that two weights share.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from clinfer import host

if TYPE_CHECKING:
    import onnx

# Places among the inputs: the zero point of an activation that may be signed; each weight with its own.
_PRODUCTS: dict[str, tuple[int | None, dict[int, int]]] = {
    "ConvInteger": (2, {1: 3}),
    "MatMulInteger": (2, {1: 3}),
    "QLinearConv": (2, {3: 5}),
    "QLinearMatMul": (2, {3: 5}),
    "QGemm": (2, {3: 5}),
    "MatMulIntegerToFloat": (4, {1: 5}),
    "QAttention": (None, {1: 7}),
    "DynamicQuantizeMatMul": (None, {1: 3}),
    "DynamicQuantizeLSTM": (None, {1: 9, 2: 11}),
}


def may_saturate(operators: Iterable[str]) -> bool:
    return not host.byte_dot() and any(operator in _PRODUCTS for operator in operators)


def unsaturated(serialised: bytes) -> bytes:
    """The same model, with stored signed weights and their zero points 128 higher where that matters."""
    if not may_saturate(name for name in _PRODUCTS if name.encode() in serialised):
        return serialised
    import onnx

    model = onnx.ModelProto.FromString(serialised)
    _raise_weights(model.graph, {}, set())
    return bytes(model.SerializeToString())


def _raise_weights(graph: onnx.GraphProto, stored: dict[str, onnx.TensorProto], unsigned: set[str]) -> None:
    from onnx import TensorProto, numpy_helper

    stored = stored | {tensor.name: tensor for tensor in graph.initializer}
    signed = {name for name, tensor in stored.items() if tensor.data_type == TensorProto.INT8}
    unsigned = unsigned | set(_unsigned_in(graph))
    raised: dict[str, np.ndarray] = {}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _raise_weights(attribute.g, stored, unsigned)
        zero, weights = _PRODUCTS.get(node.op_type, (None, {}))
        if zero is not None and unsigned.isdisjoint([node.input[0], *node.input[zero : zero + 1]]):
            continue  # signed × signed is exact, and signed × unsigned has no kernel
        inputs = dict(enumerate(node.input))
        places = [*weights, *weights.values()]
        if not signed.issuperset(inputs[place] for place in places if inputs.get(place)):
            continue
        for place in places:
            name = inputs.get(place, "")
            codes = numpy_helper.to_array(stored[name]) if name else np.zeros((), np.int8)
            node.input.extend([""] * (place + 1 - len(node.input)))
            node.input[place] = f"{name} + 128 for {' '.join(node.output)}"
            raised[node.input[place]] = np.asarray(codes.view(np.uint8) ^ 128)
    graph.initializer.extend(numpy_helper.from_array(codes, name) for name, codes in raised.items())


def _unsigned_in(graph: onnx.GraphProto) -> Iterator[str]:
    from onnx import TensorProto

    yield from (tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.UINT8)
    declared = (*graph.input, *graph.value_info)
    yield from (value.name for value in declared if value.type.tensor_type.elem_type == TensorProto.UINT8)
    yield from (node.output[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear")
