"""A model whose values are objects, which know the nodes that make and read them.

It stands in for onnx-ir, whose import of sympy takes longer than reading and lowering most models.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(eq=False, slots=True)
class Value:
    name: str  # empty for an output that is left out
    declared: onnx.TypeProto | None = field(default=None, repr=False)
    producer: Node | None = field(default=None, repr=False)
    constant: np.ndarray | None = field(default=None, repr=False)
    number: int = 0  # among its model's constants, whose names may recur; equal tables share theirs
    uses: list[tuple[Node, int]] = field(default_factory=list, repr=False)  # each with the input's position

    @property
    def type(self) -> onnx.TypeProto:
        """A copy, which is empty if nothing is declared. Data is the truth, whatever a declaration says."""
        if self.constant is not None:
            return helper.make_tensor_type_proto(element_of(self.constant.dtype), self.constant.shape)
        return onnx.TypeProto.FromString(self.declared.SerializeToString() if self.declared else b"")

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        tensor = self.type.tensor_type
        sizes = (
            size.dim_value if size.HasField("dim_value") else size.dim_param or None
            for size in tensor.shape.dim
        )
        return tuple(sizes) if tensor.HasField("shape") else None

    def to_proto(self) -> onnx.ValueInfoProto:
        declared = self.type
        return onnx.ValueInfoProto(name=self.name, type=declared if declared.WhichOneof("value") else None)


@dataclass(frozen=True, slots=True)
class Attribute:
    proto: onnx.AttributeProto  # its name may be another, if a function passed it on
    value: Any  # a list is a tuple, and a tensor an array
    graphs: tuple[Graph, ...] = ()

    def to_proto(self, name: str) -> onnx.AttributeProto:
        if self.graphs or isinstance(self.value, np.ndarray):
            made = [graph.to_proto() for graph in self.graphs] or [numpy_helper.from_array(self.value)]
            return helper.make_attribute(name, made if isinstance(self.value, tuple) else made[0])
        copy = onnx.AttributeProto()
        copy.CopyFrom(self.proto)
        copy.name = name
        return copy


@dataclass(eq=False, slots=True)
class Node:
    name: str
    domain: str
    op_type: str
    inputs: list[Value | None] = field(repr=False)
    attributes: dict[str, Attribute] = field(default_factory=dict, repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes[attribute].value if attribute in self.attributes else default

    @property
    def graphs(self) -> list[Graph]:
        return [graph for attribute in self.attributes.values() for graph in attribute.graphs]

    def to_proto(self) -> onnx.NodeProto:
        outputs = [value.name for value in self.outputs]
        while outputs and not outputs[-1]:
            outputs.pop()
        return onnx.NodeProto(
            name=self.name,
            domain=self.domain,
            op_type=self.op_type,
            input=[value.name if value else "" for value in self.inputs],
            output=outputs,
            attribute=[attribute.to_proto(name) for name, attribute in self.attributes.items()],
        )


@dataclass(eq=False)
class Graph:
    name: str
    inputs: list[Value] = field(default_factory=list)
    initializers: dict[str, Value] = field(default_factory=dict)  # every constant is one
    nodes: list[Node] = field(default_factory=list)  # each after those that it reads from
    outputs: list[Value] = field(default_factory=list)

    def nested(self) -> Iterator[Graph]:
        """This graph, then every graph inside it."""
        yield self
        for node in self.nodes:
            for child in node.graphs:
                yield from child.nested()

    def to_proto(self) -> onnx.GraphProto:
        return onnx.GraphProto(
            name=self.name or "graph",
            node=[node.to_proto() for node in self.nodes],
            input=[value.to_proto() for value in self.inputs],
            output=[value.to_proto() for value in self.outputs],
            initializer=[*map(initializer_of, self.initializers.values())],
        )


@dataclass(eq=False)
class Model:
    graph: Graph
    opsets: dict[str, int]
    header: onnx.ModelProto = field(default_factory=onnx.ModelProto)  # for its metadata
    overridable: tuple[Value, ...] = ()  # initializers, as the model declares them among its inputs
    external_files: tuple[Path, ...] = ()  # other than its own, that weights were taken from

    @property
    def weight_bytes(self) -> int:
        values = (value for graph in self.graph.nested() for value in graph.initializers.values())
        return sum(value.constant.nbytes for value in values if value.constant is not None)

    def to_proto(self) -> onnx.ModelProto:
        return model_proto(self.graph.to_proto(), self.opsets)


def model_proto(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    imports = opset_protos(opsets)
    version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    return onnx.ModelProto(graph=graph, opset_import=imports, ir_version=max(version, 4))


def opset_protos(opsets: Mapping[str, int]) -> list[onnx.OperatorSetIdProto]:
    return [helper.make_opsetid(*opset) for opset in {"": 13, **opsets}.items()]


def initializer_of(value: Value) -> onnx.TensorProto:
    assert value.constant is not None
    return numpy_helper.from_array(value.constant, value.name)


def element_of(dtype: np.dtype) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def element_name(element: int) -> str:
    """As schemas and ONNX Runtime spell it."""
    return str(onnx.TensorProto.DataType.Name(element)).lower()  # type: ignore[arg-type]
