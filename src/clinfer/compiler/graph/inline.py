"""Replace each call of a model's own function by its body."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from clinfer.compiler.graph.limits import MAX_FUNCTION_CALLS, MAX_NESTING, MAX_NODES, InvalidModel, PastLimit
from clinfer.compiler.graph.walk import child_graphs, nested_graphs


@dataclass(frozen=True)
class _Extent:
    """How large a graph is once its calls are inlined."""

    nodes: int
    calls: int
    nesting: int


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    # A few lines of functions that each call the next twice would expand past any memory.
    extent = _measure(model.graph, model, {}, ())
    if extent.nodes > MAX_NODES:
        raise PastLimit("its number of nodes, once its functions are inlined,", MAX_NODES)
    if extent.calls > MAX_FUNCTION_CALLS:
        raise PastLimit("its number of function calls", MAX_FUNCTION_CALLS)
    if extent.nesting > MAX_NESTING:
        raise PastLimit("the nesting of its functions and graphs", MAX_NESTING)
    RemoveUnusedFunctionsPass()(model)
    for function in model.functions.values():
        _prepare(function, model)
    for root in [model.graph, *(function.graph for function in model.functions.values())]:
        _complete_calls(root, model)
    InlinePass()(model)


def _measure(
    graph: ir.Graph,
    model: ir.Model,
    known: dict[ir.OperatorIdentifier, _Extent],
    callers: tuple[ir.OperatorIdentifier, ...],
) -> _Extent:
    if len(callers) > MAX_NESTING:
        raise PastLimit("the nesting of its functions", MAX_NESTING)
    nodes = calls = nesting = 0
    for node in graph:
        parts = [_measure(child, model, known, callers) for child in child_graphs(node)]
        callee = node.op_identifier()
        if callee in callers:
            raise InvalidModel(f"the function {node.op_type!r} calls itself")
        if callee in model.functions:
            if callee not in known:
                known[callee] = _measure(model.functions[callee].graph, model, known, (*callers, callee))
            parts.append(known[callee])
            calls += 1
        else:
            nodes += 1
        for part in parts:
            nodes, calls, nesting = nodes + part.nodes, calls + part.calls, max(nesting, part.nesting + 1)
    return _Extent(nodes, calls, nesting)


def _prepare(function: ir.Function, model: ir.Model) -> None:
    """Bring a function into the form that onnx-ir's inliner assumes."""
    function.sort()
    for position, output in enumerate(function.outputs):
        if output.producer() is None or output in function.outputs[:position]:
            copy = ir.node("Identity", [output])
            function.append(copy)
            function.outputs[position] = copy.outputs[0]
    nodes = [node for graph in nested_graphs(function.graph) for node in graph]
    for position, node in enumerate(nodes):
        node.name = node.name or f"{function.name}/{node.op_type}_{position}"
    # ONNX lets a function import another version than the model, if its operators mean the same in both.
    for domain, version in function.opset_imports.items():
        wanted = model.opset_imports.setdefault(domain, version)
        for node in nodes:
            if node.domain == domain and _since(node, version) != _since(node, wanted):
                raise InvalidModel(
                    f"the function {function.name!r} uses {node.op_type} of opset {version}, which means "
                    f"something else in the model's opset {wanted}"
                )
        function.opset_imports[domain] = wanted


def _since(node: ir.Node, version: int) -> int | None:
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, version, node.domain).since_version


def _complete_calls(root: ir.Graph, model: ir.Model) -> None:
    """A call may leave out outputs that it doesn't need."""
    for graph in nested_graphs(root):
        for node in graph:
            function = model.functions.get(node.op_identifier())
            if function is None:
                continue
            if len(node.outputs) > len(function.outputs):
                raise InvalidModel(f"a call of {function.name!r} takes more outputs than the function has")
            node.resize_outputs(len(function.outputs))
            for output in node.outputs:
                output.name = output.name or None  # the body's own name stays
