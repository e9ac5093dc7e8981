"""What a model says of itself. It is cached, so that a warm start need not parse the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes one. A size is a number, a name or None."""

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
class Port:
    name: str
    type: str
    dtype: str  # "object" for what stays on the host: strings, sequences, maps, optionals
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Description:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: ModelMetadata
    external_weights: dict[str, str]  # each file's name and hash
    overridable: tuple[Port, ...]  # initializers that a run may feed


def node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))
