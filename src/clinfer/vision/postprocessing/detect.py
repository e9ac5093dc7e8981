"""Box decoding and non-maximum suppression for the YOLO and DETR families."""

import functools
from collections.abc import Sequence

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.kernel import floats, ints
from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.vision.checks import check_choice, check_number
from clinfer.vision.postprocessing.base import FLOAT, NotFinite, Postprocess, Queued, shapes_of
from clinfer.vision.postprocessing.labels import GivenLabels, labels_in, own_count
from clinfer.vision.postprocessing.layouts import LAYOUTS, declared_layout, guess_layout
from clinfer.vision.postprocessing.results import Detections
from clinfer.vision.preprocessing.placement import Placement

_MASKS = 32  # prototypes of YOLO's segmentation models, for each of which a box has a weight
_ONE_POSE = 1 + 17 * 3  # a person's score, and COCO's key points
_UNNAMED_CLASSES = 1 << 12  # an NMS-free output doesn't tell how many there are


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
        relative_boxes: bool | None = None,
        labels: GivenLabels | None = None,
        classes: Sequence[int | str] | None = None,
    ) -> None:
        """
        layout: "yolov5", "yolov8" (and later), "nms-free", "yolo-nas", "detr", "detr-sigmoid" or "rt-detr".
        threshold: the score to pass; 0.25, or 0.5 for DETR.
        iou: the overlap past which the weaker box goes; 0.45 for YOLO, and none for models that need no NMS.
        across_classes: let boxes of different classes suppress each other.
        relative_boxes: they run from 0 to 1, not in the input's pixels. By default only DETR's do.
        labels: a list or a file; by default the model's own.
        classes: keep only these, by number or label.
        """
        super().__init__(session, labels, classes)
        check_choice("layout", layout, ("auto", *LAYOUTS))
        outputs, metadata = session.get_outputs(), session.get_modelmeta().custom_metadata_map
        self._declared_classes = len(labels_in(metadata)) if "names" in metadata else None
        self._has_extras = metadata.get("task") in ("segment", "pose")
        found: str | None = layout
        if layout == "auto":
            shapes = [port.shape for port in outputs]
            found = declared_layout(metadata) or guess_layout(shapes, own_count(session))
        if found is None:
            raise ClinferError(
                f"Can't tell the detector's layout from its outputs, {shapes_of(outputs)}. "
                f"Name one of {', '.join(LAYOUTS)}."
            )
        self.layout, self._layout = found, LAYOUTS[found]
        self.threshold = self._layout.threshold if threshold is None else threshold
        self.iou = self._layout.iou if iou is None else iou
        self.relative_boxes = self._layout.is_relative if relative_boxes is None else bool(relative_boxes)
        check_number("threshold", self.threshold, 0, 1)
        check_number("iou", self.iou, 0, 1)
        check_number("max_detections", max_detections, 1, 10_000, whole=True)
        self._most, self._across_classes = max_detections, bool(across_classes)

    def _enqueue(self, outputs: list[DeviceArray], placement: Placement | None) -> Queued[Detections]:
        if placement is None:
            raise ClinferError("Boxes need the frame: call detect(outputs, prepare.placement(frame)).")
        scores, boxes, strides, candidates, count = self._read(outputs)
        names = self._names_of(count, f" if its layout is {self.layout!r} (--layout names another)")
        classes = count or max(len(names), _UNNAMED_CLASSES)
        definitions = {"FIRST_CLASS": self._layout.first_class, **self._layout.flags}
        if self._is_decided(scores):
            definitions["DECIDED"] = 1
        link = self.link
        verdicts, corners, alive = (link.empty((candidates, size), FLOAT, "Candidates") for size in (2, 4, 1))
        result = link.empty((1 + 6 * min(self._most, candidates),), FLOAT, "A result")
        self._kernel("boxes.cl", "score_candidates", scores, definitions)[0].launch(
            max(candidates, 1),
            scores,
            boxes,
            self._wanted(classes, names),
            verdicts,
            corners,
            ints(*strides),
            ints(candidates),
            ints(classes),
            floats(self.threshold),
            floats(*(placement.target[::-1] if self.relative_boxes else (1, 1))),
        )
        suppress, group = self._kernel("boxes.cl", "suppress", scores, definitions)
        suppress.launch(
            group,
            *(verdicts, corners, alive, result),
            ints(candidates),
            ints(self._most),
            floats(self.iou),
            ints(self._across_classes),
            floats(*placement.to_frame),
            floats(*placement.frame[::-1]),
            group=group,
        )
        return result, functools.partial(_decode, names)

    def _read(
        self, outputs: list[DeviceArray]
    ) -> tuple[DeviceArray, DeviceArray, tuple[int, ...], int, int | None]:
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
                return table, table, (columns, 1) * 2, rows, self._declared_classes or None
            expected = layout.first_class + named
            by_rows = columns == expected if named and expected in (rows, columns) else columns < rows
            if rows == columns:
                by_rows = self.layout != "yolov8"
            candidates, values = (rows, columns) if by_rows else (columns, rows)
            classes = self._classes_among(values - layout.first_class, outputs)
            if classes > 0 and "DECIDED" not in layout.flags:
                return table, table, ((columns, 1) if by_rows else (1, columns)) * 2, candidates, classes
        raise ClinferError(
            f"Outputs of {shapes_of(outputs)} don't have the layout {self.layout!r}. Name another."
        )

    def _classes_among(self, values: int, outputs: list[DeviceArray]) -> int:
        """Models that also segment or find key points put more values after the classes."""
        if self._has_extras and self._declared_classes:
            return min(self._declared_classes, values)
        if values > _MASKS and any(len(item.shape) == 4 and _MASKS in item.shape[1::2] for item in outputs):
            return values - _MASKS
        return 1 if values == _ONE_POSE and len(self._labels) == 1 else values

    def _is_decided(self, table: DeviceArray) -> bool:
        """Ultralytics' RT-DETR once gave every class's score, and now gives the best class."""
        return "DECIDED" in self._layout.flags or (self.layout == "rt-detr" and table.shape[-1] == 6)


def _decode(names: Sequence[str], result: np.ndarray) -> Detections:
    rows = result[1 : 1 + 6 * int(result[0])].reshape(-1, 6)
    if np.isinf(rows[:1, 4]).any():
        raise NotFinite
    return Detections(rows[:, 5].astype(np.int64), rows[:, 4], names, boxes=rows[:, :4])
