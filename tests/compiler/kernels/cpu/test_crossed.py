from dataclasses import replace

import numpy as np
import onnx
import pytest

from clinfer import InferenceSession
from clinfer.engine.session import WarmSession
from clinfer.tools.inspection import inspect_session
from tests.small_models import assert_close, make_feeds, parse_model, reference

ROWS, DEPTH, COLUMNS = 70, 768, 256


@pytest.fixture(scope="module")
def crossing(cpu_device):
    record = replace(cpu_device.capabilities, adds_apart=True, vector_width=16, vector_registers=32)
    return replace(cpu_device, capabilities=replace(record, compute_units=2, cache_bytes=1 << 20))


def is_crossed(session, feeds):
    return any(kernel.name == "crossed" for kernel in inspect_session(session, feeds, repeats=1).kernels)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def product(device, x, weights, *, crossed=True):
    model = parse_model(f"float[{ROWS}, {DEPTH}] x, float[{DEPTH}, {COLUMNS}] W", "y = MatMul(x, W)")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(weights), "W"))
    session, feeds = WarmSession(model, device=device), {"x": np.float32(x)}
    assert is_crossed(session, feeds) == crossed
    return session.run(None, feeds)[0]


def worst_error(result, x, weights):
    """Beside the size of each result's own terms, as a plain sum's is."""
    x, weights = np.float64(np.float32(x)), np.float64(np.float32(weights))
    return (np.abs(result - x @ weights) / np.sqrt(x**2 @ weights**2)).max()


LAYERS = {
    "one block": ("float[101, 384] x, float[384, 192] W, float[192] B", "a = Gemm(x, W, B) y = Gelu(a)"),
    "three vectors": ("float[2, 49, 1024] x, float[1024, 288] W", "y = MatMul(x, W)"),
    "two vectors": (
        "float[130, 320] x, float[320, 160] W, float[130, 160] r",
        "a = MatMul(x, W) y = Add(a, r)",
    ),
    "padded taps": (
        "float[2, 128, 13, 15] x, float[128, 128, 3, 3] W",
        "r = Relu(x) y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(r, W)",
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_crossed_and_right(crossing, name):
    model = parse_model(*LAYERS[name])
    session, feeds = WarmSession(model, device=crossing), make_feeds(model, {})
    assert is_crossed(session, feeds)
    assert_close(session.run(None, feeds), reference(model, feeds), 2e-6)


@pytest.mark.usefixtures("own_cache")
def test_open_rows_are_right_before_and_after_the_fastest_kernels(crossing):
    widths = [128, 256, 384, 192, 320, 128, 512]
    weights = ", ".join(f"float[{widths[n]}, {widths[n + 1]}] W{n}" for n in range(6))
    body = " ".join(f"x{n + 1} = MatMul(x{n}, W{n})" for n in range(6))
    model = parse_model(f"float[n, 128] x0, {weights}", f"{body} y = Relu(x6)")
    session = InferenceSession(model, device=crossing)
    for _ in range(2):
        for rows in (1, 0, 2, 49, 50, 199, 200, 1031):
            feeds = make_feeds(model, {"n": rows})
            assert_close(session.run(None, feeds), reference(model, feeds), 5e-6)
        session.warm_up()
    assert is_crossed(session, feeds)


def scales(count, decades):
    return 10 ** np.random.default_rng(count).uniform(-decades, decades, count)


X, WEIGHTS = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
LARGE = np.arange(DEPTH) % 5 == 0
OPERANDS = {
    "rows of every size": (X * scales(ROWS, 30)[:, None], WEIGHTS),
    "columns of every size": (X, WEIGHTS * scales(COLUMNS, 7)),
    "inputs far from zero": (X + 30, WEIGHTS),
    "large inputs on small weights": (
        X * np.where(LARGE, 1e3, 1),
        WEIGHTS * np.where(LARGE, 1e-3, 1)[:, None],
    ),
    "large inputs that one column ignores": (
        X * np.where(LARGE, 1e7, 1),
        np.where(LARGE[:, None] & (np.arange(COLUMNS) == 77), 0, WEIGHTS),
    ),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_operands_of_unlike_sizes_keep_their_digits(crossing, name):
    assert worst_error(product(crossing, *OPERANDS[name]), *OPERANDS[name]) < 1e-5


def test_zeros_infinities_and_nans_come_out_as_from_a_plain_sum(crossing):
    x, weights = X.copy(), WEIGHTS.copy()
    x[3], x[4, 5], x[6, 700], x[8, 1:], weights[0, 9] = 0, np.inf, np.nan, 0, 0
    result = product(crossing, x, weights)
    assert not result[3].any() and result[8, 9] == 0
    assert np.array_equal(result[4], np.inf * np.sign(weights[5])) and np.isnan(result[6]).all()
    assert np.array_equal(result[10:], product(crossing, X, weights)[10:])


@pytest.mark.parametrize(
    "weights", [np.rint(WEIGHTS * 20), np.eye(DEPTH, COLUMNS) / 3], ids=["whole", "sparse"]
)
def test_weights_whose_sums_are_exact_are_left_alone(crossing, weights):
    x = np.rint(X * 100)
    assert np.array_equal(product(crossing, x, weights, crossed=False), np.float32(x @ np.float32(weights)))
