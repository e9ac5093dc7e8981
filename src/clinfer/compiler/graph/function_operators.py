"""The bodies that ONNX's schemas define for operators that are made of other operators."""

from collections.abc import Mapping, Sequence

import onnx

from clinfer.compiler.graph.linked import Model, Node
from clinfer.compiler.graph.linking import Linker
from clinfer.compiler.graph.weights import array_of


def expand_function(
    node: Node, opsets: Mapping[str, int], input_types: Sequence[onnx.TypeProto | None]
) -> Model | None:
    """The model that defines this node, or None where ONNX gives none for these attributes and types.

    Its inputs pair with the node's by position, and its outputs with the node's named outputs. It is
    simplified as a loaded model is.
    """
    version = opsets.get(node.domain, 1)
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    call = node.to_proto()
    for name, declared in schema.attributes.items():
        if name not in node.attributes and declared.default_value.type:
            call.attribute.append(declared.default_value)
    function = _function_of(schema, version, call, input_types)
    if function is None or len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
        return None
    outputs = [name for name, value in zip(function.output, node.outputs, strict=False) if value.name]
    if not set(outputs) <= {name for inner in function.node for name in inner.output}:
        return None

    given = {name for name, value in zip(function.input, node.inputs, strict=False) if value is not None}
    body = onnx.GraphProto(
        name=function.name,
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
        output=[onnx.ValueInfoProto(name=name) for name in outputs],
    )
    own = {**opsets, **{opset.domain: opset.version for opset in function.opset_import}}
    graph = Linker(own, array_of).link(body, call.attribute, absent=set(function.input) - given)
    del graph.inputs[len(node.inputs) :]
    for inner in (inner for scope in graph.nested() for inner in scope.nodes):
        inner.name = f"{node.name}/{inner.name}"
    return Model(graph, own)


def _function_of(
    schema: onnx.defs.OpSchema,
    version: int,
    call: onnx.NodeProto,
    input_types: Sequence[onnx.TypeProto | None],
) -> onnx.FunctionProto | None:
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    contextual = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = [*fixed, *contextual]
    if not versions:
        return None
    # An operator has a body for each opset in which one of its parts changed.
    chosen = max((known for known in versions if known <= version), default=min(versions))
    if chosen in fixed:
        serialised = schema.get_function_with_opset_version(chosen)  # type: ignore[attr-defined]
    else:
        types = [b"" if declared is None else declared.SerializeToString() for declared in input_types]
        try:
            serialised = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                chosen, call.SerializeToString(), types
            )
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError):
            return None
    function = onnx.FunctionProto.FromString(serialised)
    return function if function.node else None
