"""From names to objects. A function's call becomes its body, and a Constant node an initializer."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from clinfer.compiler.graph.limits import MAX_FUNCTION_CALLS, MAX_NESTING, MAX_NODES, InvalidModel, PastLimit
from clinfer.compiler.graph.linked import Attribute, Graph, Node, Value
from clinfer.compiler.graph.order import sorted_nodes
from clinfer.compiler.graph.tidying import drop_dead_nodes, name_nodes, note_uses, number_constants
from clinfer.compiler.graph.walk import Body

_CONSTANT_TYPES: dict[int, Any] = {
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), np.float32),
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), np.int64),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), object),
}


@dataclass(frozen=True)
class _Place:
    """What names and references to attributes mean in one graph, or in one call of a function."""

    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    arguments: Mapping[str, tuple[AttributeProto, "_Place"]] = field(default_factory=dict)
    callers: tuple[onnx.FunctionProto, ...] = ()
    results: dict[str, Value] = field(default_factory=dict)  # the caller's, that the body is yet to make


class Linker:
    def __init__(
        self,
        opsets: dict[str, int],
        read: Callable[[onnx.TensorProto], np.ndarray],
        functions: Iterable[onnx.FunctionProto] = (),
        taken: Iterable[str] = (),
    ) -> None:
        """`opsets` gains the domains that functions import. Their values get none of the `taken` names."""
        self._opsets, self._read, self._taken = opsets, read, set(taken)
        self._functions = {(_domain(item), item.name, item.overload): item for item in functions}
        self._stored: dict[Value, onnx.TensorProto] = {}
        self._nodes = self._calls = 0
        self._sizes: dict[int, int] = {}  # by a function's identity

    def link(
        self, body: onnx.GraphProto, arguments: Iterable[AttributeProto] = (), absent: Iterable[str] = ()
    ) -> Graph:
        """Its nodes are sorted, needed and uniquely named. Only then are weights read."""
        place = _Place(arguments={item.name: (item, _Place()) for item in arguments})
        graph = self._graph(body, place, 0, absent)
        name_nodes(graph)
        drop_dead_nodes(graph)
        note_uses(graph)
        constants = [value for inner in graph.nested() for value in inner.initializers.values()]
        for value in constants:
            if value.constant is None:
                value.constant = self._read(self._stored[value])
        number_constants(constants)
        return graph

    def _graph(self, body: onnx.GraphProto, around: _Place, depth: int, absent: Iterable[str] = ()) -> Graph:
        graph, place = Graph(body.name), replace(around, values=around.values.new_child(), results={})
        graph.inputs = [self._define(info.name, info.type, place) for info in body.input]
        place.values.update(dict.fromkeys(absent))
        for tensor in body.initializer:
            value = place.values.maps[0].get(tensor.name) or self._define(tensor.name, None, place)
            graph.initializers[value.name], self._stored[value] = value, tensor
        self._add_nodes(body, graph, place, depth)
        graph.outputs = [found for info in body.output if (found := place.values[info.name])]
        return graph

    def _define(self, name: str, declared: onnx.TypeProto | None, place: _Place) -> Value:
        if name in place.results:
            place.values[name] = result = place.results.pop(name)
            return result
        value = Value(name, declared)
        if name:
            place.values[name] = value
        if name and place.callers:
            while value.name in self._taken:
                value.name = f"{value.name}_{len(self._taken)}"
            self._taken.add(value.name)
        return value

    def _add_nodes(self, body: Body, graph: Graph, place: _Place, depth: int) -> None:
        if depth > MAX_NESTING:
            raise PastLimit("the nesting of its functions and graphs", MAX_NESTING)
        infos = [*body.value_info, *(body.output if isinstance(body, onnx.GraphProto) else ())]
        declared = {info.name: info.type for info in infos if info.HasField("type")}
        for position, proto in enumerate(sorted_nodes(body)):
            inputs = [place.values[name] if name else None for name in proto.input]
            given = {item.name: found for item in proto.attribute if (found := _resolved(item, place))}
            outputs = [self._define(name, declared.get(name), place) for name in proto.output]
            node = Node(proto.name, _domain(proto), proto.op_type, inputs, {}, outputs)
            if function := self._functions.get((node.domain, node.op_type, proto.overload)):
                self._inline(function, node, given, graph, place.callers, depth + 1)
                continue
            if place.callers:
                node.name = node.name or f"{place.callers[-1].name}/{node.op_type}_{position}"
                self._check_meaning(node, place.callers[-1])
            if (node.domain, node.op_type) == ("", "Constant"):
                self._add_constant(node, [item for item, _ in given.values()], graph)
            else:
                node.attributes = {name: self._attribute(*found, depth) for name, found in given.items()}
                self._add(node, graph)

    def _add(self, node: Node, graph: Graph) -> None:
        self._nodes += 1
        self._make_room(0)
        graph.nodes.append(node)
        for value in node.outputs:
            value.producer = node

    def _add_constant(self, node: Node, attributes: Sequence[AttributeProto], graph: Graph) -> None:
        if len(attributes) != 1 or len(node.outputs) != 1 or node.inputs:
            raise InvalidModel(f"the Constant node {node.name!r} needs one value and one output")
        (attribute,), (value,) = attributes, node.outputs
        if attribute.type == AttributeProto.TENSOR:
            self._stored[value] = attribute.t
        elif attribute.type in _CONSTANT_TYPES:
            value.constant = np.array(helper.get_attribute_value(attribute), _CONSTANT_TYPES[attribute.type])
        else:
            kind = AttributeProto.AttributeType.Name(attribute.type)
            raise InvalidModel(f"the Constant node {node.name!r} holds a {kind}")
        graph.initializers[value.name] = value

    def _attribute(self, proto: AttributeProto, place: _Place, depth: int) -> Attribute:
        def linked(item: Any) -> Any:
            if isinstance(item, onnx.GraphProto):
                return self._graph(item, place, depth + 1)
            if isinstance(item, bytes):
                return item.decode(errors="surrogateescape")
            return self._read(item) if isinstance(item, onnx.TensorProto) else item

        stored = helper.get_attribute_value(proto)
        items = tuple(map(linked, stored if isinstance(stored, list) else [stored]))
        graphs = items if items and isinstance(items[0], Graph) else ()
        return Attribute(proto, items if isinstance(stored, list) else items[0], graphs)

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: Node,
        given: Mapping[str, tuple[AttributeProto, _Place]],
        graph: Graph,
        callers: tuple[onnx.FunctionProto, ...],
        depth: int,
    ) -> None:
        self._calls += 1
        if self._calls > MAX_FUNCTION_CALLS:  # a few that each call the next twice would fill any memory
            raise PastLimit("its number of function calls", MAX_FUNCTION_CALLS)
        self._make_room(self._size_of(function))
        if any(function is caller for caller in callers):
            raise InvalidModel(f"the function {function.name!r} calls itself")
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise InvalidModel(f"a call of {function.name!r} has more inputs or outputs than the function")
        values = dict.fromkeys(function.input) | dict(zip(function.input, call.inputs, strict=False))
        defaults = {item.name: (item, _Place()) for item in function.attribute_proto}
        results = [
            (name, value) for name, value in zip(function.output, call.outputs, strict=False) if value.name
        ]
        place = _Place(ChainMap(values), {**defaults, **given}, (*callers, function), dict(results))
        self._add_nodes(function, graph, place, depth)
        for name, value in results:
            if place.values[name] is not value:  # an input, or a result that is given twice
                copy = f"{function.name}/{name}"
                self._add(Node(copy, "", "Identity", [place.values[name]], {}, [value]), graph)

    def _make_room(self, nodes: int) -> None:
        if self._nodes + nodes > MAX_NODES:
            raise PastLimit("its number of nodes, once its functions are inlined,", MAX_NODES)

    def _size_of(self, function: onnx.FunctionProto, depth: int = 0) -> int:
        """At least so many nodes, which refuses a huge model before it is linked."""
        if id(function) not in self._sizes and depth <= MAX_NESTING:
            self._sizes[id(function)] = 0  # if it calls itself
            callees = (
                self._functions.get((_domain(node), node.op_type, node.overload)) for node in function.node
            )
            self._sizes[id(function)] = sum(
                self._size_of(callee, depth + 1) if callee else 1 for callee in callees
            )
        return self._sizes.get(id(function), 0)

    def _check_meaning(self, node: Node, function: onnx.FunctionProto) -> None:
        """A function may import another version than the model, if its operators mean the same in both."""
        for opset in (opset for opset in function.opset_import if opset.domain == node.domain):
            wanted = self._opsets.setdefault(node.domain, opset.version)
            if _since(node, opset.version) != _since(node, wanted):
                raise InvalidModel(
                    f"the function {function.name!r} uses {node.op_type} of opset {opset.version}, which "
                    f"means something else in the model's opset {wanted}"
                )


def _resolved(attribute: AttributeProto, place: _Place) -> tuple[AttributeProto, _Place] | None:
    return place.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else (attribute, place)


def _domain(item: onnx.NodeProto | onnx.FunctionProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def _since(node: Node, version: int) -> int | None:
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, version, node.domain).since_version
