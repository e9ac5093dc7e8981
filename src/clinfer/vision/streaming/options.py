"""What a user may decide about a pipeline."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from clinfer.vision.preprocessing.filters import Step

ONLY_FOR = {
    "layout": ("detect",),
    "iou": ("detect",),
    "relative_boxes": ("detect",),
    "max_detections": ("detect",),
    "top_k": ("classify",),
    "activation": ("classify",),
    "classes": ("detect", "classify"),
    "threshold": ("detect", "classify", "segment"),
}


@dataclass(frozen=True)
class TaskOptions:
    """Whatever is None is worked out."""

    task: str | None = None
    layout: str | None = None
    labels: str | os.PathLike[str] | Sequence[str] | None = None
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None
    preset: str | None = None
    threshold: float | None = None
    iou: float | None = None
    relative_boxes: bool | None = None
    max_detections: int | None = None
    top_k: int | None = None
    activation: str | None = None
    classes: Sequence[int | str] | None = None
    size: tuple[int, int] | None = None  # this and the rest are Preprocess's
    fit: str | None = None
    filter: str | None = None
    antialias: bool | None = None
    order: str | None = None
    scale: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    pad: float | None = None
    crop_fraction: float | None = None
    steps: Sequence[Step] | None = None

    def given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


OPTIONS = tuple(field.name for field in fields(TaskOptions))
PREPARING = OPTIONS[OPTIONS.index("size") :]
