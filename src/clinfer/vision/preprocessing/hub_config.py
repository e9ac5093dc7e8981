"""Reads how a model wants its pictures from the files that model hubs publish."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError, ClinferWarning, import_extra
from clinfer.storage.files import read_at_most

PREPROCESSOR_CONFIG = "preprocessor_config.json"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic", 4: "area"}  # by Pillow's numbers
_MISSING_FILTERS = {1: ("Lanczos", 3), 5: ("Hamming", 2)}
_LARGEST_FILE = 16 << 20
_CONVNEXT_STRETCHES_FROM = 384


def read_text(path: Path) -> str:
    """Text as any editor saves it."""
    data = read_at_most(path, _LARGEST_FILE, "That is too large for settings or labels.")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        return data.decode("cp1252", "replace")


def read_config(config: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise ClinferError(f"Give the path of a {PREPROCESSOR_CONFIG}, or a dict, not {config!r}.")
    name = os.fspath(config)
    path = (
        fetch(name if name.endswith(".json") else f"{name.rstrip('/')}/{PREPROCESSOR_CONFIG}")
        if name.startswith("hf://")
        else Path(name)
    )
    if path.is_dir():
        path /= PREPROCESSOR_CONFIG
    try:
        found = json.loads(read_text(path), parse_float=_whole_if_possible)
    except (ValueError, RecursionError) as error:
        raise ClinferError(f"'{path}' is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise ClinferError(f"'{path}' should hold one JSON object.")
    return found


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def fetch(address: str) -> Path:
    hub = import_extra("huggingface_hub", "hub")
    try:
        owner, repository, filename = address.removeprefix("hf://").split("/", 2)
        repository, _, revision = repository.partition("@")
        return Path(hub.hf_hub_download(f"{owner}/{repository}", filename, revision=revision or None))
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        raise ClinferError(f"Can't fetch '{address}': {' '.join(str(error).split())[:300]}") from error


def options_from_config(
    config: Mapping[str, Any], model_size: tuple[int | None, int | None]
) -> dict[str, Any]:
    """Preprocess's options. A size that the model fixes wins over the file's."""
    try:
        if "pretrained_cfg" in config:
            options = _from_timm(config["pretrained_cfg"])
        elif config.keys() & {"size", "crop_size", "image_mean", "do_resize", "do_normalize", "do_rescale"}:
            options = _geometry(config) | _values(config)
        else:
            raise ClinferError(f"These settings say nothing of pictures. Give a {PREPROCESSOR_CONFIG}.")
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ClinferError(
            f"Can't make sense of the preprocessing settings ({error!r}). "
            "Give Preprocess its options directly."
        ) from None
    if None not in model_size:
        options["size"] = model_size
        if options.get("fit") == "aspect":
            options["fit"] = "stretch"
    return options


def _from_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "size": tuple(config["input_size"][1:]),
        "fit": "stretch" if config.get("crop_mode") == "squash" else "crop",
        "crop_fraction": config.get("crop_pct", 0.875),
        "filter": config.get("interpolation", "bilinear"),
        "mean": config["mean"],
        "std": config["std"],
    }


def _geometry(config: Mapping[str, Any]) -> dict[str, Any]:
    size, crop = config.get("size"), config.get("crop_size")
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type")).lower()
    if size is None:
        return {} if crop is None else {"size": _sides(crop), "fit": "crop"}
    if isinstance(size, Mapping) and "max_height" in size:
        return {"size": (size["max_height"], size["max_width"]), "fit": "aspect"}
    shortest = (
        size.get("shortest_edge") if isinstance(size, Mapping) else size if isinstance(size, int) else None
    )
    if crop is not None and config.get("do_center_crop", True):
        fraction = config.get("crop_pct") or min(_sides(crop)) / (shortest or min(_sides(size)))
        return {"size": _sides(crop), "fit": "crop", "crop_fraction": min(fraction, 1.0)}
    if shortest and config.get("crop_pct"):
        fit = "crop" if shortest < _CONVNEXT_STRETCHES_FROM else "stretch"
        return {"size": (shortest, shortest), "fit": fit, "crop_fraction": config["crop_pct"]}
    longest = size.get("longest_edge") if isinstance(size, Mapping) else config.get("max_size")
    if longest or (shortest and (isinstance(size, Mapping) or "detr" in kind)):
        return {"size": (shortest or longest, longest or 4 * (shortest or 0)), "fit": "aspect"}
    return {"size": _sides(size), "fit": "stretch"}


def _values(config: Mapping[str, Any]) -> dict[str, Any]:
    resample = config.get("resample", 2)
    if resample in _MISSING_FILTERS:
        name, resample = _MISSING_FILTERS[resample]
        message = f"The model was trained with the {name} filter, for which {_FILTERS[resample]} stands in."
        warnings.warn(message, ClinferWarning, stacklevel=4)
    options = {
        "filter": _FILTERS[resample],
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
        "order": "bgr" if config.get("do_flip_channel_order") or config.get("do_flip_channels") else "rgb",
    }
    if config.get("do_normalize", True) and "image_mean" in config:
        options |= {"mean": config["image_mean"], "std": config["image_std"]}
    return options


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        return size["height"], size["width"]
    height, width = (size, size) if isinstance(size, int) else size
    return height, width
