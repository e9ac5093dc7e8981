"""A model's inputs, outputs and metadata in ONNX Runtime's words, found without opening a device."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from clinfer import __version__
from clinfer.device import cache
from clinfer.sources import ModelSource

_CACHE_KIND = "descriptions"
_VERSION = 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Description:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata


def describe(source: ModelSource) -> Description:
    """Cached, so that a warm start needn't import onnx."""
    key = cache.cache_key(__version__, str(_VERSION), source.digest())
    if stored := cache.read(_CACHE_KIND, key):
        record = json.loads(bytes(stored))
        inputs, outputs = ([NodeArg(**entry) for entry in record[side]] for side in ("inputs", "outputs"))
        return Description(inputs, outputs, ModelMetadata(**record["metadata"]))
    description = _read(source)
    cache.write(_CACHE_KIND, key, [json.dumps({"version": _VERSION, **asdict(description)}).encode()])
    return description


def _read(source: ModelSource) -> Description:
    from clinfer.graph import load_model, value_info

    model = load_model(source)
    graph = model.graph
    inputs, outputs = (
        [_argument(value_info(value)) for value in side] for side in (graph.inputs, graph.outputs)
    )
    metadata = ModelMetadata(
        producer_name=model.producer_name or "",
        graph_name=graph.name or "",
        graph_description=graph.doc_string or "",
        domain=model.domain or "",
        description=model.doc_string or "",
        version=(1 << 63) - 1 if model.model_version is None else model.model_version,  # as ONNX Runtime
        custom_metadata_map=dict(model.metadata_props),
    )
    return Description(inputs, outputs, metadata)


def _argument(info: Any) -> NodeArg:
    sizes = [
        getattr(size, kind) if (kind := size.WhichOneof("value")) else None
        for size in info.type.tensor_type.shape.dim
    ]
    return NodeArg(info.name, _type_name(info.type), sizes)


def _type_name(declared: Any) -> str:
    from onnx import TensorProto

    def element(number: int) -> str:
        return TensorProto.DataType.Name(number).lower()

    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(declared.map_type.key_type)},{_type_name(declared.map_type.value_type)})"
    return f"tensor({element(declared.tensor_type.elem_type)})"
