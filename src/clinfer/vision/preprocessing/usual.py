"""How models of each kind want their pictures, for those that come with no settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.vision.preprocessing.ports import ImagePort

SCALING = ("scale", "mean", "std")
PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "inception": {"scale": 1 / 255, "mean": 0.5, "std": 0.5},
    "0-1": {"scale": 1 / 255, "mean": 0, "std": 1},
    "0-255": {"scale": 1, "mean": 0, "std": 1},
    "caffe": {"scale": 1, "mean": (103.939, 116.779, 123.68), "std": 1, "order": "bgr"},
}
PRESETS_IN_WORDS = (
    "imagenet (torchvision and most of timm), inception (-1 to 1: TensorFlow's MobileNet, ViT), "
    "0-1, 0-255 (a model that scales them itself), or caffe (BGR less ImageNet's mean: Keras' ResNet and VGG)"
)
# ONNX's own metadata for pictures, in lower case.
_NOMINAL_RANGES = {"nominalrange_0_255": "0-255", "normalized_0_1": "0-1", "normalized_1_1": "inception"}


def geometry(port: ImagePort, task: str, layout: str, ultralytics_size: Any) -> dict[str, Any]:
    """Preprocess's options. `layout` is a detector's, and empty for other tasks."""
    usual: dict[str, Any] = {}
    if layout:
        usual["fit"] = "stretch" if "detr" in layout else "letterbox"
        usual["antialias"] = layout.startswith("detr")
    elif ultralytics_size:
        usual = {"fit": "crop"}
    elif port.channels == 3 and task == "classify":
        usual = {"fit": "crop", "crop_fraction": 0.875}
    size = ultralytics_size or (224 if task == "classify" else 640)
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    return usual | {"size": tuple(fixed or side for fixed, side in zip(port.size, sides, strict=True))}


def implied_scaling(port: ImagePort, layout: str, metadata: Mapping[str, str]) -> tuple[dict[str, Any], str]:
    """What the model itself says of its pixels' values, and how. Empty if it says nothing."""
    stated = {key.lower(): text.lower() for key, text in metadata.items()}
    order = {"order": "bgr"} if stated.get("image.bitmappixelformat") == "bgr8" else {}
    if port.dtype.kind != "f":
        return {"scale": 1, "mean": 128 * (port.dtype == np.int8), "std": 1} | order, "as 8 bits hold them"
    if preset := _NOMINAL_RANGES.get(stated.get("image.nominalpixelrange", "")):
        return PRESETS[preset] | order, "as the model's metadata says"
    if "imgsz" in metadata:
        return PRESETS["0-1"], "as Ultralytics trains"
    if layout:
        is_normalised = layout.startswith("detr") and port.channels == 3
        return PRESETS["imagenet" if is_normalised else "0-1"], f"as {layout} is trained"
    return {}, ""


def guessed_scaling(port: ImagePort) -> dict[str, Any]:
    """Channels come last in models from TensorFlow, most of which take −1 to 1."""
    return PRESETS["0-1" if port.channels == 1 else "inception" if port.interleaved else "imagenet"]
