"""From a model's source to a checked and simplified graph."""

from typing import BinaryIO

from clinfer.compiler.graph.limits import InvalidModel, PastLimit
from clinfer.compiler.graph.linked import Model, Value
from clinfer.compiler.graph.linking import Linker
from clinfer.compiler.graph.parsing import Unparsable, parse_model
from clinfer.compiler.graph.sparse import densify
from clinfer.compiler.graph.structure import check_structure
from clinfer.compiler.graph.value_types import check_declared_types
from clinfer.compiler.graph.walk import all_bodies, names_in
from clinfer.compiler.graph.weights import WeightReader, check_tensors
from clinfer.errors import ClinferError
from clinfer.models.bundle_file import BundleReader, is_bundle
from clinfer.models.conversion import as_onnx
from clinfer.models.sources import ModelSource


def load_model(source: ModelSource) -> Model:
    """Load a model whose nodes are sorted, needed and uniquely named, with every constant an initializer."""
    if is_bundle(source):
        with source.reading() as stream, BundleReader(source).model() as inner:
            model = _load_or_explain(inner)
            source.confirm(stream)
        model.external_files = ()  # they are part of the bundle
        return model
    return _load_or_explain(source)


def _load_or_explain(source: ModelSource) -> Model:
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
    except Exception as error:  # onnx meets a malformed model with errors of many types
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, InvalidModel):
            cause = cause.__cause__
        raise ClinferError(
            f"'{source.label}' is not a valid ONNX model: {str(cause)[:500].rstrip('.')}. Export it again."
        ) from error


def _load(source: ModelSource, stream: BinaryIO) -> Model:
    proto = parse_model(stream)
    if not proto.HasField("graph"):
        raise Unparsable("it holds no graph, so it is truncated or is not an ONNX model")
    if not proto.opset_import:
        raise Unparsable("it names no operator set, so it is truncated or older than ONNX 1.0")
    bodies = all_bodies(proto)
    check_structure(proto, bodies)
    check_tensors(bodies)
    check_declared_types(proto, bodies)
    reader = WeightReader(source, stream, bodies)
    densify(bodies, reader)

    opsets = {opset.domain: opset.version for opset in proto.opset_import}
    # Old exporters list every weight as an input too. Compiled in, a weight can be packed and fused.
    stored = {tensor.name for tensor in proto.graph.initializer}
    overridable = tuple(Value(info.name, info.type) for info in proto.graph.input if info.name in stored)
    for position in reversed(range(len(proto.graph.input))):
        if proto.graph.input[position].name in stored:
            del proto.graph.input[position]
    taken = names_in(proto.graph) if proto.functions else ()
    graph = Linker(opsets, reader.read, proto.functions, taken).link(proto.graph)
    model = Model(graph, opsets, proto, overridable, reader.external_files)
    _check_opsets(model)
    return model


def _check_opsets(model: Model) -> None:
    for graph in model.graph.nested():
        for node in graph.nodes:
            if node.domain == "" and "" not in model.opsets:
                raise InvalidModel(f"it imports no version of ONNX's operators, which {node.name!r} needs")
            # As in ONNX Runtime, any other domain that is not imported is at its first version.
            model.opsets.setdefault(node.domain, 1)
