"""The bodies that ONNX's schemas define for operators that are made of other operators."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from clinfer.compiler.graph.constants import lift_constants
from clinfer.compiler.graph.dead_nodes import drop_dead_nodes
from clinfer.compiler.graph.names import name_nodes
from clinfer.compiler.graph.walk import nested_bodies, nested_graphs


def expand_function(
    node: ir.Node, opset_imports: Mapping[str, int], input_types: Sequence[onnx.TypeProto | None]
) -> ir.Graph | None:
    """The graph that defines this node, or None where ONNX gives none for these attributes and types.

    Its inputs pair with the node's by position, and its outputs with the node's named outputs. It is
    simplified as a loaded model is, and carries the `opset_imports` that its nodes are written for.
    """
    version = opset_imports.get(node.domain, 1)
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    call = ir.serde.serialize_node(node)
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
    _bind(function, call, absent=set(function.input) - given)
    graph = ir.serde.deserialize_graph(
        onnx.GraphProto(
            name=function.name,
            node=function.node,
            input=[onnx.ValueInfoProto(name=name) for name in function.input[: len(node.inputs)]],
            output=[onnx.ValueInfoProto(name=name) for name in outputs],
        )
    )
    graph.opset_imports.update(opset_imports)
    graph.opset_imports.update({opset.domain: opset.version for opset in function.opset_import})
    name_nodes(graph)
    lift_constants(graph)
    drop_dead_nodes(graph)
    for scope in nested_graphs(graph):
        for inner in scope:
            inner.name = f"{node.name}/{inner.name}"
    return graph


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


def _bind(function: onnx.FunctionProto, call: onnx.NodeProto, absent: set[str]) -> None:
    """Put the call's attributes in place of references to them, and blank the inputs that it leaves out."""
    arguments = {attribute.name: attribute for attribute in call.attribute}
    for body in list(nested_bodies(function)):
        for inner in body.node:
            inner.input[:] = ["" if name in absent else name for name in inner.input]
            for position in reversed(range(len(inner.attribute))):
                attribute = inner.attribute[position]
                if attribute.ref_attr_name in arguments:
                    name = attribute.name
                    attribute.CopyFrom(arguments[attribute.ref_attr_name])
                    attribute.name = name
                elif attribute.ref_attr_name:
                    del inner.attribute[position]
