"""Give every node a name of its own, so that messages, profiles and kernels can point at it."""

import onnx_ir as ir

from clinfer.compiler.graph.walk import nested_graphs


def name_nodes(graph: ir.Graph) -> None:
    """The first node to hold a name keeps it. An unnamed node is called after its operator and position."""
    nodes = [node for scope in nested_graphs(graph) for node in scope]
    taken = {node.name for node in nodes}
    seen = set()
    for position, node in enumerate(nodes):
        if not node.name or node.name in seen:
            name = f"{node.name or node.op_type}_{position}"
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)
        seen.add(node.name)
