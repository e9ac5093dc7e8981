"""Leave one kind of constant in a graph: the initializer."""

import numpy as np
import onnx_ir as ir

from clinfer.compiler.graph.limits import InvalidModel
from clinfer.compiler.graph.walk import nested_graphs

_OVERRIDABLE = "clinfer.overridable"
_KINDS = ir.AttributeType
_NUMBERS = {_KINDS.FLOAT: np.float32, _KINDS.FLOATS: np.float32, _KINDS.INT: np.int64, _KINDS.INTS: np.int64}


def lift_constants(graph: ir.Graph) -> None:
    """Turn Constant nodes into initializers. onnx-ir's pass leaves those that are a graph's output."""
    for scope in nested_graphs(graph):
        for node in scope:
            if (node.domain, node.op_type) != ("", "Constant"):
                continue
            if len(node.attributes) != 1 or len(node.outputs) != 1 or node.inputs:
                raise InvalidModel(f"the Constant node {node.name!r} needs one value and one output")
            output = node.outputs[0]
            if output.name:
                constant = ir.Value(name=output.name, const_value=_tensor_of(node))
                output.replace_all_uses_with(constant, replace_graph_outputs=True)
                scope.register_initializer(constant)
            scope.remove(node, safe=True)
        for value in scope.initializers.values():
            assert value.const_value is not None
            # The data is the truth, whatever a declaration of the same name says.
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())


def drop_constant_inputs(graph: ir.Graph) -> None:
    """Old exporters list every weight as an input too. Compiled in, a weight can be packed and fused."""
    stored = [value for value in graph.inputs if value.const_value is not None]
    graph.meta[_OVERRIDABLE] = [ir.Value(name=item.name, type=item.type, shape=item.shape) for item in stored]
    for value in stored:
        graph.inputs.remove(value)


def overridable_initializers(graph: ir.Graph) -> list[ir.Value]:
    """As the model declares them among its inputs."""
    return list(graph.meta[_OVERRIDABLE])


def _tensor_of(node: ir.Node) -> ir.TensorProtocol:
    (attribute,) = node.attributes.values()
    if attribute.type == _KINDS.TENSOR:
        return attribute.value  # `as_tensor` checks a protocol, which takes longer than all else here
    if attribute.type in _NUMBERS:
        return ir.Tensor(np.array(attribute.value, _NUMBERS[attribute.type]))
    if attribute.type in (_KINDS.STRING, _KINDS.STRINGS):
        is_list = attribute.type == _KINDS.STRINGS
        texts = attribute.value if is_list else [attribute.value]
        encoded = [text if isinstance(text, bytes) else text.encode() for text in texts]
        return ir.StringTensor(encoded, shape=ir.Shape([len(texts)] if is_list else []))
    raise InvalidModel(f"the Constant node {node.name!r} holds a {attribute.type.name}")
