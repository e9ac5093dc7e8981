"""How a graph's results lie in memory, which code after a graph break may rely on.

It may write through a result that is a view of an argument, or call `view` on one that is channels-last.
"""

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
        self._orders = [*map(_order_of, results)]
        needed = set(self._results.values())
        for node in reversed(graph.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        self._steps = [node for node in graph.graph.nodes if node in needed and node.op != "placeholder"]

    def restore(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        """The device gave row-major copies. PyTorch makes the views again, which costs nothing."""
        outputs = tuple(map(_in_order, outputs, self._orders))
        if not self._results:
            return outputs
        interpreter = torch.fx.Interpreter(self._graph, garbage_collect_values=False)
        values = interpreter.env = dict(zip(self._arguments, arguments, strict=True))
        for node in self._steps:
            values[node] = interpreter.run_node(node)
        return tuple(
            values[self._results[at]] if at in self._results else each for at, each in enumerate(outputs)
        )


def _example_of(node: Any) -> Any:
    """The stand-in that was traced, if it is a dense tensor."""
    example: Any = getattr(node, "meta", {}).get("example_value")
    return example if isinstance(example, torch.Tensor) and example.layout == torch.strided else None


def _memory_of(node: Any) -> int | None:
    return None if (example := _example_of(node)) is None else example.untyped_storage()._cdata


def _order_of(node: Any) -> list[int]:
    """The axes from the outermost in memory, or none if that is the usual order."""
    if (example := _example_of(node)) is None:
        return []
    # Comparing symbols would tie the graph to these sizes.
    strides = [(each.node.hint if isinstance(each, torch.SymInt) else each) or 0 for each in example.stride()]
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return order if all(strides) and order != sorted(order) else []


def _in_order(output: Any, order: list[int]) -> Any:
    if not order:
        return output
    return output.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
