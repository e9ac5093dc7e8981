"""The end of an object detector: suppression, and SSD's custom operator that also decodes its boxes."""

import numpy as np

from clinfer.errors import UnsupportedError, import_extra
from clinfer.models.tflite.builder import Builder, Value, converts, ints
from clinfer.models.tflite.reader import Operator, Tensor


@converts("TFLite_Detection_PostProcess")
def detections(
    graph: Builder, operator: Operator, encodings: Tensor, predictions: Tensor, anchors: Tensor
) -> list[Value]:
    """Boxes, classes, scores and their count. Places past the count hold zeros."""
    options = import_extra("flatbuffers.flexbuffers", "tflite").Loads(operator.custom_options)
    if options["max_classes_per_detection"] != 1:
        raise UnsupportedError(f"{graph.label} gives a box several classes")
    most, by_class = options["max_detections"], options.get("use_regular_nms")
    boxes = _decode(graph, graph.read(encodings), graph.constant(anchors), options)
    # A background class, if there is one, comes first.
    scores = _columns(graph, graph.read(predictions), -options["num_classes"], np.iinfo(np.int64).max)
    contending = scores if by_class else graph.node("ReduceMax", scores, ints(2))
    contending = graph.node("Transpose", contending, perm=(0, 2, 1))
    kept = graph.node(
        "NonMaxSuppression",
        boxes,
        contending,
        ints(options.get("detections_per_class", 100) if by_class else most),
        np.array([options["nms_iou_threshold"]], np.float32),
        # A score at the threshold passes there, and not in ONNX.
        np.nextafter(np.array([options["nms_score_threshold"]], np.float32), np.float32(-np.inf)),
    )

    # From here on sizes are fixed: rows of zeros follow the detections, and sort behind them.
    kept_scores = graph.node("GatherND", contending, kept)
    padded = graph.node("Concat", kept_scores, np.full(most, -np.inf, np.float32), axis=0)
    best, order = graph.top(padded, ints(most))
    rows = graph.node("Gather", graph.node("Concat", kept, np.zeros((most, 3), np.int64), axis=0), order)
    classes, places = (graph.node("Gather", rows, np.array(at, np.int64), axis=1) for at in (1, 2))
    if not by_class:
        classes = graph.node("ArgMax", graph.node("Gather", scores, places, axis=1), axis=2, keepdims=0)
    found = graph.node("Reshape", graph.node("Greater", best, np.array(-np.inf, np.float32)), ints(1, most))
    zero = np.array(0, np.float32)
    chosen = graph.node("Gather", boxes, places, axis=1)
    results = (
        graph.node("Where", graph.node("Unsqueeze", found, ints(2)), chosen, zero),
        graph.node("Where", found, graph.cast(classes, np.float32), zero),
        graph.node("Where", found, best, zero),
        graph.node("ReduceSum", graph.cast(found, np.float32), ints(1), keepdims=0),
    )
    return [*map(Value, results)]


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppression(
    graph: Builder,
    operator: Operator,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    threshold: Tensor,
    softness: Tensor | None = None,
) -> list[Value]:
    """The places of the boxes that are kept, in V5 their scores, and their count. Zeros fill up the rest."""
    if softness and graph.constant(softness).item():
        raise UnsupportedError(f"{graph.label} asks for soft suppression")
    most = graph.constant(limit).item()
    kept = graph.node(
        "NonMaxSuppression",
        graph.node("Unsqueeze", graph.read(boxes), ints(0)),
        graph.node("Unsqueeze", graph.read(scores), ints(0, 1)),
        ints(most),
        *(graph.node("Reshape", graph.read(each), ints(1)) for each in (overlap, threshold)),
    )
    places = graph.node("Gather", kept, np.array(2, np.int64), axis=1)

    def filled(values: str, dtype: type) -> Value:
        longer = graph.node("Concat", graph.cast(values, dtype), np.zeros(most, dtype), axis=0)
        return Value(graph.node("Gather", longer, np.arange(most)))

    their_scores = [filled(graph.node("Gather", graph.read(scores), places), np.float32)] if softness else []
    return [filled(places, np.int32), *their_scores, Value(graph.cast(graph.node("Size", places), np.int32))]


def _decode(graph: Builder, encodings: str, anchors: np.ndarray, options: dict[str, float]) -> str:
    """From a shift and a log size, relative to an anchor's centre and size, to two corners."""
    scales = np.array([options[f"{axis}_scale"] for axis in "yxhw"], np.float32)
    shift = graph.node("Mul", _columns(graph, encodings, 0, 2), anchors[:, 2:] / scales[:2])
    centre = graph.node("Add", shift, anchors[:, :2])
    growth = graph.node("Exp", graph.node("Div", _columns(graph, encodings, 2, 4), scales[2:]))
    half = graph.node("Mul", growth, anchors[:, 2:] / 2)
    return graph.node("Concat", graph.node("Sub", centre, half), graph.node("Add", centre, half), axis=2)


def _columns(graph: Builder, values: str, start: int, end: int) -> str:
    return graph.node("Slice", values, ints(start), ints(end), ints(2))
