"""What the benchmark needs to know of a model, read without running it."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from clinfer.errors import ClinferError
from clinfer.generation.settings import read_architecture
from clinfer.models.bundle_file import is_bundle
from clinfer.models.folders import files_beside, is_folder, name_of
from clinfer.models.sources import fingerprint_weights, is_tflite, resolve_source
from clinfer.tools.feeds import table_rows
from clinfer.tools.tensors import TensorSpec, describe


@dataclass(frozen=True)
class ModelFacts:
    name: str
    path: Path
    sha256: str
    weights_hash: str | None  # of the external weight files, which the model's own hash doesn't cover
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    heads: tuple[int, int] | None = None  # of a decoder's cache, as its settings give them


def read_model(model: str | Path) -> ModelFacts:
    from clinfer.compiler.graph import load_model

    source = resolve_source(model)
    assert source.path is not None
    if is_bundle(source) or is_tflite(source):
        raise ClinferError(f"'{model}' is no ONNX file, which the reference and the other sides need.")
    loaded = load_model(source)
    weights = fingerprint_weights(source, loaded.external_files)
    with source.open() as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    has_cache = any(value.name.startswith("past") for value in loaded.graph.inputs)
    return ModelFacts(
        name=name_of(str(model)) if is_folder(str(model)) else source.path.stem,
        path=source.path,
        sha256=digest,
        weights_hash=hashlib.sha256(json.dumps(sorted(weights.items())).encode()).hexdigest()
        if weights
        else None,
        inputs=tuple(map(_describe_input, loaded.graph.inputs)),
        outputs=tuple(value.name for value in loaded.graph.outputs),
        heads=read_architecture(files_beside(source.label)).heads if has_cache else None,
    )


def _describe_input(value: Any) -> TensorSpec:
    """Token ids are drawn from the whole table that they index: two tokens would check little of a model."""
    from clinfer.compiler.describe import port_of

    port = port_of(value)
    kind = port.type if port.type.startswith("tensor") else "sequence, map or optional value"
    (spec,) = describe([SimpleNamespace(name=port.name, type=kind, shape=[*(port.shape or ())])])
    tables = table_rows(value)
    return replace(spec, choices=max(1, min(tables))) if tables else spec
