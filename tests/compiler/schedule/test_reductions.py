"""Long reductions are shared among many work-groups."""

import pytest

from clinfer import InferenceSession
from tests.small_models import (
    GPU,
    assert_close,
    check,
    launches_of,
    make_feeds,
    parse_model,
    plan,
    reference,
    sizes_of,
)

NORMALISED = "a = Conv(x, Filters) y = InstanceNormalization(a, Scale, Bias)"


def model_of(image):
    taps = ", 1" * len(image.split())
    inputs = f"float[1, 4, {image}] x, float[32, 4{taps}] Filters, float[32] Scale, float[32] Bias"
    return parse_model(inputs, NORMALISED)


@pytest.mark.parametrize(("image", "sides"), [("96, 80", (96, 80)), ("h, w", (96, 80)), ("9000", (9000,))])
def test_no_work_group_sweeps_a_whole_image(image, sides):
    compiled, shape = plan(model_of(image), GPU), (1, 4, *sides)
    values = sizes_of(compiled, shape)
    for launch in launches_of(compiled, shape):
        assert values[launch.bytes] * launch.work_group / values[launch.work_items] < 256 << 10


@pytest.mark.parametrize("image", ["67, 63", "5, 1000", "4099"])
def test_the_shares_add_up(device, image):
    check(model_of(image), device)


def test_the_shares_of_an_image_of_open_size_add_up(device):
    model = model_of("h, w")
    for height, width in [(1, 2), (7, 5), (70, 61)]:
        check(model, device, feeds=make_feeds(model, {"h": height, "w": width}))


def test_a_norm_along_the_channels_stays_one_launch():
    model = parse_model("float[3, 8] x, float[8, 8192] Weights", "a = MatMul(x, Weights) y = Softmax(a)")
    assert [launch.name for launch in launches_of(plan(model, GPU))] == ["product", "reduce"]


@pytest.mark.parametrize(
    ("side", "groups", "launches"), [("5", 4, 3), ("9", 4, 2), ("60", 4, 3), ("side", 24, 3)]
)
def test_a_group_norm_reads_its_input_once_for_its_statistics(device, side, groups, launches):
    def moved_by(offset):
        return parse_model(
            f"float[2, 3, {side}, {side}] x, float[24, 3, 1, 1] W, float[24] Scale, float[24] Bias",
            f"""far = Constant<value_float = {offset}>() near = Conv(x, W) moved = Add(near, far)
            y = GroupNormalization<num_groups = {groups}>(moved, Scale, Bias)""",
        )

    # An offset changes nothing, unless the variance is taken from the mean of the squares.
    model = moved_by(100.0)
    feeds = make_feeds(model, {"side": 19})
    assert_close(
        InferenceSession(model, device=device).run(None, feeds), reference(moved_by(0.0), feeds), 1e-4
    )
    used = launches_of(plan(model, GPU), feeds["x"].shape)
    assert sum("y" in launch.nodes for launch in used) == launches


def test_a_window_s_mean_and_variance_may_share_a_kernel(device):
    pool = "AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>"
    model = parse_model(
        "float[2, 16, 20, 24] x",
        f"""mean = {pool}(x) squares = Mul(x, x) power = {pool}(squares)
        bias = Mul(mean, mean) y = Sub(power, bias)""",
    )
    check(model, device)
