"""What a linked graph needs before it is lowered: names, no dead nodes, and each value's readers."""

from clinfer.compiler.graph.linked import Graph, Value


def name_nodes(graph: Graph) -> None:
    """The first node to hold a name keeps it. An unnamed node is called after its operator and position."""
    nodes = [node for scope in graph.nested() for node in scope.nodes]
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


def drop_dead_nodes(graph: Graph, needed: set[Value | None] | None = None) -> None:
    """Unused outputs stay: their number tells BatchNormalization to use the batch's own statistics."""
    needed, alive = set() if needed is None else needed, []
    needed.update(graph.inputs, graph.outputs)
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            alive.append(node)
            needed.update(node.inputs)
            for child in node.graphs:
                drop_dead_nodes(child, needed)
    graph.nodes = alive[::-1]
    graph.initializers = {name: value for name, value in graph.initializers.items() if value in needed}


def note_uses(graph: Graph) -> None:
    for node in (node for scope in graph.nested() for node in scope.nodes):
        for position, value in enumerate(node.inputs):
            if value:
                value.uses.append((node, position))
