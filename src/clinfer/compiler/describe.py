"""A loaded model's inputs, outputs and metadata."""

import onnx
import onnx_ir

from clinfer.compiler.graph import external_files, value_info
from clinfer.compiler.graph.constants import overridable_initializers
from clinfer.models.sources import ModelSource, fingerprint_weights
from clinfer.runtime.description import Description, ModelMetadata, Port


def describe(source: ModelSource, model: onnx_ir.Model) -> Description:
    graph = model.graph
    metadata = ModelMetadata(
        model.producer_name or "",
        graph.name or "",
        graph.doc_string or "",
        model.domain or "",
        model.doc_string or "",
        model.model_version or 0,
        dict(model.metadata_props),
    )
    weights = fingerprint_weights(source, external_files(model))
    inputs, outputs = tuple(map(_port, graph.inputs)), tuple(map(_port, graph.outputs))
    return Description(inputs, outputs, metadata, weights, tuple(map(_port, overridable_initializers(graph))))


def _port(value: onnx_ir.Value) -> Port:
    declared = value_info(value).type
    element = declared.tensor_type.elem_type
    on_device = declared.HasField("tensor_type") and element not in (
        onnx.TensorProto.STRING,
        onnx.TensorProto.UNDEFINED,
    )
    shape = (
        None
        if value.shape is None
        else tuple(size if isinstance(size, int) else size.value for size in value.shape)
    )
    dtype = onnx_ir.DataType(element).numpy().name if on_device else "object"
    return Port(
        value.name or "", _type_text(declared), dtype, shape if declared.HasField("tensor_type") else None
    )


def _element_text(element: int) -> str:
    return str(onnx.TensorProto.DataType.Name(element)).lower()  # type: ignore[arg-type]


def _type_text(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(declared.optional_type.elem_type)})"
        case "map_type":
            return (
                f"map({_element_text(declared.map_type.key_type)},{_type_text(declared.map_type.value_type)})"
            )
    return f"tensor({_element_text(declared.tensor_type.elem_type)})"
