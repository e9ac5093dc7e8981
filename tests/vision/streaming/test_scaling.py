"""How pixels are scaled is never guessed for a classifier or a segmenter."""

import json

import numpy as np
import onnx
import pytest

import clinfer
from clinfer import ClinferError
from clinfer.vision import Frame, Pipeline
from tests.models.hub import serving_hub
from tests.vision.models import colour_classifier, scene, taking

LEVELS = np.array([255, 102, 0])
PICTURE = np.tile(LEVELS.astype(np.uint8), (16, 16, 1))


def values_fed(session, **choices):
    return Pipeline(session, [PICTURE], **choices).prepare(Frame(PICTURE)).numpy()[0, :, 8, 8]


@pytest.mark.parametrize("choices", [{}, {"fit": "crop", "order": "bgr"}, {"config": {"size": 16}}])
def test_it_stops_and_offers_presets_where_nothing_says_how(classifier, cpu_device, choices):
    segmenter = taking(cpu_device, "float[1,3,16,16]")
    for session, task in (classifier, "classify"), (segmenter, "segment"):
        with pytest.raises(ClinferError, match=r"--preset.*imagenet.*inception"):
            Pipeline(session, [scene()], task=task, **choices)


def test_an_iterator_may_give_prepared_inputs_but_no_picture(classifier):
    (result,) = Pipeline(classifier, iter([np.float32([0, 1, 0]).repeat(256).reshape(3, 16, 16)]))
    assert result.decision.labels[0] == "green"
    with pytest.raises(ClinferError, match="--preset"):
        Pipeline(classifier, iter([scene()])).run()


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"preset": "imagenet"}, (LEVELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ({"preset": "inception"}, [1, -0.2, -1]),
        ({"preset": "0-1"}, [1, 0.4, 0]),
        ({"preset": "0-255"}, LEVELS),
        ({"preset": "caffe"}, LEVELS[::-1] - [103.939, 116.779, 123.68]),
        ({"preset": "inception", "std": 1}, [0.5, -0.1, -0.5]),
        ({"preset": "0-1", "config": {"size": 16, "image_mean": 0.5, "image_std": 0.5}}, [1, 0.4, 0]),
        ({"mean": 0.5}, [0.5, -0.1, -0.5]),
        ({"std": 0.5}, [2, 0.8, 0]),
        ({"scale": 1}, LEVELS),
    ],
)
def test_a_preset_or_a_number_says_how(classifier, choices, expected):
    np.testing.assert_allclose(values_fed(classifier, **choices), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("declared", "metadata", "expected"),
    [
        ("uint8", {}, LEVELS),
        ("float", {"imgsz": "[16, 16]"}, [1, 0.4, 0]),
        (
            "float",
            {"Image.NominalPixelRange": "Normalized_1_1", "Image.BitmapPixelFormat": "Bgr8"},
            [-1, -0.2, 1],
        ),
    ],
)
def test_the_model_may_say_how(cpu_device, declared, metadata, expected):
    session = taking(cpu_device, f"{declared}[1,3,16,16]", metadata)
    np.testing.assert_allclose(values_fed(session, task="segment"), expected, atol=1e-4)


def test_an_unknown_preset_is_refused_with_the_known_ones(classifier):
    with pytest.raises(ClinferError, match="inception"):
        Pipeline(classifier, [scene()], preset="keras")


def test_settings_on_the_hub_are_followed_and_a_failing_hub_is_no_missing_file(
    cpu_device, monkeypatch, tmp_path
):
    onnx.save(colour_classifier(), tmp_path / "a.onnx")
    with serving_hub(monkeypatch, tmp_path / "cache") as files:
        files["refs/pr/1/onnx/a.onnx"] = (tmp_path / "a.onnx").read_bytes()
        session = clinfer.InferenceSession("hf://owner/repo@refs/pr/1/onnx/a.onnx", device=cpu_device)
        files["refs/pr/1/preprocessor_config.json"] = 429
        with pytest.raises(ClinferError, match="429"):
            values_fed(session)
        files["refs/pr/1/preprocessor_config.json"] = json.dumps({"image_mean": 1, "image_std": 2}).encode()
        np.testing.assert_allclose(values_fed(session), [0, -0.3, -0.5], atol=1e-4)
