"""From a model's source to a checked and simplified graph."""

from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from clinfer.compiler.graph.constants import drop_constant_inputs, lift_constants
from clinfer.compiler.graph.dead_nodes import drop_dead_nodes
from clinfer.compiler.graph.inline import inline_functions
from clinfer.compiler.graph.limits import InvalidModel, PastLimit
from clinfer.compiler.graph.names import name_nodes
from clinfer.compiler.graph.order import sort_nodes
from clinfer.compiler.graph.parsing import Unparsable, parse_model
from clinfer.compiler.graph.sparse import densify
from clinfer.compiler.graph.structure import check_structure
from clinfer.compiler.graph.value_types import attach_map_types, check_declared_types
from clinfer.compiler.graph.walk import all_bodies, nested_graphs
from clinfer.compiler.graph.weights import WeightReader, check_tensors
from clinfer.errors import ClinferError
from clinfer.models.bundle_file import BundleReader, is_bundle
from clinfer.models.conversion import as_onnx
from clinfer.models.sources import ModelSource

_EXTERNAL_FILES = "clinfer.external_files"


def load_model(source: ModelSource) -> ir.Model:
    """Load a model whose nodes are sorted, needed and uniquely named, with every constant an initializer."""
    if is_bundle(source):
        with source.reading() as stream, BundleReader(source).model() as inner:
            model = _load_or_explain(inner)
            source.confirm(stream)
        model.meta[_EXTERNAL_FILES] = []  # they are part of the bundle
        return model
    return _load_or_explain(source)


def _load_or_explain(source: ModelSource) -> ir.Model:
    source = as_onnx(source)
    try:
        with source.reading() as stream:
            model = _load(source, stream)
            source.confirm(stream)
        return model
    except ClinferError:
        raise
    except PastLimit as error:
        raise ClinferError(f"The model '{source.label}' is refused: {error}.") from None
    except Unparsable as error:
        raise ClinferError(f"Can't load '{source.label}': {error}. Download or export it again.") from None
    except MemoryError:
        raise ClinferError(f"There is not enough memory to load the model '{source.label}'.") from None
    except Exception as error:  # onnx-ir meets a malformed model with errors of many types
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, InvalidModel):
            cause = cause.__cause__
        raise ClinferError(
            f"'{source.label}' is not a valid ONNX model: {str(cause)[:500].rstrip('.')}. Export it again."
        ) from error


def external_files(model: ir.Model) -> list[Path]:
    """The files, other than the model's own, that `load_model` took weights from."""
    return list(model.meta.get(_EXTERNAL_FILES, ()))


def _load(source: ModelSource, stream: BinaryIO) -> ir.Model:
    proto = parse_model(stream)
    if not proto.HasField("graph"):
        raise Unparsable("it holds no graph, so it is truncated or is not an ONNX model")
    if not proto.opset_import:
        raise Unparsable("it names no operator set, so it is truncated or older than ONNX 1.0")
    bodies = all_bodies(proto)
    check_structure(proto, bodies)
    check_tensors(bodies)
    maps = check_declared_types(proto, bodies)
    reader = WeightReader(source, stream)
    densify(bodies, reader)

    inputs = {item.name: item for item in proto.graph.input}
    for output in proto.graph.output:  # onnx-ir makes one value of the two, with the output's declaration
        if output.name in inputs:
            output.type.CopyFrom(inputs[output.name].type)

    model = ir.serde.deserialize_model(proto)
    attach_map_types(model.graph, maps)
    inline_functions(model)
    name_nodes(model.graph)
    sort_nodes(model.graph)
    drop_constant_inputs(model.graph)
    lift_constants(model.graph)
    drop_dead_nodes(model.graph)
    _check_opsets(model)
    reader.attach(model.graph)
    model.meta[_EXTERNAL_FILES] = reader.external_files
    return model


def _check_opsets(model: ir.Model) -> None:
    for graph in nested_graphs(model.graph):
        for node in graph:
            if node.domain == "" and "" not in model.opset_imports:
                raise InvalidModel(f"it imports no version of ONNX's operators, which {node.name!r} needs")
            # As in ONNX Runtime, any other domain that is not imported is at its first version.
            model.opset_imports.setdefault(node.domain, 1)
