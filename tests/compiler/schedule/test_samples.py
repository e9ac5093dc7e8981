"""Images that are read at places which come from data."""

import re

import numpy as np
import pytest

from tests.compiler.ops.models import Fixed, Graph, assert_like_onnx_runtime, integers, normal
from tests.small_models import CPU, GPU, launches_of, plan


def warped(channels, source="input", **options):
    graph = Graph()
    image = normal(2, channels, 9, 11)
    image = Fixed(image) if source == "constant" else graph.input(image)
    if source == "product":
        image = graph.add("Conv", image, Fixed(normal(channels, channels, 1, 1)))
    graph.add("GridSample", image, normal(2, 7, 37, 2) * np.float32(0.7), **options)
    return graph


def regions(channels, **options):
    graph = Graph()
    corners = np.sort(abs(normal(5, 2, 2)) * 6, axis=1).reshape(5, 4)
    image, items = normal(2, channels, 9, 11), integers(0, 2, 5)
    pooled = graph.add("RoiAlign", image, corners, items, output_height=3, output_width=2, **options)
    graph.add("MatMul", graph.add("Flatten", pooled), Fixed(normal(channels * 6, 4) / 8))
    return graph


@pytest.mark.parametrize("channels", [1, 3, 20, 32])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("input", {}),
        ("constant", {"mode": "nearest", "padding_mode": "border"}),
        ("product", {"padding_mode": "reflection", "align_corners": 1}),
    ],
)
def test_samples_are_right_for_any_number_of_channels(device, channels, source, options):
    assert_like_onnx_runtime(warped(channels, source, **options), device, 1e-4)


@pytest.mark.parametrize("options", [{"sampling_ratio": 2}, {"sampling_ratio": 0}])
def test_regions_are_right_behind_a_reshape(device, options):
    assert_like_onnx_runtime(regions(20, **options), device, 1e-4)


@pytest.mark.parametrize("graph", [warped(32), warped(32, "product"), regions(32, sampling_ratio=2)])
@pytest.mark.parametrize(("record", "vector"), [(CPU, "float16"), (GPU, "float[24]")])
def test_whole_vectors_of_channels_are_read_at_each_place(graph, record, vector):
    compiled = plan(graph.model(), record)
    launches = launches_of(compiled, *(array.shape for array in graph.feeds.values()))
    (sampler,) = [item for item in launches if "floor(" in compiled.sources[item.source].text]
    assert len(re.findall(rf"\*\(__global const {vector}\*\)", compiled.sources[sampler.source].text)) >= 4


def test_a_cpu_finds_the_places_of_few_channels_in_vectors():
    graph = warped(3)
    compiled = plan(graph.model(), CPU)
    (sampler,) = launches_of(compiled, *(array.shape for array in graph.feeds.values()))
    assert re.search(r"const float16 \w+ = floor\(", compiled.sources[sampler.source].text)
