"""Visit every graph of a model that is still protobuf messages."""

from collections.abc import Iterator

import onnx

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


def names_in(graph: onnx.GraphProto) -> Iterator[str]:
    """Of every value that it or a graph inside it defines."""
    for body in nested_bodies(graph):
        assert isinstance(body, onnx.GraphProto)
        yield from (info.name for info in body.input)
        yield from (tensor.name for tensor in body.initializer)
        yield from (name for node in body.node for name in node.output)
