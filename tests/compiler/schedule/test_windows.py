"""A pooling or depthwise filter inside the product before it."""

import numpy as np
import pytest

import clinfer
from tests.small_models import GPU, NVIDIA, assert_close, make_feeds, parse_model, plan, reference

POINTWISE = "a = Conv(x, Mixing, Bias) b = Relu(a)"


def depthwise(channels, reach=3, stride=1, pads=None, more=""):
    window = f"strides = [{stride}, {stride}], pads = {pads or [reach // 2] * 4}{more}"
    weights = f"float[{channels}, 1, {reach}, {reach}] Filters, float[{channels}] Shift"
    return weights, f"c = Conv<group = {channels}, {window}>(b, Filters, Shift) y = HardSwish(c)"


def block(image, channels, window, first=POINTWISE, taps="1, 1", outputs="y"):
    weights, nodes = window
    inputs = f"float[{image}] x, float[{channels}, 16, {taps}] Mixing, float[{channels}] Bias"
    return parse_model(", ".join(filter(None, [inputs, weights])), f"{first} {nodes}", outputs)


def pooled(kind, attributes):
    return "", f"y = {kind}<{attributes}>(b)"


FUSED = {
    "several patches and a part of a panel": block("2, 16, 23, 30", 40, depthwise(40)),
    "a stride, and padding only after": block("1, 16, 22, 17", 24, depthwise(24, 3, 2, [0, 0, 1, 1])),
    "a wide window on a small image": block("3, 16, 7, 7", 70, depthwise(70, 5)),
    "open sizes": block("n, 16, h, w", 32, depthwise(32, 3, 2)),
    "a pooling of negative values, after padded taps": block(
        "1, 16, 19, 21",
        32,
        pooled("MaxPool", "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"),
        "a = Conv<pads = [1, 0, 1, 0]>(x, Mixing, Bias) e = Abs(a) b = Neg(e)",
        "3, 1",
    ),
    "a mean of windows that don't overlap": block(
        "2, 16, 13, 18", 32, pooled("AveragePool", "kernel_shape = [2, 2], strides = [2, 2]")
    ),
}
APART = {
    "a result that is wanted too": block("1, 16, 12, 12", 32, depthwise(32), outputs="y, b"),
    "a dilation": block("1, 16, 12, 12", 32, depthwise(32, more=", dilations = [2, 2]")),
    "an image read in another shape": block(
        "1, 16, 12, 6",
        32,
        depthwise(32),
        "a = Conv(x, Mixing, Bias) shape = Constant<value_ints = [1, 32, 6, 12]>() b = Reshape(a, shape)",
    ),
    "an image read across": block(
        "1, 16, 9, 9", 32, depthwise(32), "a = Conv(x, Mixing, Bias) b = Transpose<perm = [0, 1, 3, 2]>(a)"
    ),
}


def has_window_kernel(model, record, precision):
    launches = plan(model, record, precision=precision).plan.segments[0].launches
    return any(launch.name == "window" for launch in launches)


@pytest.mark.parametrize("name", FUSED)
def test_the_window_takes_no_launch_with(name):
    assert not has_window_kernel(FUSED[name], GPU, "fp32")
    assert not has_window_kernel(FUSED[name], NVIDIA, "fp16")


def test_a_window_stays_apart_where_its_tiles_would_be_mostly_empty():
    assert has_window_kernel(block("4096, 16, 2, 2", 64, depthwise(64)), GPU, "fp32")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 4e-3)])
@pytest.mark.parametrize("name", FUSED | APART)
def test_the_values_are_right_with(name, precision, tolerance, device):
    model = (FUSED | APART)[name]
    session = clinfer.InferenceSession(model, device=device, precision=precision, fallback="error")
    for sizes in ({"n": 2, "h": 35, "w": 20}, {"n": 1, "h": 1, "w": 3})[: 1 + (name == "open sizes")]:
        feeds = make_feeds(model, sizes)
        assert_close(session.run(None, feeds), reference(model, feeds), tolerance)


def test_a_pixel_too_large_for_half_is_noticed(device):
    model = block("1, 16, 9, 9", 32, depthwise(32))
    feeds = {"x": np.full((1, 16, 9, 9), 6e4, np.float32)}
    session = clinfer.InferenceSession(model, device=device, precision="fp16", fallback="error")
    assert_close(session.run(None, feeds), reference(model, feeds), 4e-3)
