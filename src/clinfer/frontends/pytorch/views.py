"""Results that are views of a graph's arguments. Code after a graph break may write through them."""

from collections.abc import Sequence
from typing import Any

import torch


class Views:
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self._graph = graph
        self._arguments = [node for node in graph.graph.nodes if node.op == "placeholder"]
        given = {*map(_memory_of, self._arguments)} - {None}
        (results,) = graph.graph.output_node().args
        self._results = {at: node for at, node in enumerate(results) if _memory_of(node) in given}
        needed = set(self._results.values())
        for node in reversed(graph.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        self._steps = [node for node in graph.graph.nodes if node in needed and node.op != "placeholder"]

    def restore(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        """The device gave copies. PyTorch makes the views again, which costs nothing."""
        if not self._results:
            return outputs
        interpreter = torch.fx.Interpreter(self._graph, garbage_collect_values=False)
        values = interpreter.env = dict(zip(self._arguments, arguments, strict=True))
        for node in self._steps:
            values[node] = interpreter.run_node(node)
        return tuple(
            values[self._results[at]] if at in self._results else each for at, each in enumerate(outputs)
        )


def _memory_of(node: Any) -> int | None:
    example: Any = getattr(node, "meta", {}).get("example_value")
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return example.untyped_storage()._cdata if is_dense else None
