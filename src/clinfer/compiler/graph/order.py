"""Put every node after the nodes that it reads from."""

import graphlib

import onnx_ir as ir

from clinfer.compiler.graph.limits import InvalidModel
from clinfer.compiler.graph.walk import child_graphs, nested_graphs


def sort_nodes(graph: ir.Graph) -> None:
    if _is_sorted(graph, set()):  # as nearly every file is, and checking costs a tenth of sorting
        return
    try:
        graph.sort()
    except ValueError as error:
        raise InvalidModel(f"its graph has a cycle{_describe_cycle(graph)}") from error


def _is_sorted(graph: ir.Graph, done: set[ir.Node | None]) -> bool:
    done.add(None)  # the producer of inputs and initializers
    for node in graph:
        if any(value is not None and value.producer() not in done for value in node.inputs):
            return False
        if not all(_is_sorted(child, done) for child in child_graphs(node)):
            return False
        done.add(node)
    return True


def _describe_cycle(graph: ir.Graph) -> str:
    needs = {
        node: [*node.predecessors(), *(inner for child in child_graphs(node) for inner in child)]
        for scope in nested_graphs(graph)
        for node in scope
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return " through " + ", ".join(repr(node.name) for node in error.args[1][1:9])
    return ""
