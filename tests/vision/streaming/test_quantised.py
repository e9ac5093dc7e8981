"""TensorFlow Lite files in a pipeline: their outputs are integers, and their labels are appended."""

import json
import zipfile

import numpy as np
import pytest

import clinfer
from clinfer.vision import Pipeline
from tests.models.flatbuffer import Network
from tests.vision.models import scene


def giving(table, dtype, zero_point, path, attached):
    """A model that answers any picture with `table`, in steps of 1/256."""
    network = Network()
    level = network.add(
        "MEAN", network.input(np.zeros((1, 64, 64, 3), np.float32)), [0, 1, 2, 3], options="Reducer"
    )
    nothing = network.add("MUL", level, np.zeros(1, np.float32), options="Mul")
    real = network.add("ADD", nothing, np.array([table], np.float32), options="Add")
    network.add("QUANTIZE", real, dtype=dtype, grid=(1 / 256, zero_point))
    path.write_bytes(network.data())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(*attached)
    return path


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, 0), (np.int8, -128)])
def test_a_quantised_classifier_gives_its_real_scores_and_its_own_labels(device, tmp_path, dtype, zero_point):
    labels = "labels.txt", "cat\r\ndog\r\nhen\r\n"
    model = giving([0.25, 0.625, 0.125], dtype, zero_point, tmp_path / "a.tflite", labels)
    (result,) = Pipeline(clinfer.InferenceSession(model, device=device), [scene()], preset="0-1")
    assert result.decision.labels == ["dog", "cat", "hen"]
    assert result.decision.scores.tolist() == [0.625, 0.25, 0.125]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_attached_labels_read_alike_however_they_were_saved(cpu_device, tmp_path, encoding):
    labels = "labels.txt", "café\r\nöl\r\n".encode(encoding)
    model = giving([0.25, 0.625], np.uint8, 0, tmp_path / "a.tflite", labels)
    (result,) = Pipeline(clinfer.InferenceSession(model, device=cpu_device), [scene()], preset="0-1")
    assert result.decision.labels == ["öl", "café"]


def test_attached_labels_that_cant_be_read_give_way_to_the_users(cpu_device, tmp_path):
    table = np.zeros((6, 84))
    table[:, 9] = 0.5, 0.5, 0.25, 0.25, 0, 0.75
    model = giving(table, np.uint8, 0, tmp_path / "a.tflite", ("labels.txt", "0 cat\n0 dog"))
    session = clinfer.InferenceSession(model, device=cpu_device)
    with pytest.raises(clinfer.ClinferError, match="several lines have the number 0"):
        Pipeline(session, [scene()])
    (result,) = Pipeline(session, [scene()], labels=["cat", "dog"])
    assert result.decision.labels == ["dog"]


def test_ultralytics_export_gives_boxes_from_0_to_1(cpu_device, tmp_path):
    table = np.zeros((6, 84))
    table[:, 9] = 0.5, 0.5, 0.25, 0.25, 0, 0.75
    settings = (
        "metadata.json",
        json.dumps({"task": "detect", "imgsz": [64, 64], "names": {0: "cat", 1: "dog"}}),
    )
    model = giving(table, np.int8, -128, tmp_path / "a.tflite", settings)
    session = clinfer.InferenceSession(model, device=cpu_device)
    (result,) = Pipeline(session, [scene()])
    assert result.to_json()["detections"] == [
        {"class": 1, "label": "dog", "score": 0.75, "box": [96, 32, 160, 96]}
    ]
    (result,) = Pipeline(session, [scene()], relative_boxes=False)
    assert result.decision.boxes[0, ::2].tolist() == [1.5, 2.5]
