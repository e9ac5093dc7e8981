"""The settings files that are published beside a model."""

import contextlib
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.files import read_json_object
from clinfer.models.hub import fetch_if_present, split_address


def file_beside(session: InferenceSession, filename: str) -> Path | None:
    """In the model's folder or repository."""
    source = engine_of(session).plans.source
    if source.label.startswith("hf://"):
        root, path = split_address(source.label)
        folders = dict.fromkeys([*_folders(path), PurePosixPath()])
        found = (fetch_if_present(f"{root}/{folder / filename}") for folder in folders)
        return next(filter(None, found), None)
    files = [Path(folder, filename) for folder in _folders(source.path)] if source.path else []
    return next(filter(Path.is_file, files), None)


def model_config(session: InferenceSession) -> dict[str, Any]:
    if file := file_beside(session, "config.json"):
        with contextlib.suppress(ClinferError):  # any program may own a file of this name
            return read_json_object(file)
    return {}


def _folders(model: PurePath) -> list[PurePath]:
    """Hubs keep ONNX files in a subfolder."""
    return list(model.parents[: 2 if model.parent.name == "onnx" else 1])
