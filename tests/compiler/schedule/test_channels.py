import numpy as np
import pytest

from clinfer import InferenceSession
from tests.small_models import GPU, check, launches_of, make_feeds, parse_model, plan, reference

WEIGHTS = "float[1, 16, 9, 7] x, float[22, 16, 1, 1] Up, float[22] Bias, float[22, 1, 3, 3] Filters"
UNITS = {
    "plain": "b = Relu(a) y = Conv(b, Down)",
    "gated": "gate = Sigmoid(a) b = Mul(a, gate) y = Conv(b, Down)",
    "depthwise": "b = Relu(a) c = Conv<group = 22, pads = [1, 1, 1, 1]>(b, Filters, Bias) y = Conv(c, Down)",
    "with no value at 0": "b = Abs(a) c = Div(b, b) d = Mul(c, a) y = Conv(d, Down)",
    "padded": "b = Relu(a) y = Conv<pads = [1, 1, 1, 1]>(b, Wide)",
}


def unit(nodes):
    weights = f"{WEIGHTS}, float[16, 22, 1, 1] Down, float[16, 22, 3, 3] Wide"
    return parse_model(weights, f"a = Conv(x, Up, Bias) {nodes}")


@pytest.mark.parametrize("name", UNITS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 4e-3)])
def test_spare_channels_change_no_result(device, name, precision, tolerance):
    check(unit(UNITS[name]), device, precision=precision, tolerance=tolerance)


@pytest.mark.parametrize("name", UNITS)
def test_channels_that_fill_no_vector_cost_no_copy(name):
    _, *later = launches_of(plan(unit(UNITS[name]), GPU, precision="fp16"))
    assert all(launch.nodes for launch in later)


def test_a_layer_that_others_read_too_is_not_made_twice():
    model = unit("b = Relu(a) c = Conv(b, Down) y = Concat<axis = 1>(b, c)")
    assert sum("a" in launch.nodes for launch in launches_of(plan(model, GPU, precision="fp16"))) == 1


def test_an_infinity_in_the_last_channel_stays_one(device):
    model = unit("b = Exp(a) y = Conv(b, Down)")
    bias = next(item for item in model.graph.initializer if item.name == "Bias")
    bias.raw_data = np.array([0] * 21 + [1000], np.float32).tobytes()
    feeds = make_feeds(model, {})
    (wanted,) = reference(model, feeds)
    assert np.isinf(wanted).all()
    np.testing.assert_array_equal(InferenceSession(model, device=device).run(None, feeds)[0], wanted)


def test_groups_of_fewer_channels_than_a_vector_cost_no_copy(device):
    model = parse_model(
        "float[1, 16, 9, 7] x, float[32, 16, 1, 1] Up, float[32, 4, 3, 3] Filters, float[16, 32, 1, 1] Down",
        "a = Conv(x, Up) b = Conv<group = 8, pads = [1, 1, 1, 1]>(a, Filters) y = Conv(b, Down)",
    )
    check(model, device, precision="fp16", tolerance=4e-3)
    assert [launch.nodes for launch in launches_of(plan(model, GPU, precision="fp16"))][1:4] == [
        ("a",),
        ("b",),
        ("y",),
    ]


@pytest.mark.parametrize("step", ["Identity(c)", "Tanh(c)", "Abs(c)", "Clip(c, low, high)", "Pad(c, pads)"])
def test_faint_values_keep_their_digits_on_the_way_to_a_product(device, step):
    numbers = "k = Constant<value_float = 1e-7>() low = Constant<value_float = -1.0>() high = Neg(low)"
    pads = "pads = Constant<value_ints = [0, 0, 1, 0, 0, 0, 0, 1]>()"
    model = unit(f"{numbers} {pads} c = Mul(a, k) b = {step} y = Conv(b, Down)")
    check(model, device, precision="fp16", tolerance=4e-3)
