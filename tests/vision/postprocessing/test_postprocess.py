import cv2
import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.vision import Detect, Segment, TopK
from clinfer.vision.postprocessing.layouts import guess_layout
from clinfer.vision.preprocessing.placement import place
from tests.vision.models import taking

LETTERBOX = place((1080, 1920), (640, 640), "letterbox")  # a third of the size, under a bar of 140


@pytest.fixture(scope="module")
def session(device):
    return taking(device)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def crowd(count=3000, classes=7):
    """Centres and sizes, and class scores."""
    random = np.random.default_rng(0)
    boxes = np.hstack([random.uniform(0, 640, (count, 2)), random.uniform(40, 200, (count, 2))])
    return boxes.astype(np.float32), random.random((count, classes), np.float32) ** 8


def corners_in_frame(boxes):
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return ((corners - [0, 140, 0, 140]) * 3).clip(0, [1920, 1080, 1920, 1080])


def assert_as_opencv_suppresses(found, boxes, scores, *, groups=None, threshold=0.25, most=300):
    groups = scores.argmax(1) if groups is None else groups
    rectangles = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]).astype(np.float64)
    rectangles[:, 0] += 2000 * groups
    kept = np.array(cv2.dnn.NMSBoxes(rectangles, scores.max(1), threshold, 0.45))[:most]
    assert len(kept) > 10
    assert found.classes.tolist() == scores.argmax(1)[kept].tolist()
    np.testing.assert_allclose(found.scores, scores.max(1)[kept], rtol=1e-6)
    np.testing.assert_allclose(found.boxes, corners_in_frame(boxes[kept]), atol=1e-3)


def test_yolov8_boxes_are_those_that_opencv_keeps_in_the_frames_pixels(session):
    boxes, scores = crowd()
    output = session.to_device(np.hstack([boxes, scores]).T[None])
    before = session.stats.bytes_from_device
    assert_as_opencv_suppresses(Detect(session, "yolov8")([output], LETTERBOX), boxes, scores)
    assert session.stats.bytes_from_device - before == 4 + 300 * 24
    found = Detect(session, "yolov8", across_classes=True, max_detections=40)(output, LETTERBOX)
    assert_as_opencv_suppresses(found, boxes, scores, groups=np.zeros(len(boxes)), most=40)


def test_yolov5_scores_are_scaled_by_objectness(session):
    boxes, scores = crowd()
    objectness = np.random.default_rng(1).random((len(boxes), 1), np.float32)
    found = Detect(session, "yolov5", threshold=0.6)(np.hstack([boxes, objectness, scores])[None], LETTERBOX)
    assert_as_opencv_suppresses(found, boxes, scores * objectness, threshold=0.6)


def test_yolo_nas_gives_corners_apart_from_its_scores(session):
    boxes, scores = crowd()
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    assert_as_opencv_suppresses(
        Detect(session, "yolo-nas")([corners[None], scores[None]], LETTERBOX), boxes, scores
    )


def test_the_weights_of_masks_are_not_taken_for_scores_where_there_are_no_labels(session):
    boxes, scores = crowd()
    table = np.hstack([boxes, scores, np.full((len(boxes), 32), 9, np.float32)]).T[None]
    found = Detect(session, "yolov8")([table, np.zeros((1, 32, 8, 8), np.float32)], LETTERBOX)
    assert_as_opencv_suppresses(found, boxes, scores)


def test_classes_are_chosen_by_label_and_key_points_after_them_are_ignored(device):
    boxes, scores = crowd()
    output = np.hstack([boxes, scores, np.full((len(boxes), 6), 9, np.float32)]).T[None]
    session = taking(device, metadata={"task": "pose", "names": str(dict(enumerate("abcdefg")))})
    found = Detect(session, "yolov8", classes=["C", 4])(output, LETTERBOX)
    wanted = np.isin(scores.argmax(1), [2, 4])
    assert_as_opencv_suppresses(found, boxes[wanted], scores[wanted])
    assert set(found.labels) == {"c", "e"}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nms_free_rows_are_kept_even_where_they_overlap(session, dtype):
    rows = [
        [10, 150, 50, 200, 0.5, 3],
        [10, 150, 50, 200, 0.75, 3],
        [10, 150, 50, 200, 0.125, 1],
    ]
    found = Detect(session, "nms-free")(np.array([rows], dtype), LETTERBOX)
    assert found.to_json()["detections"] == [
        {"class": 3, "label": "3", "score": score, "box": [30, 30, 150, 180]} for score in (0.75, 0.5)
    ]
    assert len(Detect(session, "nms-free", threshold=0.9)(np.array([rows], dtype), LETTERBOX)) == 0


@pytest.mark.parametrize("layout", ["detr", "detr-sigmoid"])
def test_detr_logits_become_scores_and_boxes_are_scaled_to_the_frame(session, layout):
    boxes, _ = crowd(100)
    logits = np.random.default_rng(2).normal(0, 3, (100, 12)).astype(np.float32)
    scores = softmax(logits)[:, :-1] if layout == "detr" else 1 / (1 + np.exp(-logits))
    kept = np.argsort(-scores.max(1))[: (scores.max(1) > 0.5).sum()]
    for outputs in [logits[None], boxes[None] / 640], [boxes[None] / 640, logits[None]]:
        found = Detect(session, layout)(outputs, LETTERBOX)
        assert found.classes.tolist() == scores.argmax(1)[kept].tolist()
        np.testing.assert_allclose(found.scores, scores.max(1)[kept], rtol=1e-5)
        np.testing.assert_allclose(found.boxes, corners_in_frame(boxes[kept]), atol=1e-2)


@pytest.mark.parametrize(
    ("values", "label"),
    [([0.75, 57], 57), ([0.75, 0], 0), ([0.1, 0.75], 1), ([0.75, 0.3], 0), ([0, 0.1, 0.75], 2)],
)
def test_rt_detr_may_give_its_best_class_or_a_score_for_each(session, values, label):
    rows = np.zeros((1, 300, 4 + len(values)), np.float32)
    rows[0, 7] = [0.5, 0.5, 0.25, 0.5, *values]
    found = Detect(session, "rt-detr")(rows, place((100, 200), (640, 640), "stretch"))
    assert (found.classes.tolist(), found.scores.tolist()) == ([label], [0.75])
    np.testing.assert_allclose(found.boxes, [[75, 25, 125, 75]])


def test_top_k_ranks_classes_and_applies_the_activation_that_was_asked_for(session):
    logits = np.random.default_rng(0).normal(0, 3, (1, 1000)).astype(np.float32)
    logits[0, [700, 3]] = 12
    best = np.argsort(-logits[0], kind="stable")[:5]
    expected = {"softmax": softmax(logits), "sigmoid": 1 / (1 + np.exp(-logits)), "none": logits}
    for activation, scores in expected.items():
        found = TopK(session, activation=activation)([logits])
        assert found.classes.tolist() == best.tolist()
        np.testing.assert_allclose(found.scores, scores[0, best], rtol=1e-5)
    assert TopK(session, classes=[5, 700])(logits).classes.tolist() == [700, 5]


def test_minus_infinity_rules_a_class_out(session):
    assert TopK(session)(np.float32([[1, -np.inf, 1]])).scores.tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("broken", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_one_broken_score_leaves_no_classes_and_no_mask(session, broken, dtype):
    scores = np.zeros((1, 3, 16, 16), dtype)
    scores[0, 1, 9, 5] = broken
    for postprocess, output in (
        (TopK(session, classes=[0]), scores.reshape(1, -1)),
        (Segment(session), scores),
        (Segment(session), scores[:, 1:2]),
    ):
        with pytest.raises(ClinferError, match="NaN or infinity"):
            postprocess(output)


@pytest.mark.parametrize("broken", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("layout", "widths"),
    [
        ("yolov8", [7]),
        ("yolov5", [8]),
        ("nms-free", [6]),
        ("rt-detr", [7]),
        ("yolo-nas", [4, 3]),
        ("detr", [4, 3]),
        ("detr-sigmoid", [4, 3]),
    ],
)
def test_one_broken_value_of_a_box_leaves_no_list_of_detections(session, layout, widths, broken):
    detect = Detect(session, layout, threshold=0.3)
    for column in range(sum(widths)):
        table = np.ones((1, 300, sum(widths)), np.float32)
        table[0, 290, column] = broken
        with pytest.raises(ClinferError, match="NaN or infinity"):
            detect(np.split(table, widths[:-1], axis=2), LETTERBOX)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_mask_is_the_argmax_without_the_letterboxs_bars(session, channels_last):
    scores = np.random.default_rng(0).random((1, 300, 32, 32), np.float32)
    output = scores.transpose(0, 2, 3, 1) if channels_last else scores
    mask = Segment(session, channels_last=channels_last)(output, LETTERBOX)
    np.testing.assert_array_equal(mask.classes, scores[0].argmax(0)[7:25])
    assert mask.box == (0, 0, 1920, 1080)
    runs = mask.to_json()["mask"]["runs"]
    np.testing.assert_array_equal(np.repeat(runs[::2], runs[1::2]), mask.classes.reshape(-1))
    np.testing.assert_array_equal(Segment(session)(scores[:, :1]).classes, scores[0, 0] > 0.5)


@pytest.mark.parametrize(
    ("shapes", "classes", "layout"),
    [
        ([(1, 84, 8400)], 0, "yolov8"),
        ([("batch", 84, "anchors")], 0, "yolov8"),
        ([(1, 6, 8400)], 2, "yolov8"),
        ([(1, 8400, 84)], 80, "yolov8"),
        ([(1, 25200, 85)], 0, "yolov5"),
        ([(1, 25200, 6)], 1, "yolov5"),
        ([(1, 300, 6)], 80, "nms-free"),
        ([(1, 100, 92), (1, 100, 4)], 91, "detr"),
        ([(1, 300, 80), (1, 300, 4)], 80, "detr-sigmoid"),
        ([(1, 300, 4), (1, 300, 91)], 0, "detr-sigmoid"),
        ([(1, 8400, 4), (1, 8400, 80)], 80, "yolo-nas"),
        ([(1, 84, 21)], 80, "yolov8"),
        ([(1, 1000)], 0, None),
    ],
)
def test_the_layout_is_told_from_the_shapes(shapes, classes, layout):
    assert guess_layout(shapes, classes) == layout


def test_outputs_and_classes_that_dont_fit_are_refused(cpu_device):
    session, table = taking(cpu_device), np.zeros((1, 7, 50), np.float32)
    with pytest.raises(ClinferError, match="don't have the layout 'detr'"):
        Detect(session, "detr")(table, LETTERBOX)
    with pytest.raises(ClinferError, match="no class 3"):
        Detect(session, "yolov8", classes=[3])(table, LETTERBOX)
    with pytest.raises(ClinferError, match="no class 'cow'"):
        Detect(session, "yolov8", labels=["cat"], classes=["cow"])
    with pytest.raises(ClinferError, match="one row of scores"):
        TopK(session)(table)
    with pytest.raises(ClinferError, match="Can't tell"):
        Detect(session)
