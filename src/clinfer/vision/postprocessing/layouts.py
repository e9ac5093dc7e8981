"""How each family of detectors lays out its boxes, and how to tell which."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clinfer.vision.postprocessing.labels import parse_literal


@dataclass(frozen=True)
class Layout:
    first_class: int
    threshold: float = 0.25
    iou: float = 1.0  # at 1 nothing is suppressed
    is_relative: bool = False  # boxes run from 0 to 1, not in pixels
    flags: dict[str, int] = field(default_factory=dict)  # see boxes.cl


LAYOUTS = {
    "yolov5": Layout(5, iou=0.45, flags={"OBJECTNESS": 1}),
    "yolov8": Layout(4, iou=0.45),
    "nms-free": Layout(4, flags={"DECIDED": 1, "CORNERS": 1}),
    "yolo-nas": Layout(0, iou=0.45, flags={"CORNERS": 1}),
    "detr": Layout(0, 0.5, is_relative=True, flags={"SOFTMAX": 1}),
    "detr-sigmoid": Layout(0, 0.5, is_relative=True, flags={"SIGMOID": 1}),
    "rt-detr": Layout(4, is_relative=True),
}
_GRID_CELLS = (21, 85)  # in a pyramid of three or four levels, for each cell of the coarsest
_FEW_VALUES = 40
_SIGMOID_QUERIES = 300  # DETR has 100; its heirs that score each class alone have this many or more
_MOST_DECIDED = 1000  # such outputs have a few hundred rows; YOLOv5 with one class has six columns too


def holds_boxes(shapes: Sequence[Sequence[Any]], classes: int) -> bool:
    """A transformer's features and a depth map have three axes too, and would give boxes of nonsense."""
    layout = guess_layout(shapes, classes)
    if layout not in ("yolov5", "yolov8"):
        return layout is not None
    table = next(shape for shape in shapes if len(shape) == 3)
    values, candidates = sorted(size if isinstance(size, int) else math.inf for size in table[1:])
    is_grid = candidates > 2 * values and any(candidates % cells == 0 for cells in _GRID_CELLS)
    return is_grid or values <= _FEW_VALUES or values - (classes or 80) in (4, 5)


def declared_layout(metadata: Mapping[str, str]) -> str | None:
    """From what Ultralytics writes into a model."""
    exported_with = parse_literal(metadata.get("args", ""))
    if "rtdetr" in f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", ""):
        return "rt-detr"
    if metadata.get("end2end") == "True" or (isinstance(exported_with, dict) and exported_with.get("nms")):
        return "nms-free"
    # One more value a box is objectness in YOLOv5, but here it would be a key point or a mask's weight.
    return "yolov8" if metadata.get("task") in ("segment", "pose") else None


def guess_layout(shapes: Sequence[Sequence[Any]], classes: int = 0) -> str | None:
    """From the outputs' shapes, which may have open sizes, and the number of the model's own labels.

    A user's labels have no say: with a line too many or too few, they would fit another layout.
    """
    tables = [
        [size if isinstance(size, int) else None for size in shape[-2:]]
        for shape in shapes
        if len(shape) == 3
    ]
    if not tables:
        return None
    if len(tables) > 1 and 4 in (tables[0][1], tables[1][1]) and tables[0][0] == tables[1][0]:
        logits = tables[1][1] if tables[0][1] == 4 else tables[0][1]
        queries = tables[0][0] or 0
        if queries > _MOST_DECIDED:
            return "yolo-nas"
        if classes and logits in (classes, classes + 1):
            return "detr-sigmoid" if logits == classes else "detr"
        return "detr-sigmoid" if queries >= _SIGMOID_QUERIES else "detr"
    rows, columns = tables[0]
    if columns == 6 and (rows is None or rows <= _MOST_DECIDED) and rows != classes + 4:
        return "nms-free"
    if classes and rows == classes + 4 and columns != classes + 5:  # even with fewer boxes than values
        return "yolov8"
    if rows and rows > 4 and (columns is None or columns > rows):
        return "yolov5" if classes and rows == classes + 5 else "yolov8"
    if columns and columns > 4:
        return "yolov8" if columns == (classes or 80) + 4 else "yolov5"
    return None
