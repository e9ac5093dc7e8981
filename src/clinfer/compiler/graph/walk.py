"""Visit every graph of a model, as protobuf messages or as onnx-ir objects."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from clinfer.compiler.graph.limits import MAX_NESTING, PastLimit

Body = onnx.GraphProto | onnx.FunctionProto


def child_protos(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_bodies(body: Body, nesting: int = 0) -> Iterator[Body]:
    """This graph or function, then every graph inside it."""
    if nesting > MAX_NESTING:
        raise PastLimit("the nesting of its graphs", MAX_NESTING)
    yield body
    for node in body.node:
        for child in child_protos(node):
            yield from nested_bodies(child, nesting + 1)


def all_bodies(model: onnx.ModelProto) -> list[Body]:
    roots: list[Body] = [model.graph, *model.functions]
    return [body for root in roots for body in nested_bodies(root)]


def child_graphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def nested_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """This graph, then every graph inside it."""
    yield graph
    for node in graph:
        for child in child_graphs(node):
            yield from nested_graphs(child)
