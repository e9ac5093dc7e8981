"""Box decoding and non-maximum suppression for the YOLO and DETR families."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.errors import ClinferError
from clinfer.session import InferenceSession
from clinfer.vision.checks import check_choice, check_number
from clinfer.vision.kernels.launcher import floats, ints
from clinfer.vision.postprocessing.base import FLOAT, Postprocess, shapes_of
from clinfer.vision.postprocessing.results import Detections
from clinfer.vision.preprocessing.placement import Placement


@dataclass(frozen=True)
class _Layout:
    first_class: int
    threshold: float = 0.25
    iou: float = 1.0  # at 1 nothing is suppressed
    is_relative: bool = False  # boxes run from 0 to 1, not in pixels
    flags: dict[str, int] = field(default_factory=dict)  # see boxes.cl


LAYOUTS = {
    "yolov5": _Layout(5, iou=0.45, flags={"OBJECTNESS": 1}),
    "yolov8": _Layout(4, iou=0.45),
    "nms-free": _Layout(4, flags={"DECIDED": 1, "CORNERS": 1}),
    "detr": _Layout(0, 0.5, is_relative=True, flags={"SOFTMAX": 1}),
    "detr-sigmoid": _Layout(0, 0.5, is_relative=True, flags={"SIGMOID": 1}),
    "rt-detr": _Layout(4, is_relative=True),
}
_UNNAMED_CLASSES = 1 << 12  # an NMS-free output doesn't tell how many there are
_GRID_CELLS = (21, 85)  # in a pyramid of three or four levels, for each cell of the coarsest
_FEW_VALUES = 40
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


def guess_layout(shapes: Sequence[Sequence[Any]], classes: int = 0) -> str | None:
    """From the outputs' shapes, which may have open sizes, and the number of labels if it is known."""
    tables = [
        [size if isinstance(size, int) else None for size in shape[-2:]]
        for shape in shapes
        if len(shape) == 3
    ]
    if not tables:
        return None
    if len(tables) > 1 and 4 in (tables[0][1], tables[1][1]) and tables[0][0] == tables[1][0]:
        logits = tables[1][1] if tables[0][1] == 4 else tables[0][1]
        return "detr-sigmoid" if logits == classes else "detr"
    rows, columns = tables[0]
    if columns == 6 and (rows is None or rows <= _MOST_DECIDED) and rows != classes + 4:
        return "nms-free"
    if rows and rows > 4 and (columns is None or columns > rows):
        return "yolov5" if classes and rows == classes + 5 else "yolov8"
    if columns and columns > 4:
        return "yolov8" if columns == (classes or 80) + 4 else "yolov5"
    return None


class Detect(Postprocess[Detections]):
    def __init__(
        self,
        session: InferenceSession,
        layout: str = "auto",
        *,
        threshold: float | None = None,
        iou: float | None = None,
        max_detections: int = 300,
        across_classes: bool = False,
        labels: Sequence[str] = (),
        classes: Sequence[int | str] | None = None,
    ) -> None:
        """
        layout: "yolov5", "yolov8" (and later), "nms-free", "detr", "detr-sigmoid" or "rt-detr".
        threshold: the score to pass; 0.25, or 0.5 for DETR.
        iou: the overlap past which the weaker box goes; 0.45 for YOLO, and none for models that need no NMS.
        across_classes: let boxes of different classes suppress each other.
        classes: keep only these, by number or label.
        """
        super().__init__(session, labels, classes)
        check_choice("layout", layout, ("auto", *LAYOUTS))
        outputs = session.get_outputs()
        found = guess_layout([port.shape for port in outputs], len(labels)) if layout == "auto" else layout
        if found is None:
            raise ClinferError(
                f"Can't tell the detector's layout from its outputs, {shapes_of(outputs)}. "
                f"Name one of {', '.join(LAYOUTS)}."
            )
        self.layout, self._layout = found, LAYOUTS[found]
        self.threshold = self._layout.threshold if threshold is None else threshold
        self.iou = self._layout.iou if iou is None else iou
        check_number("threshold", self.threshold, 0, 1)
        check_number("iou", self.iou, 0, 1)
        check_number("max_detections", max_detections, 1, 10_000, whole=True)
        self._most, self._across_classes = max_detections, bool(across_classes)

    def _enqueue(
        self, outputs: list[DeviceArray], placement: Placement | None
    ) -> tuple[DeviceArray, Callable[[np.ndarray], Detections]]:
        if placement is None:
            raise ClinferError("Boxes need the frame: call detect(outputs, prepare.placement(frame)).")
        scores, boxes, strides, candidates, classes = self._read(outputs)
        definitions = {"FIRST_CLASS": self._layout.first_class, **self._layout.flags}
        if self._is_decided(scores):
            definitions["DECIDED"] = 1
        link = self._link
        verdicts, corners, alive = (link.empty((candidates, size), FLOAT, "Candidates") for size in (2, 4, 1))
        result = link.empty((1 + 6 * min(self._most, candidates),), FLOAT, "A result")
        self._kernel("boxes.cl", "score_candidates", scores, definitions)[0].launch(
            max(candidates, 1),
            scores._allocation,
            boxes._allocation,
            self._wanted(classes),
            verdicts._allocation,
            corners._allocation,
            ints(*strides),
            ints(candidates),
            ints(classes),
            floats(self.threshold),
            floats(*(placement.target[::-1] if self._layout.is_relative else (1, 1))),
        )
        suppress, group = self._kernel("boxes.cl", "suppress", scores, definitions)
        suppress.launch(
            group,
            *(array._allocation for array in (verdicts, corners, alive, result)),
            ints(candidates),
            ints(self._most),
            floats(self.iou),
            ints(self._across_classes),
            floats(*placement.to_frame),
            floats(*placement.frame[::-1]),
            group=group,
        )
        return result, self._decode

    def _read(self, outputs: list[DeviceArray]) -> tuple[DeviceArray, DeviceArray, tuple[int, ...], int, int]:
        """The arrays of scores and boxes, their strides, and the numbers of candidates and classes."""
        tables = [
            item for item in outputs if len(item.shape) == 2 or (len(item.shape) == 3 and item.shape[0] == 1)
        ]
        layout, named = self._layout, len(self._labels)
        if layout.first_class == 0 and len(tables) > 1:
            # With four logits both have one shape, and exporters put the logits first.
            scores, boxes = tables[:2] if tables[1].shape[-1] == 4 else tables[1::-1]
            candidates, values = scores.shape[-2:]
            if boxes.shape[-2:] == (candidates, 4) and boxes.dtype == scores.dtype and values:
                return scores, boxes, (values, 1, 4, 1), candidates, values - ("SOFTMAX" in layout.flags)
        elif layout.first_class and tables:
            table, (rows, columns) = tables[0], tables[0].shape[-2:]
            if self._is_decided(table) and columns >= 6:
                return table, table, (columns, 1) * 2, rows, max(named, _UNNAMED_CLASSES)
            expected = layout.first_class + named
            by_rows = columns == expected if named and expected in (rows, columns) else columns < rows
            candidates, values = (rows, columns) if by_rows else (columns, rows)
            # Models that also segment or find key points put more values after the classes.
            classes = min(named or values, values - layout.first_class)
            if classes > 0 and "DECIDED" not in layout.flags:
                return table, table, ((columns, 1) if by_rows else (1, columns)) * 2, candidates, classes
        raise ClinferError(
            f"Outputs of {shapes_of(outputs)} don't have the layout {self.layout!r}. Name another."
        )

    def _is_decided(self, table: DeviceArray) -> bool:
        """Ultralytics' RT-DETR once gave every class's score, and now gives the best class."""
        return "DECIDED" in self._layout.flags or (self.layout == "rt-detr" and table.shape[-1] == 6)

    def _decode(self, result: np.ndarray) -> Detections:
        rows = result[1 : 1 + 6 * int(result[0])].reshape(-1, 6)
        return Detections(rows[:, 5].astype(np.int64), rows[:, 4], self._labels, boxes=rows[:, :4])
