"""What a model says of itself. It is cached, so that a warm start need not parse the model."""

from dataclasses import dataclass
from typing import Literal, cast

from clinfer.errors import ClinferError

Precision = Literal["fp32", "fp16"]  # the second permits halves; each tensor and product is decided apart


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


def as_precision(given: object) -> Precision | None:
    """None leaves it to the model."""
    if given is not None and not (isinstance(given, str) and given in ("fp32", "fp16")):
        raise ClinferError(f"precision is {given!r}. Use one of 'fp32', 'fp16'.")
    return cast(Precision | None, given)
