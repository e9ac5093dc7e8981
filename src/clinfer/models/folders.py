"""The model in a folder or a repository, and the files that are published beside it."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from clinfer.errors import ClinferError
from clinfer.files import read_json_object
from clinfer.models.hub import HUB_PREFIX, fetch_if_present, list_files, split_address

Finder = Callable[[str], Path | None]

BUILDER_SETTINGS = "genai_config.json"  # as ONNX Runtime's model builder writes it
ENCODER_AND_DECODER = (
    "Models with an encoder and a decoder, such as Whisper and T5, run with Optimum under clinfer.ort: "
    "python -m clinfer.ort your_script.py"
)
_MODEL_SUFFIXES = (".onnx", ".clinfer", ".tflite")
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


def is_folder(place: str) -> bool:
    """What is not on this machine is judged by its name."""
    if place.startswith(HUB_PREFIX):
        return split_address(place)[1].suffix.lower() not in _MODEL_SUFFIXES
    path = os.path.expanduser(place)
    return os.path.isdir(path) if os.path.exists(path) else Path(path).suffix.lower() not in _MODEL_SUFFIXES


def name_of(place: str) -> str:
    """A file's stem, or the name of a folder or a repository."""
    if not is_folder(place):
        return PurePosixPath(place).stem
    if place.startswith(HUB_PREFIX):
        root, path = split_address(place)
        return path.name or PurePosixPath(root.partition("@")[0]).name
    return Path(os.path.abspath(os.path.expanduser(place))).name


def model_in(folder: str) -> str:
    """The path or the address of the one model that a folder stands for."""
    folder, find = folder.rstrip("/"), _finder(folder)
    if settings := find(BUILDER_SETTINGS):
        return f"{folder}/{_builders_file(settings)}"
    if usual := next(filter(find, _USUAL_FILES), None):  # this much works without a network
        return f"{folder}/{usual}"
    found = _onnx_files(folder)
    by_stem = {PurePosixPath(name).stem: name for name in found}
    if "encoder_model" in by_stem and len(found) > 1:
        raise ClinferError(f"'{folder}' holds a model in several parts. {ENCODER_AND_DECODER}")
    if only := found[0] if len(found) == 1 else by_stem.get("decoder_model_merged"):
        return f"{folder}/{only}"
    if not found:
        raise ClinferError(f"'{folder}' has no .onnx file. Export the model to ONNX, or name another place.")
    raise ClinferError(f"'{folder}' has {len(found)} .onnx files. Name one, such as '{folder}/{found[0]}'.")


def files_beside(place: str) -> Finder:
    """Those with the tokenizer of a model or a folder. Published models often lie one folder below it."""
    if place.startswith(HUB_PREFIX):
        root, path = split_address(place)
        inner = path if is_folder(place) else path.parent
        folders = [f"{root}/{folder}" for folder in (inner, inner.parent, PurePosixPath())]
    else:
        given = Path(os.path.expanduser(place)).absolute()
        folders = [str(folder) for folder in ([given] if given.is_dir() else given.parents[:2])]
    finders = [*map(_finder, dict.fromkeys(folders))]
    return next((find for find in finders if find("tokenizer.json")), finders[0])


def section(settings: Any, *keys: str) -> dict[str, Any]:
    """A nested object of some settings, which is empty if there is none."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def _finder(folder: str) -> Finder:
    if folder.startswith(HUB_PREFIX):
        root, path = split_address(folder)
        return lambda name: fetch_if_present(f"{root}/{path / name}")
    local = Path(os.path.expanduser(folder))
    return lambda name: local / name if os.path.isfile(local / name) else None


def _builders_file(path: Path) -> str:
    settings = read_json_object(path)
    if section(settings, "model", "encoder"):
        raise ClinferError(f"'{path}' describes a model in several parts. {ENCODER_AND_DECODER}")
    name = section(settings, "model", "decoder").get("filename")
    if not (isinstance(name, str) and name) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ClinferError(f"'{path}' names no file in its folder as model.decoder.filename.")
    return name


def _onnx_files(folder: str) -> list[str]:
    """Those of the folder and of its `onnx`, or if there are none, those further down."""
    if folder.startswith(HUB_PREFIX):
        found = [name for name in list_files(folder) if name.endswith(".onnx")]
    else:
        local = Path(os.path.expanduser(folder))
        found = [str(file.relative_to(local)) for file in (*local.glob("*.onnx"), *local.glob("onnx/*.onnx"))]
    return sorted([name for name in found if os.path.dirname(name) in ("", "onnx")] or found)
