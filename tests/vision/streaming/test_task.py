import json

import numpy as np
import onnx
import pytest
from PIL import Image

import clinfer
from clinfer import ClinferError, ClinferWarning
from clinfer.vision import Frame, Pipeline, Preprocess
from clinfer.vision.postprocessing.layouts import holds_boxes
from clinfer.vision.preprocessing.hub_config import options_from_config
from tests.vision.models import cell_detector, colour_classifier, column_of, model_from, noise, scene, taking

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def test_a_detector_is_known_by_its_metadata(detector):
    chosen = Pipeline(detector, [scene()]).chosen
    assert chosen["task"] == "detect (from the model's metadata)"
    assert chosen["postprocessing"].startswith("yolov8 layout")
    assert chosen["labels"] == "3 (from the model's metadata)"
    assert chosen["preprocessing"].startswith("64×64 rgb, letterbox on grey 114, bilinear as OpenCV")
    assert "as asked" not in chosen["preprocessing"]


@pytest.mark.parametrize("is_open", [False, True])
def test_a_bare_detector_is_known_by_its_shapes_even_where_it_declares_none(cpu_device, is_open):
    model = cell_detector()
    del model.metadata_props[:]
    for number, size in enumerate(model.graph.output[0].type.tensor_type.shape.dim if is_open else ()):
        size.dim_param = f"output_dim_{number}"
    (result,) = Pipeline(clinfer.InferenceSession(model, device=cpu_device), [scene(4, colour=2)])
    assert (column_of(result), result.decision.labels) == (4, ["2"])


@pytest.mark.parametrize(
    ("shape", "classes", "expected"),
    [
        ([1, 84, 8400], 0, True),
        ([1, 605, 8400], 0, True),
        ([1, 25200, 85], 0, True),
        ([1, 104, 500], 100, True),
        ([1, 300, 6], 0, True),
        ([1, 84, "anchors"], 0, True),
        ([1, 257, 384], 0, False),
        ([1, 50, 768], 0, False),
        ([1, 504, 504], 0, False),
    ],
)
def test_features_and_depth_maps_are_not_taken_for_boxes(shape, classes, expected):
    assert holds_boxes([shape], classes) == expected


def test_a_map_of_classes_is_a_segmentation(cpu_device):
    model = model_from("(float[1,3,8,16] x) => (float[1,3,8,16] y) { y = Identity(x) }")
    session = clinfer.InferenceSession(model, device=cpu_device)
    (result,) = Pipeline(
        session, [scene(1, colour=1)], mean=0, std=1, filter="nearest", labels=["sky", "tree", "sea"]
    )
    line = result.to_json()
    assert line["segments"][1] == {"class": 1, "label": "tree", "share": 4 / 128}
    assert line["mask"] == {
        "size": [8, 16],
        "box": [0, 0, 256, 128],
        "runs": [0, 34, 1, 2, 0, 14, 1, 2, 0, 76],
    }


def test_a_detr_gets_its_mask_and_its_own_shape_of_picture(cpu_device):
    model = model_from(
        """(float[1,3,h,w] pixel_values, int64[1,h,w] pixel_mask)
        => (float[1,2,3] logits, float[1,2,4] boxes) {
            mask = Cast<to=1>(pixel_mask) cells = ReduceSum(mask)
            logits = Mul(gains, cells) boxes = Identity(fixed) }""",
        gains=np.array([[[0, 1, 0], [0, 0, 1]]], np.float32) / (16 * 32),
        fixed=np.full((1, 2, 4), 0.5, np.float32),
    )
    config = {"size": {"shortest_edge": 16, "longest_edge": 40}}
    (result,) = Pipeline(clinfer.InferenceSession(model, device=cpu_device), [scene()], config=config)
    assert result.decision.boxes.tolist() == [[64, 32, 192, 96]]
    assert result.decision.scores == pytest.approx([np.e / (np.e + 2)])


def test_the_files_of_a_hubs_folder_are_found_and_options_override_them(cpu_device, tmp_path):
    model = colour_classifier()
    del model.metadata_props[:]
    (tmp_path / "onnx").mkdir()
    onnx.save(model, tmp_path / "onnx/model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "one", "1": "two", "2": "three"}}))
    settings = {"size": 16, "resample": 3, "do_flip_channel_order": True}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings), "utf-8-sig")
    session = clinfer.InferenceSession(tmp_path / "onnx/model.onnx", device=cpu_device)
    for options, label in ({}, "three"), ({"order": "rgb"}, "one"):
        (result,) = pipeline = Pipeline(session, [scene()], **options)
        assert result.decision.labels[0] == label
    assert pipeline.chosen["preprocessing"].endswith("(from preprocessor_config.json; as asked: order)")

    (tmp_path / "config.json").write_text("// another program's")
    assert Pipeline(session, [scene()]).chosen["labels"].startswith("none found")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 224, "crop_pct": 0.875, "resample": 3}, ((224, 224), "crop", 0.875, "bicubic")),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, ((384, 384), "stretch", None, "bilinear")),
        ({"size": {"height": 224, "width": 192}}, ((224, 192), "stretch", None, "bilinear")),
        ({"size": {"shortest_edge": 256}, "crop_size": 224}, ((224, 224), "crop", 0.875, "bilinear")),
        (
            {"size": {"height": 256, "width": 256}, "crop_size": 224},
            ((224, 224), "stretch", 0.875, "bilinear"),
        ),
        (
            {"size": 256, "crop_size": 224, "feature_extractor_type": "DeiTFeatureExtractor"},
            ((224, 224), "stretch", 0.875, "bilinear"),
        ),
        (
            {"size": 224, "crop_size": 224, "image_processor_type": "LevitImageProcessor"},
            ((224, 224), "crop", 0.875, "bilinear"),
        ),
        ({"size": 800, "max_size": 1333}, ((800, 1333), "aspect", None, "bilinear")),
    ],
)
def test_a_preprocessor_config_is_read_as_its_own_library_reads_it(config, expected):
    options = options_from_config(config | IMAGENET, (None, None))
    assert tuple(map(options.get, ("size", "fit", "crop_fraction", "filter"))) == expected
    assert [options["mean"], options["std"]] == list(IMAGENET.values())


@pytest.mark.parametrize("config", [{"vocab_size": 3}, {"size": "large"}, {"size": 8, "resample": 9}])
def test_a_config_that_cant_be_followed_is_refused(config):
    with pytest.raises(ClinferError, match="settings"):
        options_from_config(config, (None, None))


def test_a_stretch_and_a_crop_follow_each_other_unless_the_stretch_is_the_users(cpu_device):
    config = {"size": {"height": 32, "width": 32}, "crop_size": 24, "do_rescale": False}
    picture = Image.fromarray(noise(50, 90, 3))
    for options, expected in (
        ({}, picture.resize((32, 32), Image.BILINEAR).crop((4, 4, 28, 28))),
        ({"fit": "stretch"}, picture.resize((24, 24), Image.BILINEAR)),
    ):
        found = Preprocess.from_config(taking(cpu_device), config, **options)(Frame(picture)).numpy()
        np.testing.assert_allclose(found[0].transpose(1, 2, 0), expected, atol=1.5)


def test_efficientnets_offset_and_second_division_are_folded_in():
    config = {"size": 8, "image_mean": 0.5, "image_std": 0.25, "rescale_offset": True, "include_top": True}
    options = options_from_config({"image_processor": config}, (None, None))
    assert (options["mean"], options["std"]) == (1.5, 0.0625)


def test_mobilevit_is_not_normalised_though_its_settings_have_a_mean():
    config = {"size": 8, "image_processor_type": "MobileViTImageProcessor"} | IMAGENET
    assert "mean" not in options_from_config(config, (None, None))


def test_a_filter_that_is_missing_is_replaced_with_a_warning():
    with pytest.warns(ClinferWarning, match="Lanczos"):
        assert options_from_config({"size": 8, "resample": 1}, (None, None))["filter"] == "bicubic"
