"""How models of each kind usually want their pictures, for those that come with no settings."""

from typing import Any

import numpy as np

from clinfer.vision.preprocessing.ports import ImagePort

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def usual_options(port: ImagePort, task: str, layout: str, ultralytics_size: Any) -> dict[str, Any]:
    """Preprocess's options. `layout` is a detector's, and empty for other tasks."""
    usual: dict[str, Any] = {"size": 224 if task == "classify" else 640}
    if "detr" in layout:
        usual |= _IMAGENET if layout != "rt-detr" else {"antialias": False}
    elif layout:
        usual |= {"fit": "letterbox", "antialias": False}
    elif ultralytics_size:
        usual |= {"fit": "crop"}
    elif port.channels == 3:
        usual |= {"fit": "crop", "crop_fraction": 0.875} if task == "classify" else {}
        # Channels come last in models from TensorFlow, most of which take −1 to 1.
        usual |= {"mean": 0.5, "std": 0.5} if port.interleaved else _IMAGENET
    if port.dtype.kind != "f" or port.channels == 1:
        usual |= {"mean": 128 * (port.dtype == np.int8), "std": 1}
    size = ultralytics_size or usual["size"]
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    usual["size"] = tuple(fixed or side for fixed, side in zip(port.size, sides, strict=True))
    return usual
