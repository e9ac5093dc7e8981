"""A loaded model's inputs, outputs and metadata."""

import onnx

from clinfer.compiler.graph import linked
from clinfer.models.sources import ModelSource, fingerprint_weights
from clinfer.runtime.description import Description, ModelMetadata, Port


def describe(source: ModelSource, model: linked.Model) -> Description:
    graph, header = model.graph, model.header
    metadata = ModelMetadata(
        header.producer_name,
        graph.name,
        header.graph.doc_string,
        header.domain,
        header.doc_string,
        header.model_version,
        {entry.key: entry.value for entry in header.metadata_props},
    )
    weights = fingerprint_weights(source, model.external_files)
    inputs, outputs = tuple(map(port_of, graph.inputs)), tuple(map(port_of, graph.outputs))
    return Description(inputs, outputs, metadata, weights, tuple(map(port_of, model.overridable)))


def port_of(value: linked.Value) -> Port:
    declared = value.type
    element = declared.tensor_type.elem_type
    on_device = element not in (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element).name if on_device else "object"
    return Port(value.name, _type_text(declared), dtype, value.shape)


def _type_text(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(declared.optional_type.elem_type)})"
        case "map_type":
            keys = linked.element_name(declared.map_type.key_type)
            return f"map({keys},{_type_text(declared.map_type.value_type)})"
    return f"tensor({linked.element_name(declared.tensor_type.elem_type)})"
