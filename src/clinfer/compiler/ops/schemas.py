"""What ONNX's schemas say about a node."""

from collections.abc import Sequence
from functools import cache

import onnx

from clinfer.compiler.graph import linked
from clinfer.compiler.ir.notes import ShapeError
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ops.registry import Unsupported
from clinfer.compiler.ops.scope import HOST, Lowered

_OLDEST_OPSET = 7


@cache
def schema_of(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    known = 0 < opset < 2**31 and onnx.defs.has(name, opset, domain)
    return onnx.defs.get_schema(name, opset, domain) if known else None


def has_body(node: linked.Node, opset: int) -> bool:
    schema = schema_of(node.domain, node.op_type, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


@cache
def _expectations(
    domain: str, name: str, opset: int
) -> tuple[list[tuple[str, str, set[str]]], dict[str, int]]:
    schema = schema_of(domain, name, opset)
    if schema is None:
        return [], {}
    inputs = [(item.name, item.type_str * item.is_homogeneous, set(item.types)) for item in schema.inputs]
    return inputs, {key: attribute.type.value for key, attribute in schema.attributes.items()}  # type: ignore[attr-defined]


def check_node(node: linked.Node, opset: int, inputs: Sequence[Lowered | None]) -> None:
    """Refuse types that the operator does not take: no kernel could be written for them."""
    if not node.domain and opset < _OLDEST_OPSET and {"broadcast", "is_test"} & node.attributes.keys():
        raise Unsupported(f"it has a meaning from before opset {_OLDEST_OPSET}")
    formals, attributes = _expectations(node.domain, node.op_type, opset)
    for name, attribute in node.attributes.items():
        if attributes.get(name, kind := attribute.proto.type) != kind:
            found, expected = map(onnx.AttributeProto.AttributeType.Name, (kind, attributes[name]))
            raise ShapeError(f"its attribute '{name}' is {found}, not {expected}")
    bound: dict[str, Tensor] = {}
    for position, item in enumerate(inputs if formals else ()):
        if not isinstance(item, Tensor) or item.dtype == HOST:
            continue
        name, parameter, allowed = formals[min(position, len(formals) - 1)]
        if f"tensor({linked.element_name(linked.element_of(item.dtype))})" not in allowed:
            raise ShapeError(f"its input '{name}' can't be {item.dtype} in opset {opset}")
        if parameter and bound.setdefault(parameter, item).dtype != item.dtype:
            raise ShapeError(f"its input '{name}' is {item.dtype}, and another is {bound[parameter].dtype}")
