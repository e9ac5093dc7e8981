"""Resize, and sampling between pixels."""

import numpy as np
import pytest

from tests.compiler.ops.models import (
    Fixed,
    Graph,
    assert_like_onnx_runtime,
    assert_like_onnx_runtime_with_one_plan,
    integers,
    normal,
    single,
)

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_every_mode_matches_with_fractional_scales(engine, mode, coordinates):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates}
    assert_like_onnx_runtime(
        single("Resize", normal(1, 2, 5, 10), None, [1, 1, 1.75, 0.7], **settings), engine, 1e-4
    )


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_an_image_shrinks_to_one_pixel(engine, coordinates):
    settings = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    assert_like_onnx_runtime(
        single("Resize", normal(1, 2, 4, 5), None, None, [1, 2, 1, 1], **settings), engine
    )


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_ties_round_as_asked(engine, rounding):
    settings = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    assert_like_onnx_runtime(single("Resize", normal(3, 5), None, [2.0, 4.0], **settings), engine)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets_have_no_half_pixels(engine, op, opset, mode):
    scales = [1, 1, 2.5, 0.75 if opset == 10 else 2]
    assert_like_onnx_runtime(single(op, normal(1, 2, 3, 8), scales, mode=mode, opset=opset), engine)


def test_an_empty_roi_after_a_transposition_is_ignored(engine):
    graph = Graph(opset=11)
    image = graph.add("Transpose", normal(1, 3, 4, 2), perm=[0, 3, 1, 2])
    graph.add("Resize", image, Fixed(np.zeros(0, np.float32)), [1.0, 1, 2, 2], mode="linear")
    assert_like_onnx_runtime(graph, engine)


@pytest.mark.parametrize(
    "settings", [{"mode": "nearest"}, {"mode": "linear"}, {"mode": "linear", "antialias": 1}]
)
def test_one_plan_resizes_any_size_to_any_other(cpu_device, settings):
    graph = Graph()
    image = graph.input(normal(1, 2, 4, 4), [1, 2, "height", "width"])
    graph.add("Resize", image, None, None, np.array([3, 3]), axes=[2, 3], **settings)
    runs = [((5, 9), (11, 4)), ((3, 3), (7, 7)), ((13, 7), (5, 3))]
    feeds = [{"in0": normal(1, 2, *size), "in1": np.array(target)} for size, target in runs]
    assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, cpu_device, 1e-4)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 3)])
def test_grid_sample_matches_inside_and_outside(engine, mode, rank, aligned, padding):
    image, grid = normal(2, 2, *(3, 4, 5)[:rank]), normal(2, *[3] * rank, rank) * 1.5
    graph = single("GridSample", image, grid, mode=mode, align_corners=aligned, padding_mode=padding)
    assert_like_onnx_runtime(graph, engine)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_samples_each_region_by_its_own_size(cpu_device, opset, mode):
    corners = abs(normal(5, 2)) * 3 - 1
    regions = np.concatenate([corners, corners + abs(normal(2, 5)).T * 9], axis=1)
    settings = {"mode": mode, "output_height": 2, "output_width": 3, "spatial_scale": 0.8, "opset": opset}
    assert_like_onnx_runtime(
        single("RoiAlign", normal(2, 3, 8, 9), regions, integers(0, 2, 5), **settings), cpu_device
    )
