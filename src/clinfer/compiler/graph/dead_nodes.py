"""Drop the nodes and initializers that no output depends on.

onnx-ir's pass also drops unused optional outputs, and their number is part of what some nodes mean:
it is how BatchNormalization is told to use the batch's own statistics.
"""

import onnx_ir as ir

from clinfer.compiler.graph.walk import child_graphs, nested_graphs


def drop_dead_nodes(graph: ir.Graph) -> None:
    """The graph must be sorted."""
    for node in reversed(graph):
        if any(map(_is_needed, node.outputs)):
            for child in child_graphs(node):
                drop_dead_nodes(child)
            continue
        for inner in [
            inner for child in child_graphs(node) for scope in nested_graphs(child) for inner in scope
        ]:
            inner.resize_inputs(0)  # or what a dead branch reads would stay alive
        graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not _is_needed(value) and not value.is_graph_input():
            del graph.initializers[name]


def _is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
