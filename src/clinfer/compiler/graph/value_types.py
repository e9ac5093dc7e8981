"""Check the types that a model declares."""

import onnx

from clinfer.compiler.graph.limits import ELEMENT_TYPES, InvalidModel, check_sizes
from clinfer.compiler.graph.walk import Body


def check_declared_types(model: onnx.ModelProto, bodies: list[Body]) -> None:
    for info in model.graph.input:
        if not _is_complete(info.type):
            raise InvalidModel(f"the input {info.name!r} has no type")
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
            if not _is_complete(info.type):
                info.ClearField("type")


def _innermost(declared: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


def _is_complete(declared: onnx.TypeProto) -> bool:
    innermost = _innermost(declared)
    kind = innermost.WhichOneof("value")
    return kind is not None and (kind != "tensor_type" or innermost.tensor_type.elem_type != 0)


def _check_tensor_type(name: str, declared: onnx.TypeProto.Tensor) -> None:
    if declared.elem_type not in {onnx.TensorProto.UNDEFINED, *ELEMENT_TYPES}:
        raise InvalidModel(
            f"{name!r} has the element type {declared.elem_type}, which the installed onnx does not know"
        )
    for dimension in declared.shape.dim:
        # Several exporters write an open size as -1, or with an empty name.
        nameless = dimension.HasField("dim_param") and not dimension.dim_param
        if dimension.dim_value < 0 or nameless or isinstance(dimension.dim_param, bytes):
            dimension.Clear()
    check_sizes(name, [dimension.dim_value for dimension in declared.shape.dim])
