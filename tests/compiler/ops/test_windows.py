"""Convolution and pooling."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.compiler.ir.rewriting import reductions_in
from clinfer.compiler.ir.tensor import Map, in_order
from clinfer.compiler.schedule.groups import count
from clinfer.device.records import RECORDS
from tests.compiler.ops.models import (
    Engine,
    Fixed,
    Graph,
    assert_all_same,
    assert_like_onnx_runtime,
    assert_like_onnx_runtime_with_one_plan,
    lowered,
    normal,
    run,
    single,
)


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 3, 11), (5, 3, 4), {"strides": [3], "pads": [2, 0], "dilations": [2]}),
        ((1, 24, 7, 5), (24, 24, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 16, 9, 8), (8, 16, 3, 3), {"pads": [6, 12, 6, 12], "dilations": [6, 12]}),
        ((1, 3, 8, 7), (4, 3, 3, 2), {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ((1, 3, 8, 7), (4, 3, 2, 4), {"auto_pad": "SAME_LOWER", "strides": [3, 2]}),
        ((2, 6, 5, 5), (9, 2, 3, 3), {"group": 3}),
        ((2, 40, 6, 19), (40, 8, 3, 3), {"group": 5, "pads": [1, 1, 1, 1]}),
        ((1, 16, 21), (32, 2, 5), {"group": 8, "strides": [2], "pads": [2, 1]}),
        ((1, 3, 6, 5), (6, 1, 3, 3), {"group": 3, "pads": [0, 1, 2, 0]}),
        ((1, 2, 4, 5, 3), (3, 2, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
        ((0, 3, 5, 5), (2, 3, 3, 3), {}),
    ],
)
def test_conv_matches_for_any_geometry(engine, image, weights, attributes):
    graph = single("Conv", normal(*image), Fixed(normal(*weights)), Fixed(normal(weights[0])), **attributes)
    assert_like_onnx_runtime(graph, engine, 1e-4)


@pytest.mark.parametrize(
    ("image", "window", "stride"),
    [((1, 8, 30, 30), (7, 7), 1), ((2, 12, 38, 33), (5, 5), 2), ((1, 8, 900), (19,), 1)],
)
def test_long_windows_match_where_registers_are_few(cpu_device, image, window, stride):
    small = replace(RECORDS["amd-rdna"], compute_units=1)  # which these few points keep busy
    channels, rank = image[1], len(window)
    layout = {"pads": [window[0] // 2] * 2 * rank, "strides": [stride] * rank}
    for graph in (
        single("Conv", normal(*image), Fixed(normal(channels, 1, *window)), group=channels, **layout),
        single("MaxPool", normal(*image), kernel_shape=window, **layout),
    ):
        assert_like_onnx_runtime(graph, Engine(cpu_device.restricted(small), False, "fp32"), 1e-4)


def test_same_padding_covers_the_dilated_window(engine):
    operands = normal(1, 2, 7, 6), Fixed(normal(3, 2, 3, 2))
    same = single("Conv", *operands, auto_pad="SAME_UPPER", dilations=[2, 3])
    assert_all_same(run(same, engine), run(single("Conv", *operands, pads=[2, 1, 2, 2], dilations=[2, 3])))


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 3, 5), (3, 2, 16), {"strides": [8], "pads": [4, 4]}),
        ((1, 4, 3, 4), (4, 3, 2, 2), {"strides": [2, 2]}),
        ((1, 2, 3, 4), (2, 3, 3, 3), {"strides": [3, 2], "output_padding": [2, 1], "pads": [1, 0, 2, 1]}),
        ((1, 3, 4, 4), (3, 1, 4, 3), {"group": 3, "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 4, 3, 4), (4, 3, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [3, 2]}),
        ((1, 2, 4), (2, 2, 1), {"strides": [3]}),
        ((1, 2, 3, 3), (2, 1, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 3, 3), (2, 1, 4, 4), {"strides": [2, 2], "output_shape": [7, 5]}),
        ((1, 2, 2, 3, 2), (2, 2, 2, 2, 3), {"strides": [2, 1, 2]}),
    ],
)
def test_transposed_conv_matches_for_any_geometry(engine, image, weights, attributes):
    assert_like_onnx_runtime(
        single("ConvTranspose", normal(*image), Fixed(normal(*weights)), **attributes), engine
    )


def test_same_padding_of_a_transposed_conv_gives_stride_times_the_input(engine):
    operands = normal(1, 2, 4), Fixed(normal(2, 3, 4))
    same = single("ConvTranspose", *operands, strides=[2], output_padding=[1], auto_pad="SAME_UPPER")
    explicit = single("ConvTranspose", *operands, strides=[2], output_padding=[1], pads=[1, 2])
    assert run(same, engine)[0].shape == (1, 3, 8)
    assert_all_same(run(same, engine), run(explicit))


@pytest.mark.parametrize("counted", [0, 1])
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 1, 1, 1], [0, 2, 1, 0]])
def test_average_pool_in_ceil_mode_counts_only_real_padding(engine, counted, pads):
    geometry = {"kernel_shape": [3, 3], "strides": [2, 3], "pads": pads, "ceil_mode": 1}
    assert_like_onnx_runtime(
        single("AveragePool", normal(1, 2, 6, 7), count_include_pad=counted, **geometry), engine
    )


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_drops_a_window_that_starts_in_the_padding(engine, order):
    geometry = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    graph = single("MaxPool", -abs(normal(2, 2, 5, 3)), outputs=2, storage_order=order, **geometry)
    assert_like_onnx_runtime(graph, engine)


def test_zeros_padded_before_a_max_pool_take_part_in_it(engine):
    graph = Graph()
    graph.add("MaxPool", graph.add("Pad", -abs(normal(1, 2, 4, 4)), [0, 0, 1, 1] * 2), kernel_shape=[3, 3])
    assert_like_onnx_runtime(graph, engine)


def test_a_half_precision_average_does_not_overflow(engine):
    (result,) = run(single("GlobalAveragePool", np.full((1, 2, 40, 40), 900, np.float16)), engine)
    assert result.dtype == np.float16 and (result == 900).all()


def test_an_image_smaller_than_its_window_is_refused():
    with pytest.raises(ClinferError, match=r"Conv_0.*smaller than its window"):
        run(single("Conv", normal(1, 1, 2, 2), Fixed(normal(1, 1, 3, 3))))


def test_one_plan_serves_every_batch_and_width(device):
    graph = Graph()
    x = graph.input(normal(1, 3, 4, 9), ["batch", 3, 4, "width"])
    x = graph.add("Conv", x, Fixed(normal(4, 3, 3, 3)), auto_pad="SAME_UPPER", strides=[1, 2])
    x = graph.add("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    graph.add("ConvTranspose", x, Fixed(normal(4, 2, 2, 3)), strides=[2, 2])
    feeds = [{"in0": normal(batch, 3, 4, width)} for batch, width in [(1, 9), (2, 20), (3, 5)]]
    session = assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, device, 1e-4)
    assert session.run(None, {"in0": normal(0, 3, 4, 9)})[0].shape == (0, 2, 4, 7)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "attributes",
    [{"kernel_shape": [3, 2]}, {"kernel_shape": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}],
    ids=["taller than the image", "valid and rounded up"],
)
def test_a_pool_s_last_window_hangs_over_as_in_shape_inference(engine, op, attributes):
    assert_like_onnx_runtime(single(op, normal(1, 2, 2, 5), strides=[3, 2], **attributes), engine)


def test_a_dilated_average_that_counts_padding_counts_what_hangs_over_too(engine):
    geometry = {"kernel_shape": [2], "dilations": [2], "strides": [2], "ceil_mode": 1}
    graph = single("AveragePool", np.ones((1, 1, 4), np.float32), count_include_pad=1, **geometry)
    assert run(graph, engine)[0].ravel().tolist() == [1, 0.5]


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_shape": [9, 9], "pads": [4, 3, 2, 4]},
        {"kernel_shape": [13, 11], "pads": [2, 0, 5, 1], "strides": [2, 3], "ceil_mode": 1},
        {"kernel_shape": [7, 11], "pads": [3, 5, 3, 5], "dilations": [2, 1]},
        {"kernel_shape": [9, 9, 3], "pads": [4, 4, 1] * 2},
    ],
)
def test_a_large_pool_goes_an_axis_at_a_time(engine, operator, geometry):
    graph = single(operator, normal(1, 2, *(18, 15, 5)[: len(geometry["kernel_shape"])]), **geometry)
    assert_like_onnx_runtime(graph, engine)
    maps = (tensor.definition for tensor in in_order(lowered(graph.model()).outputs))
    windows = reductions_in(*(item.body for item in maps if isinstance(item, Map)))
    assert max(count(window.args[1]) for window in windows) <= 13
