"""Nodes that the device can't run, gathered into a small model for the host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir

from clinfer.compiler.graph import value_info
from clinfer.compiler.graph.walk import child_graphs, nested_graphs
from clinfer.compiler.ir import build
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ops.schemas import schema_of
from clinfer.compiler.ops.scope import HOST, Scope
from clinfer.runtime.host_engines import open_onnx_runtime

_NAMES_SHOWN = 4
_HOST_ELEMENTS = (0, onnx.TensorProto.STRING, onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128)


def captured_by(graph: onnx_ir.Graph) -> list[onnx_ir.Value]:
    """The values of enclosing graphs that a subgraph reads."""
    graphs = list(nested_graphs(graph))
    read = [value for inner in graphs for node in inner for value in node.inputs if value is not None]
    read += [value for inner in graphs for value in inner.outputs]
    own = {value for inner in graphs for value in (*inner.inputs, *inner.initializers.values())}
    own.update(value for inner in graphs for node in inner for value in node.outputs)
    return [value for value in dict.fromkeys(read) if value not in own]


def reads_of(node: onnx_ir.Node) -> Iterator[onnx_ir.Value]:
    yield from (value for value in node.inputs if value is not None)
    for graph in child_graphs(node):
        yield from captured_by(graph)


def result_of(declared: onnx.TypeProto) -> tuple[Sequence[int | None], Any]:
    """The shape and type of a host step's result. Without a rank, it can't go to the device."""
    tensor = declared.tensor_type
    if tensor.elem_type in _HOST_ELEMENTS or not tensor.HasField("shape"):
        return (), HOST
    shape = [size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim]
    return shape, onnx_ir.DataType(tensor.elem_type).numpy()


def describe_refusals(reasons: Mapping[onnx_ir.Node, str]) -> str:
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
        self.reasons: dict[onnx_ir.Node, str] = {}
        self.types: dict[onnx_ir.Value, onnx.TypeProto] = {}  # of what the nodes compute
        self._copied: dict[onnx_ir.Value, onnx_ir.Value] = {}

    def add(self, node: onnx_ir.Node, reason: str) -> None:
        self.reasons[node] = reason
        inferred = self._infer(node)
        for value in node.outputs:
            self.types[value] = _better(inferred.get(value.name or "", onnx.TypeProto()), value)

    def add_constants(self, wanted: Sequence[onnx_ir.Value]) -> None:
        """Outputs that are constant strings: only a host step can hand them over."""
        for value in wanted:
            if value.const_value is not None and value not in self._copied.values():
                tensor = onnx_ir.AttrTensor("value", value.const_value)
                node = onnx_ir.Node("", "Constant", [], [tensor], name=value.name)
                node.outputs[0].name = f"{value.name} (copy)"
                self._copied[node.outputs[0]] = value
                self.add(node, "the device has no string type")

    def stays_on_host(self, value: onnx_ir.Value) -> bool:
        return result_of(self.types[value])[1] == HOST

    def close(self, kept: set[onnx_ir.Value]) -> None:
        """Make the host step, and hand its results to the scope."""
        scope = self._scope
        read = dict.fromkeys(value for node in self.reasons for value in reads_of(node))
        given = [value for value in read if value not in self.types]
        inputs = [value for value in given if value.const_value is None]
        outputs = [
            value
            for value in self.types
            if value in kept or value in self._copied or any(n not in self.reasons for n in value.consumers())
        ]
        graph = onnx.GraphProto(
            name="fallback",
            node=[onnx_ir.serde.serialize_node(node) for node in self.reasons],
            input=[onnx.ValueInfoProto(name=value.name, type=self._type_of(value)) for value in inputs],
            output=[onnx.ValueInfoProto(name=value.name) for value in outputs],
            initializer=[_initializer(value) for value in given if value.const_value is not None],
        )
        results = [result_of(self.types[value]) for value in outputs]
        options = {
            "model": _serialised(graph, self._opsets()),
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

    def _opsets(self) -> list[onnx.OperatorSetIdProto]:
        return [onnx.helper.make_opsetid(*opset) for opset in {"": 13, **self._scope.opsets}.items()]

    def _type_of(self, value: onnx_ir.Value) -> onnx.TypeProto:
        if value in self.types:
            return self.types[value]
        if value.const_value is not None:
            return onnx.helper.make_tensor_type_proto(
                value.const_value.dtype, value.const_value.shape.numpy()
            )
        return self._scope.type_of(self._scope.get(value))

    def _infer(self, node: onnx_ir.Node) -> dict[str, onnx.TypeProto]:
        schema = schema_of(node.domain, node.op_type, self._scope.opsets.get(node.domain, 1))
        types = {value.name or "": self._type_of(value) for value in reads_of(node)}
        if schema is None:
            return _ask_onnx_runtime(node, types, self._opsets())
        data = {}
        for value in node.inputs:
            item = self._scope.get(value) if value is not None and self._scope.has(value) else None
            if value is not None and isinstance(item, Tensor) and item.is_constant and item.is_small:
                data[value.name or ""] = onnx.numpy_helper.from_array(evaluate(item), value.name)
        proto = onnx_ir.serde.serialize_node(node)
        try:
            return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, self._opsets())
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            return {}  # the host engine has the last word on whether the node is valid


def _ask_onnx_runtime(
    node: onnx_ir.Node, types: Mapping[str, onnx.TypeProto], opsets: Sequence[onnx.OperatorSetIdProto]
) -> dict[str, onnx.TypeProto]:
    """It knows its own domains. Without types, everything after such a node would stay on the host too."""
    graph = onnx.helper.make_graph(
        [onnx_ir.serde.serialize_node(node)],
        "types",
        [onnx.ValueInfoProto(name=name, type=declared) for name, declared in types.items()],
        [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
    )
    try:
        outputs = open_onnx_runtime(_serialised(graph, opsets)).get_outputs()
    except Exception:  # it is missing or refuses the node, which the step reports when it opens
        return {}
    codes = {f"tensor({dtype.name.lower()})": dtype for dtype in onnx_ir.DataType}
    return {
        output.name: onnx.helper.make_tensor_type_proto(
            codes[output.type], [size if isinstance(size, int) else None for size in output.shape] or None
        )
        for output in outputs
        if output.type in codes
    }


def _serialised(graph: onnx.GraphProto, opsets: Sequence[onnx.OperatorSetIdProto]) -> bytes:
    version = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    return onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=max(version, 4)).SerializeToString()


def _better(inferred: onnx.TypeProto, value: onnx_ir.Value) -> onnx.TypeProto:
    """The inferred type, or the declared one if it says more. Declared sizes are often stale: drop them."""
    declared = value_info(value).type
    if not declared.WhichOneof("value") or (inferred.WhichOneof("value") and result_of(declared)[1] == HOST):
        return inferred
    for size in declared.tensor_type.shape.dim:
        size.Clear()
    return declared if result_of(inferred)[1] == HOST else inferred


def _initializer(value: onnx_ir.Value) -> onnx.TensorProto:
    assert value.const_value is not None
    tensor = onnx_ir.serde.serialize_tensor(value.const_value)
    tensor.name = value.name or ""
    return tensor
