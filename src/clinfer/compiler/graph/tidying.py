"""What a linked graph needs before it is lowered: names, numbers, no dead nodes, each value's readers."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from clinfer.compiler.graph.linked import Graph, Value

_SAMPLES = 61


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


def number_constants(constants: Sequence[Value]) -> None:
    """Exporters repeat tables under other names. Only those that agree in a sample are read whole."""
    alike: dict[object, list[tuple[Value, np.ndarray]]] = defaultdict(list)
    for number, value in enumerate(constants):
        value.number, array = number, value.constant
        if array is not None and array.size > _SAMPLES and not array.dtype.hasobject:
            sample = array.flat[:: array.size // _SAMPLES].tobytes()
            alike[array.dtype, array.shape, sample].append((value, array))
    for group in alike.values():
        numbers: dict[bytes, int] = {}
        for value, array in group if len(group) > 1 else ():
            value.number = numbers.setdefault(
                hashlib.sha256(array.ravel().view(np.uint8).data).digest(), value.number
            )
