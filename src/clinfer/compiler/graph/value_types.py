"""Check the types that a model declares, and carry those that onnx-ir can't hold (ONNX-ML's maps)."""

import onnx
import onnx_ir as ir

from clinfer.compiler.graph.limits import InvalidModel, check_sizes
from clinfer.compiler.graph.walk import Body

_DECLARED_TYPE = "clinfer.declared_type"
_ELEMENT_TYPES = frozenset(int(dtype) for dtype in ir.DataType)


def check_declared_types(model: onnx.ModelProto, bodies: list[Body]) -> dict[str, onnx.TypeProto]:
    """Check every declaration. Maps are taken out, and the main graph's are returned by value name."""
    for info in model.graph.input:
        if not _is_complete(info.type):
            raise InvalidModel(f"the input {info.name!r} has no type")
    maps = {}
    for body in bodies:
        ends = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
        for position, info in enumerate([*ends, *body.value_info]):
            innermost = _innermost(info.type)
            if innermost.HasField("tensor_type"):
                try:
                    _check_tensor_type(info.name, innermost.tensor_type)
                except InvalidModel:
                    if position < len(ends):
                        raise
                    info.ClearField("type")  # only a hint, and shape inference does write absurd ones
            elif innermost.HasField("map_type"):
                if body is bodies[0]:
                    maps[info.name] = onnx.TypeProto.FromString(info.type.SerializeToString())
                info.ClearField("type")
            if not _is_complete(info.type):
                info.ClearField("type")
    return maps


def attach_map_types(graph: ir.Graph, maps: dict[str, onnx.TypeProto]) -> None:
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.name in maps:
            value.meta[_DECLARED_TYPE] = maps[value.name]


def value_info(value: ir.Value) -> onnx.ValueInfoProto:
    """A value's name and declared type. Unlike onnx-ir's serialiser, this knows of maps."""
    if _DECLARED_TYPE in value.meta:
        return onnx.ValueInfoProto(name=value.name, type=value.meta[_DECLARED_TYPE])
    return ir.serde.serialize_value(value)


def _innermost(declared: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


def _is_complete(declared: onnx.TypeProto) -> bool:
    innermost = _innermost(declared)
    kind = innermost.WhichOneof("value")
    return kind is not None and (kind != "tensor_type" or innermost.tensor_type.elem_type != 0)


def _check_tensor_type(name: str, declared: onnx.TypeProto.Tensor) -> None:
    if declared.elem_type not in _ELEMENT_TYPES:
        raise InvalidModel(
            f"{name!r} has the element type {declared.elem_type}, which the installed onnx-ir does not know"
        )
    for dimension in declared.shape.dim:
        # Several exporters write an open size as -1, or with an empty name.
        nameless = dimension.HasField("dim_param") and not dimension.dim_param
        if dimension.dim_value < 0 or nameless or isinstance(dimension.dim_param, bytes):
            dimension.Clear()
    check_sizes(name, [dimension.dim_value for dimension in declared.shape.dim])
