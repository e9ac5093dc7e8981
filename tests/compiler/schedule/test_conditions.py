"""Each rewrite, at the numbers for which it doesn't hold."""

import numpy as np
import onnx
import pytest

from clinfer import InferenceSession
from clinfer.runtime.plan import launches_in
from clinfer.tools.workbench import launched_choices
from tests.small_models import assert_close, check, normal, parse_model, reference, with_constants


def assert_same(model, device, feeds, *, rtol=1e-4, atol=1e-4, **options):
    """Element by element, with NaN and infinities in the same places."""
    session = InferenceSession(model, device=device, fallback="error", **options)
    np.testing.assert_allclose(session.run(None, feeds)[0], reference(model, feeds)[0], rtol=rtol, atol=atol)
    return session


@pytest.mark.parametrize("operator", ["Mul", "Div"])
@pytest.mark.parametrize("factor", [0, np.inf, 1e-38, 1e30])
def test_an_extreme_scale_is_not_folded_into_the_weights(cpu_device, operator, factor):
    scales = np.float32([1, 2, factor, 3])
    nodes = f"p = MatMul(x, w) b = Add(p, c) y = {operator}(b, k)"
    model = with_constants("float[3, 8] x", nodes, w=normal(8, 4) * 1e10, c=normal(4) * 1e-10, k=scales)
    assert_same(model, cpu_device, {"x": normal(3, 8) * 1e-20}, atol=1e-40)


@pytest.mark.parametrize(("size", "factor"), [(1e3, 1e-6), (1e-3, 1e5)])
def test_a_scale_that_halves_cannot_hold_stays_apart(device, size, factor):
    model = with_constants(
        "float[4, 32] x", "p = MatMul(x, w) y = Mul(p, k)", w=normal(32, 32), k=np.float32(factor)
    )
    check(model, device, feeds={"x": normal(4, 32) * size}, tolerance=3e-3, precision="fp16")


@pytest.mark.parametrize("nodes", ["p = MatMul(x, tiny)", "a = MatMul(x, w) r = Relu(a) p = Mul(r, k)"])
def test_tiny_values_are_not_stored_as_halves(device, nodes):
    weights = normal(32, 32)
    model = with_constants(
        "float[4, 32] x", f"{nodes} y = MatMul(p, w)", w=weights, tiny=weights * 1e-8, k=np.float32(1e-8)
    )
    check(model, device, tolerance=3e-3, precision="fp16")


@pytest.mark.parametrize(
    ("shape", "weights", "node"),
    [
        ((5, 96), (96, 40), "MatMulInteger(x, w)"),
        ((5, 1536), (1536, 40), "MatMulInteger(x, w)"),
        ((1, 16, 9, 9), (16, 16, 3, 3), "ConvInteger(x, w)"),
        ((1, 16, 9, 9), (16, 1, 3, 3), "ConvInteger<group = 16>(x, w)"),
    ],
)
def test_integer_sums_are_exact_in_fp16(device, shape, weights, node):
    random = np.random.default_rng(0)
    model = with_constants(
        f"uint8{list(shape)} x", f"y = {node}", w=random.integers(0, 256, weights, np.uint8)
    )
    check(model, device, feeds={"x": random.integers(0, 256, shape, np.uint8)}, tolerance=0, precision="fp16")


@pytest.mark.parametrize("bias", [0, 3e-39])
@pytest.mark.parametrize("weight", [0, 1e-39])
def test_a_column_of_subnormals_keeps_its_worth(cpu_device, weight, bias):
    weights, biases = np.ones((64, 8), np.float32), np.ones(8, np.float32)
    weights[:, 0], biases[0] = weight, bias
    model = with_constants("float[2, 64] x", "p = MatMul(x, w) y = Add(p, b)", w=weights, b=biases)
    assert_same(model, cpu_device, {"x": np.ones((2, 64), np.float32)}, atol=0)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -3e38, -1e9, -9999])
def test_in_winograd_a_pixel_stays_within_its_reach(cpu_device, odd):
    model = parse_model(
        "float[1, 32, 26, 25] x, float[40, 32, 3, 3] W", "y = Conv<pads = [1, 1, 1, 1]>(x, W)"
    )
    x = normal(1, 32, 26, 25)
    for row, column in [(0, 0), (7, 12), (14, 3), (25, 24), (20, 17)]:
        x[0, 5, row, column] = odd
    session = assert_same(model, cpu_device, {"x": x}, atol=2e-5)
    assert "cpu-winograd" in "".join(launched_choices(session._engine))


@pytest.mark.parametrize(
    ("taps", "geometry"),
    [
        (3, "strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 0]"),
        (2, "strides = [3, 2], dilations = [2, 2]"),
        (4, "strides = [2, 2], pads = [1, 1, 1, 1]"),
        (1, "strides = [2, 1]"),
    ],
)
def test_in_a_transposed_convolution_a_nan_stays_within_its_reach(device, taps, geometry):
    model = parse_model(
        f"float[2, 8, 5, 6] x, float[8, 3, {taps}, {taps}] W", f"y = ConvTranspose<{geometry}>(x, W)"
    )
    x = normal(2, 8, 5, 6)
    x[1, 2, 2, 3] = np.nan
    assert_same(model, device, {"x": x})


ATTENTION = "float[2, 5, 16] q, float[2, 16, n] k, float[2, n, 16] v, float[5, n] mask"
SCORES = "s = MatMul(q, k) m = Add(s, mask) p = Softmax(m)"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("guard", ["g = Identity(p)", "bad = IsNaN(p) g = Where(bad, zero, p)"])
def test_fused_attention_has_nans_just_where_the_model_has(device, guard, precision):
    model = with_constants(ATTENTION, f"{SCORES} {guard} y = MatMul(g, v)", zero=np.float32(0))
    mask = np.zeros((5, 7), np.float32)
    mask[1], mask[2, 3], mask[3, 0], mask[4, :5] = -np.inf, np.nan, np.inf, -np.inf
    feeds = {"q": normal(2, 5, 16), "k": normal(2, 16, 7) / 4, "v": normal(2, 7, 16), "mask": mask}
    feeds["v"][1, 2, 3], feeds["v"][0, -1, 5] = np.nan, np.inf
    session = assert_same(
        model, device, feeds, atol=1e-4 if precision == "fp32" else 1e-2, precision=precision
    )
    launches = launches_in(session._engine.loader.loaded()[0].executor.plan)
    assert any(launch.kind == "attention" for launch in launches)
    no_keys = feeds | {"k": normal(2, 16, 0), "v": normal(2, 0, 16), "mask": normal(5, 0)}
    assert_close(session.run(None, no_keys), [np.zeros((2, 5, 16), np.float32)])


def test_scales_that_keep_a_query_and_a_key_in_range_stay_with_them(device):
    nodes = "a = Mul(q, c) b = Mul(k, c) s = MatMul(a, b) p = Softmax(s) y = MatMul(p, v)"
    model = with_constants(
        "float[2, 5, 16] q, float[2, 16, 7] k, float[2, 7, 16] v", nodes, c=np.float32(1e-25)
    )
    assert_same(
        model, device, {"q": normal(2, 5, 16) * 1e25, "k": normal(2, 16, 7) * 1e25, "v": normal(2, 7, 16)}
    )


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul(x, faint) a = Abs(p) y = Log(a)",
        "p = MatMul(x, faint) a = Abs(p) y = MatMul(a, strong)",
        "a = MatMul(x, w) b = MatMul(x, strong) c = MatMul(x, tiny) "
        "n = LpNormalization(c) y = Sum(a, n) z = Neg(b)",
    ],
)
@pytest.mark.parametrize(("precision", "size"), [("fp16", 1e-8), ("fp32", 1e-38)])
def test_a_faint_column_that_would_show_keeps_its_worth(device, nodes, precision, size):
    if precision == "fp32" and "LpNorm" in nodes:
        size = 1e-15  # its squares must not underflow
    weights = np.abs(normal(16, 16)) / 4
    faint, strong = weights.copy(), weights.copy()
    faint[:, 0] *= size
    strong[0] /= size * 100
    model = with_constants(
        "float[3, 16] x", nodes, w=weights, faint=faint, strong=strong, tiny=weights * size
    )
    model.graph.output.extend(onnx.ValueInfoProto(name="z") for node in model.graph.node if node.name == "z")
    assert_same(
        model,
        device,
        {"x": np.abs(normal(3, 16)) * 1e-3 ** ("z =" in nodes)},
        rtol=2e-3,
        atol=0,
        precision=precision,
    )


def test_a_scale_is_not_spread_over_a_shift_that_cancels(cpu_device):
    nodes = "p = MatMul(x, w) s = Sub(p, c) y = Div(s, k)"
    model = with_constants(
        "float[2, 2] x", nodes, w=np.eye(2, dtype=np.float32), c=np.float32(1e7), k=np.float32(3)
    )
    assert_same(model, cpu_device, {"x": np.float32([[1, 2], [4, 5]]) + np.float32(1e7)})


def test_ids_that_travel_beside_features_are_not_rounded(device):
    nodes = (
        "p = MatMul(x, w) c = Concat<axis = 1>(p, ids) m = MatMul(c, v) s = Slice(c, first, end, one) "
        "i = Cast<to = 7>(s) f = Cast<to = 1>(i) z = Mul(m, zero) y = Add(f, z)"
    )
    places = {"first": np.int64([7]), "end": np.int64([8]), "one": np.int64([1]), "zero": np.float32(0)}
    model = with_constants(
        "float[2, 8] x, float[2, 1] ids", nodes, w=normal(8, 7), v=normal(8, 8) / 99, **places
    )
    assert_same(
        model, device, {"x": normal(2, 8), "ids": np.float32([[30001], [4099]])}, rtol=0, precision="fp16"
    )
