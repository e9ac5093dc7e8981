"""Check that a parsed model is a graph at all: within the limits, and with a source for every value."""

from collections import ChainMap

import onnx

from clinfer.compiler.graph.limits import MAX_NODES, InvalidModel, PastLimit
from clinfer.compiler.graph.text import NotText, check_text, mend_text
from clinfer.compiler.graph.walk import Body, child_protos

_ATTRIBUTE_TYPES = frozenset(onnx.AttributeProto.AttributeType.values()) - {onnx.AttributeProto.UNDEFINED}


def check_structure(model: onnx.ModelProto, bodies: list[Body]) -> None:
    if sum(len(body.node) for body in bodies) > MAX_NODES:
        raise PastLimit("its number of nodes", MAX_NODES)
    if not model.graph.output:
        raise InvalidModel("its graph has no outputs")
    try:
        _check_model(model)
    except NotText:  # rare, and mending visits every field
        mend_text(model)
        _check_model(model)


def _check_model(model: onnx.ModelProto) -> None:
    check_text(model.producer_name, model.producer_version, model.domain, model.doc_string)
    check_text(model.graph.name, model.graph.doc_string)
    for entry in model.metadata_props:
        check_text(entry.key, entry.value)
    _check_body(model.graph, ChainMap(), in_function=False)
    for function in model.functions:
        _check_body(function, ChainMap(), in_function=True)
    for imports in [model.opset_import, *(function.opset_import for function in model.functions)]:
        for opset in imports:
            check_text(opset.domain)
            if opset.domain == "ai.onnx":  # the long name of the default domain
                opset.domain = ""
            if not (0 if opset.domain else 1) <= opset.version < 1 << 31:
                raise InvalidModel(f"it imports version {opset.version} of the operators {opset.domain!r}")


def _check_body(body: Body, outer: ChainMap[str, None], *, in_function: bool) -> None:
    if isinstance(body, onnx.GraphProto):
        inputs = [info.name for info in body.input]
        outputs = [info.name for info in body.output]
        constants = [tensor.name for tensor in body.initializer]
        constants += [sparse.values.name for sparse in body.sparse_initializer]
    else:
        inputs, outputs, constants = list(body.input), list(body.output), []
    check_text(*inputs, *outputs, *constants)
    if "" in inputs or "" in constants:
        raise InvalidModel("one of its inputs or initializers has no name")

    # An initializer may be listed as an input too, and some exporters write one twice.
    listed = set(inputs)
    produced = [name for node in body.node for name in node.output if name]
    own: dict[str, None] = {}
    for name in [*inputs, *(set(constants) - listed), *produced]:
        if name in own:
            raise InvalidModel(f"the value {name!r} is defined twice")
        own[name] = None
    for name in outputs:
        if name not in own:
            raise InvalidModel(f"nothing produces the output {name!r}")
    visible = outer.new_child(own)
    for node in body.node:
        _check_node(node, visible, in_function=in_function)


def _check_node(node: onnx.NodeProto, visible: ChainMap[str, None], *, in_function: bool) -> None:
    check_text(node.name, node.op_type, node.domain, node.doc_string, *node.input, *node.output)
    called = f"the node {node.name!r} ({node.op_type})" if node.name else f"a {node.op_type!r} node"
    if not node.op_type:
        raise InvalidModel(f"the node {node.name!r} has no operator")
    for name in node.input:
        if name and name not in visible:
            raise InvalidModel(f"{called} reads {name!r}, which no node, input or initializer provides")
    for attribute in node.attribute:
        check_text(attribute.name, attribute.ref_attr_name)
        if attribute.type not in _ATTRIBUTE_TYPES:
            raise InvalidModel(f"the attribute {attribute.name!r} of {called} has no type")
        if attribute.type == attribute.SPARSE_TENSOR and not attribute.HasField("sparse_tensor"):
            raise InvalidModel(f"the attribute {attribute.name!r} of {called} lacks its sparse tensor")
        if attribute.ref_attr_name and not in_function:
            raise InvalidModel(f"the attribute {attribute.name!r} of {called} refers to no function")
    for child in child_protos(node):
        _check_body(child, visible, in_function=in_function)
