"""Put every node after the nodes that it reads from."""

import graphlib

import onnx

from clinfer.compiler.graph.limits import InvalidModel
from clinfer.compiler.graph.walk import Body, child_protos


def sorted_nodes(body: Body) -> list[onnx.NodeProto]:
    nodes = list(body.node)
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    needs = [[makers[name] for name in _reads(node) if name in makers] for node in nodes]
    if all(max(earlier, default=-1) < number for number, earlier in enumerate(needs)):
        return nodes
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()]
    except graphlib.CycleError as error:
        names = (repr(nodes[number].name or nodes[number].op_type) for number in error.args[1][1:9])
        raise InvalidModel(f"its graph has a cycle through {', '.join(names)}") from None


def _reads(node: onnx.NodeProto) -> list[str]:
    names = list(node.input)
    for child in child_protos(node):
        own = {item.name for item in (*child.input, *child.initializer)}  # type: ignore[attr-defined]
        own.update(*(inner.output for inner in child.node))
        names += (name for inner in child.node for name in _reads(inner) if name not in own)
    return names
