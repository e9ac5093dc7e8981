"""fp16 is a permission: what needs fp32's range or digits keeps them."""

from dataclasses import replace

import numpy as np
import pytest

import clinfer
from tests.small_models import CPU, GPU, NVIDIA, check, launches_of, make_feeds, parse_model, plan

HALF = {"precision": "fp16", "tolerance": 4e-3}
TWO_LAYERS = (
    "float[8, 64] x, float[64, 128] First, float[128, 64] Second",
    "a = MatMul(x, First) b = Relu(a) y = MatMul(b, Second)",
)


@pytest.mark.parametrize("record", [CPU, GPU, NVIDIA], ids=["cpu", "gpu", "tensor_cores"])
def test_weights_take_half_the_room(record):
    single, half = (
        plan(parse_model(*TWO_LAYERS), record, precision=given).constants for given in ("fp32", "fp16")
    )
    column_scales = 4 * (128 + 64) * (record is GPU)
    assert sum(item.data.nbytes for item in single) == 2 * (
        sum(item.data.nbytes for item in half) - column_scales
    )


def test_activations_between_products_are_half_on_a_gpu():
    (segment,) = plan(parse_model(*TWO_LAYERS), GPU, precision="fp16").plan.segments
    assert {need.item_size for need in segment.needs if need.place.kind == "scratch"} == {2}


@pytest.mark.parametrize(
    "between",
    [
        'b = Resize<mode = "linear">(a, , scales)',
        'b = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(a, , scales)',
        "places = Cast<to = 1>(grid) b = GridSample(a, places)",
        "rows = Constant<value_ints = [2]>() b = ReduceSum(a, rows)",
        "b = Elu(a)",
        "b = Celu(a)",
        "b = Softplus(a)",
        "s = Sin(a) squares = Mul(s, s) b = Add(a, squares)",
    ],
)
def test_a_bounded_factor_keeps_later_layers_on_the_tensor_cores(between, gpu_family_device):
    model = parse_model(
        "float[1, 16, 6, 6] x, int64[1, 4, 4, 2] grid, float[16, 16, 1, 1] First, float[8, 16, 1, 1] Second",
        f"scales = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>() a = Conv(x, First) {between} "
        "y = Conv(b, Second)",
    )
    names = [launch.name for launch in launches_of(plan(model, NVIDIA, precision="fp16"))]
    assert names.count("tensor_product") == 2
    check(model, gpu_family_device, **HALF)


@pytest.mark.parametrize("image", ["300, 300", "90000"])
def test_the_parts_of_a_long_sum_are_kept_in_fp32(device, image):
    taps = ", 1" * len(image.split())
    model = parse_model(
        f"float[1, 8, {image}] x, float[8, 8{taps}] filters", "a = Conv(x, filters) y = GlobalAveragePool(a)"
    )
    feeds = {name: np.full_like(array, 8) for name, array in make_feeds(model, {}).items()}
    (means,) = clinfer.InferenceSession(model, device=device, precision="fp16").run(None, feeds)
    np.testing.assert_allclose(means, 512, rtol=1e-6)  # 128 of these are past the largest half


def test_fp32_never_runs_on_tensor_cores():
    def uses_them(precision):
        return any(
            "mma" in source.text
            for source in plan(parse_model(*TWO_LAYERS), NVIDIA, precision=precision).sources
        )

    assert uses_them("fp16") and not uses_them("fp32")


def test_a_device_without_half_arithmetic_is_asked_for_none():
    record = replace(GPU, has_half=False, half_sums=False)
    assert not any(
        "cl_khr_fp16" in item.text
        for item in plan(parse_model(*TWO_LAYERS), record, precision="fp16").sources
    )


def test_sums_are_kept_in_fp32(device):
    model = parse_model("float[8, 4096] x, float[4096, 8] z", "y = MatMul(x, z)")
    feeds = {"x": np.full((8, 4096), 5, np.float32), "z": np.full((4096, 8), 5, np.float32)}
    scaled = parse_model(
        "float[8, 4096] x, float[4096, 8] z",
        "small = Constant<value_float = 0.001>() a = MatMul(x, z) y = Mul(a, small)",
    )
    check(scaled, device, feeds=feeds, **HALF)  # each sum is 102,400, past the largest half
    check(model, device, feeds=feeds | {"x": feeds["x"] / 5}, **HALF)  # a half stops counting fives at 16,384


def test_weights_past_the_range_of_half_stay_fp32(device):
    nodes = "big = Constant<value_float = 1e7>() huge = Mul(Weights, big) y = MatMul(x, huge)"
    check(parse_model("float[8, 16] x, float[16, 8] Weights", nodes), device, **HALF)


def test_values_made_from_integers_keep_their_digits(device):
    nodes = "places = Cast<to = 1>(positions) angles = MatMul(places, rates) y = Sin(angles)"
    feeds = {"positions": np.arange(4091, 4099).reshape(8, 1), "rates": np.ones((1, 8), np.float32)}
    check(parse_model("int64[8, 1] positions, float[1, 8] rates", nodes), device, feeds=feeds, **HALF)


def test_a_norm_of_large_values_with_a_tiny_epsilon_stays_finite(device):
    model = parse_model(
        "float[4, 32] x, float[32, 32] First, float[32, 8] Second",
        """last = Constant<value_ints = [-1]>() epsilon = Constant<value_float = 1e-12>()
        a = MatMul(x, First) squares = Mul(a, a) mean = ReduceMean(squares, last) e = Add(mean, epsilon)
        root = Sqrt(e) n = Div(a, root) y = MatMul(n, Second)""",
    )
    x = make_feeds(model, {})["x"] * np.array([[1000], [1], [0], [300]], np.float32)
    check(model, device, feeds={"x": x}, **HALF)


def test_a_mask_of_the_lowest_float_that_hides_a_whole_row_gives_no_nan(device):
    model = parse_model(
        "float[4, 16] x, float[4, 16] mask, float[16, 16] First, float[16, 8] Second",
        """one = Constant<value_float = 1.0>() lowest = Constant<value_float = -3.4e38>()
        hidden = Sub(one, mask) bias = Mul(hidden, lowest) a = MatMul(x, First) s = Add(a, bias)
        p = Softmax(s) y = MatMul(p, Second)""",
    )
    mask = (np.arange(16) < np.array([[16], [5], [1], [0]])).astype(np.float32)
    check(model, device, feeds=make_feeds(model, {}) | {"mask": mask}, **HALF)
