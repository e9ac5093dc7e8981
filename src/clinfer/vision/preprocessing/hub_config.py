"""Reads how a model wants its pictures from the files that model hubs publish."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.errors import ClinferError, ClinferWarning
from clinfer.files import read_json_object
from clinfer.models.hub import fetch

PREPROCESSOR_CONFIG = "preprocessor_config.json"
_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic", 4: "area"}  # by Pillow's numbers
_MISSING_FILTERS = {1: ("Lanczos", 3), 5: ("Hamming", 2)}
_SPEAKING_OF_VALUES = {"do_normalize", "do_rescale", "rescale_factor", "image_mean", "do_flip_channel_order"}
_CONVNEXT_STRETCHES_FROM = 384
_SQUARE_KINDS = ("beit", "deit", "efficient", "flava")  # to others, one number is the short side


def read_config(config: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise ClinferError(f"Give the path of a {PREPROCESSOR_CONFIG}, or a dict, not {config!r}.")
    name = os.fspath(config)
    if name.startswith("hf://"):
        return read_json_object(
            fetch(name if name.endswith(".json") else f"{name.rstrip('/')}/{PREPROCESSOR_CONFIG}")
        )
    return read_json_object(Path(name, PREPROCESSOR_CONFIG) if os.path.isdir(name) else Path(name))


def options_from_config(
    config: Mapping[str, Any], model_size: tuple[int | None, int | None]
) -> dict[str, Any]:
    """Preprocess's options. A size that the model fixes wins over the file's.

    They have no scale and no mean if the file doesn't say how pixels are scaled.
    """
    try:
        config = config.get("image_processor", config)  # as a processor_config.json nests it
        if timm := config.get("pretrained_cfg") or config.get("data_config"):
            options = _from_timm(timm)
        elif config.keys() & {"size", "crop_size", "image_mean", "do_resize", "do_normalize", "do_rescale"}:
            options = _geometry(config) | _values(config)
        else:
            raise ClinferError(f"These settings say nothing of pictures. Give a {PREPROCESSOR_CONFIG}.")
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ClinferError(
            f"Can't make sense of the preprocessing settings ({type(error).__name__}: {error}). "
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
    kind = _kind(config)
    if size is None:
        return {} if crop is None else {"size": _sides(crop), "fit": "crop"}
    if isinstance(size, Mapping) and "max_height" in size:
        return {"size": (size["max_height"], size["max_width"]), "fit": "aspect"}
    shortest = (
        size.get("shortest_edge") if isinstance(size, Mapping) else size if isinstance(size, int) else None
    )
    if crop is not None and config.get("do_center_crop", True):
        is_square = not shortest or (isinstance(size, int) and kind.startswith(_SQUARE_KINDS))
        fraction = min(_sides(crop)) / (shortest or min(_sides(size)))
        fraction *= config.get("crop_pct") or (0.875 if kind.startswith("levit") else 1)
        fit = "stretch" if is_square else "crop"
        return {"size": _sides(crop), "fit": fit, "crop_fraction": min(fraction, 1.0)}
    if shortest and config.get("crop_pct"):
        if shortest >= _CONVNEXT_STRETCHES_FROM:
            return {"size": (shortest, shortest), "fit": "stretch"}
        return {"size": (shortest, shortest), "fit": "crop", "crop_fraction": config["crop_pct"]}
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
    options: dict[str, Any] = {
        "filter": _FILTERS[resample],
        "order": "bgr" if config.get("do_flip_channel_order") or config.get("do_flip_channels") else "rgb",
    }
    # MobileViT's settings list a mean that its processor never uses.
    is_mobilevit = _kind(config).startswith("mobilevit")
    normalises = config.get("do_normalize", "image_mean" in config and not is_mobilevit)
    if normalises and "image_mean" not in config:
        return options  # the values are then defaults in the processor's code
    if is_mobilevit or config.keys() & _SPEAKING_OF_VALUES:
        options["scale"] = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if normalises:
        options |= {"mean": config["image_mean"], "std": config["image_std"]}
    if config.get("rescale_offset") and config.get("do_rescale", True):  # EfficientNet's, as is include_top
        options["mean"] = np.add(options.get("mean", 0), 1).tolist()
    if config.get("include_top"):
        options["std"] = np.multiply(options.get("std", 1), config["image_std"]).tolist()
    return options


def _kind(config: Mapping[str, Any]) -> str:
    return str(config.get("image_processor_type") or config.get("feature_extractor_type")).lower()


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        return size["height"], size["width"]
    if isinstance(size, str):
        raise ValueError(f"the size {size!r} is text, not a number")
    height, width = (size, size) if isinstance(size, int) else size
    return height, width
