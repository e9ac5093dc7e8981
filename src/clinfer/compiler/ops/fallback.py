"""Nodes that the device can't run, gathered into a small model for the host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx

from clinfer.compiler.graph import linked
from clinfer.compiler.ir import build
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ops.schemas import schema_of
from clinfer.compiler.ops.scope import HOST, Scope
from clinfer.runtime.host_engines import open_onnx_runtime

_NAMES_SHOWN = 4
_HOST_ELEMENTS = (0, onnx.TensorProto.STRING, onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128)


def captured_by(graph: linked.Graph) -> list[linked.Value]:
    """The values of enclosing graphs that a subgraph reads."""
    graphs = list(graph.nested())
    read = [value for inner in graphs for node in inner.nodes for value in node.inputs if value is not None]
    read += [value for inner in graphs for value in inner.outputs]
    own = {value for inner in graphs for value in (*inner.inputs, *inner.initializers.values())}
    own.update(value for inner in graphs for node in inner.nodes for value in node.outputs)
    return [value for value in dict.fromkeys(read) if value not in own]


def reads_of(node: linked.Node) -> Iterator[linked.Value]:
    yield from (value for value in node.inputs if value is not None)
    for graph in node.graphs:
        yield from captured_by(graph)


def result_of(declared: onnx.TypeProto) -> tuple[Sequence[int | None], Any]:
    """The shape and type of a host step's result. Without a rank, it can't go to the device."""
    tensor = declared.tensor_type
    if tensor.elem_type in _HOST_ELEMENTS or not tensor.HasField("shape"):
        return (), HOST
    shape = [size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim]
    return shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def describe_refusals(reasons: Mapping[linked.Node, str]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for node, reason in reasons.items():
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        groups.setdefault((operator, reason), []).append(repr(node.name))
    clauses = []
    for (operator, reason), names in groups.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        clauses.append(f"{operator} {', '.join(names[:_NAMES_SHOWN])}{more} ({reason})")
    return "; ".join(clauses)


class Piece:
    """Nodes that run on the host in one crossing."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.reasons: dict[linked.Node, str] = {}
        self.types: dict[linked.Value, onnx.TypeProto] = {}  # of what the nodes compute
        self._copied: dict[linked.Value, linked.Value] = {}

    def add(self, node: linked.Node, reason: str) -> None:
        self.reasons[node] = reason
        inferred = self._infer(node)
        for value in node.outputs:
            self.types[value] = _better(inferred.get(value.name, onnx.TypeProto()), value)

    def add_constants(self, wanted: Sequence[linked.Value]) -> None:
        """Outputs that are constant strings: only a host step can hand them over."""
        for value in wanted:
            if value.constant is not None and value not in self._copied.values():
                node = linked.Node(
                    value.name, "", "Identity", [value], {}, [linked.Value(f"{value.name} (copy)")]
                )
                self._copied[node.outputs[0]] = value
                self.add(node, "the device has no string type")

    def stays_on_host(self, value: linked.Value) -> bool:
        return result_of(self.types[value])[1] == HOST

    def close(self, kept: set[linked.Value]) -> None:
        """Make the host step, and hand its results to the scope."""
        scope = self._scope
        read = dict.fromkeys(value for node in self.reasons for value in reads_of(node))
        given = [value for value in read if value not in self.types]
        inputs = [value for value in given if value.constant is None]
        outputs = [
            value
            for value in self.types
            if value in kept or value in self._copied or any(n not in self.reasons for n, _ in value.uses)
        ]
        graph = onnx.GraphProto(
            name="fallback",
            node=[node.to_proto() for node in self.reasons],
            input=[onnx.ValueInfoProto(name=value.name, type=self._type_of(value)) for value in inputs],
            output=[onnx.ValueInfoProto(name=value.name) for value in outputs],
            initializer=[linked.initializer_of(value) for value in given if value.constant is not None],
        )
        results = [result_of(self.types[value]) for value in outputs]
        options = {
            "model": linked.model_proto(graph, scope.opsets).SerializeToString(),
            "results": [[list(shape), "object" if dtype == HOST else dtype.name] for shape, dtype in results],
            "nodes": [node.name for node in self.reasons],
            "reason": describe_refusals(self.reasons),
        }
        operands = [scope.packed(scope.get(value)) for value in inputs]
        for value, tensor in zip(
            outputs, build.host_step("fallback", operands, results, options), strict=True
        ):
            scope.values[self._copied.get(value, value)] = tensor
            scope.host_types[tensor] = self.types[value]

    def _type_of(self, value: linked.Value) -> onnx.TypeProto:
        if value in self.types:
            return self.types[value]
        if value.constant is not None:
            return value.type
        return self._scope.type_of(self._scope.get(value))

    def _infer(self, node: linked.Node) -> dict[str, onnx.TypeProto]:
        schema = schema_of(node.domain, node.op_type, self._scope.opsets.get(node.domain, 1))
        types = {value.name: self._type_of(value) for value in reads_of(node)}
        if schema is None:
            return _ask_onnx_runtime(node, types, self._scope.opsets)
        data = {}
        for value in node.inputs:
            item = self._scope.get(value) if value is not None and self._scope.has(value) else None
            if value is not None and isinstance(item, Tensor) and item.is_constant and item.is_small:
                data[value.name] = onnx.numpy_helper.from_array(evaluate(item), value.name)
        proto, opsets = node.to_proto(), linked.opset_protos(self._scope.opsets)
        try:
            return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            return {}  # the host engine has the last word on whether the node is valid


def _ask_onnx_runtime(
    node: linked.Node, types: Mapping[str, onnx.TypeProto], opsets: Mapping[str, int]
) -> dict[str, onnx.TypeProto]:
    """It knows its own domains. Without types, everything after such a node would stay on the host too."""
    graph = onnx.helper.make_graph(
        [node.to_proto()],
        "types",
        [onnx.ValueInfoProto(name=name, type=declared) for name, declared in types.items()],
        [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
    )
    try:
        outputs = open_onnx_runtime(linked.model_proto(graph, opsets).SerializeToString()).get_outputs()
    except Exception:  # it is missing or refuses the node, which the step reports when it opens
        return {}
    codes = {f"tensor({linked.element_name(code)})": code for code in onnx.helper.get_all_tensor_dtypes()}
    return {
        output.name: onnx.helper.make_tensor_type_proto(
            codes[output.type], [size if isinstance(size, int) else None for size in output.shape] or None
        )
        for output in outputs
        if output.type in codes
    }


def _better(inferred: onnx.TypeProto, value: linked.Value) -> onnx.TypeProto:
    """The inferred type, or the declared one if it says more. Declared sizes are often stale: drop them."""
    declared = value.type
    if not declared.WhichOneof("value") or (inferred.WhichOneof("value") and result_of(declared)[1] == HOST):
        return inferred
    for size in declared.tensor_type.shape.dim:
        size.Clear()
    return declared if result_of(inferred)[1] == HOST else inferred
