"""Elementwise operators, activations, reductions, norms and products."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import clinfer
from tests.compiler.ops.models import (
    Fixed,
    Graph,
    assert_all_same,
    assert_like_onnx_runtime,
    floats,
    integers,
    normal,
    run,
    single,
)

LOWEST = np.finfo(np.float32).min
WIDE = np.array([2**53 + 1, -(2**40) - 1, 7, -7, 2**53 + 2, 2**53 + 2])


def require_64_bits(engine):
    if engine is not None and not engine.device.capabilities.has_int64:
        pytest.skip("needs 64-bit integers")


def test_integers_divide_towards_zero_in_all_their_bits(engine):
    require_64_bits(engine)
    assert_like_onnx_runtime(single("Div", WIDE, np.array([3, 2, -2, 2, 1, -5])), engine)


@pytest.mark.parametrize("fmod", [0, 1])
def test_mod_takes_the_sign_that_is_asked_for(engine, fmod):
    left, right = (np.array(items, np.int32) for items in ([7, -7, 7, -7, 6], [3, 3, -3, -3, -3]))
    assert_like_onnx_runtime(single("Mod", left, right, fmod=fmod), engine)


@pytest.mark.parametrize("exponent", [2.0, 3.0, floats(2, 3, 4, -2)], ids=str)
def test_a_negative_base_has_whole_powers(engine, exponent):
    assert_like_onnx_runtime(single("Pow", floats(-2, -0.5, -3, -4), exponent), engine)


def test_integer_powers_are_exact(engine):
    require_64_bits(engine)
    (result,) = run(single("Pow", np.array([3, -1, 2, 0, -1]), np.array([39, 101, -1, 0, -4])), engine)
    assert result.tolist() == [3**39, -1, 0, 1, 1]


@pytest.mark.parametrize(
    "shapes", [((2, 1, 3, 1, 5), (4, 1, 2, 1)), ((1, 3, 1, 2, 1), (2, 1, 4, 1, 3)), ((), (3,))]
)
def test_any_axes_broadcast(engine, shapes):
    assert_like_onnx_runtime(single("Sub", *(normal(*shape) for shape in shapes)), engine)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Gelu", {"approximate": "tanh"}),
        ("Softplus", {}),
        ("Mish", {}),
        ("Sigmoid", {}),
        ("Elu", {}),
        ("Tanh", {}),
    ],
)
def test_activations_stay_finite_far_from_zero(engine, op, attributes):
    x = floats(-1e12, -200, -89, -11, 0, 11, 89, 200, 1e12)
    assert_like_onnx_runtime(single(op, x, **attributes), engine)


@pytest.mark.parametrize("length", [1, 7, 200, 5000])
def test_a_softmax_of_huge_products_picks_the_greatest(device, length):
    graph, x = Graph(), normal(9, length)
    graph.add("Softmax", graph.add("Mul", x, np.float32(1.2345e12)))
    assert_all_same(run(graph, device), [(x == x.max(1, keepdims=True)).astype("f4")], 1e-6)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("queries", [1, 64])
def test_attention_with_a_huge_scale_picks_one_value(device, precision, queries):
    graph, query, key = Graph(), normal(2, queries, 16).round(), normal(2, 16, 128).round()
    query[..., 0], key[:, 0], value = 1, np.arange(128) / 128, normal(2, 128, 16).round()  # no ties
    scores = graph.add("Mul", graph.add("MatMul", query, key), np.float32(1.2345e12))
    graph.add("MatMul", graph.add("Softmax", scores), value)
    session = clinfer.InferenceSession(graph.model(), device=device, precision=precision)
    picked = np.take_along_axis(value, (query @ key).argmax(-1)[..., None], 1)
    assert_all_same(session.run(None, graph.feeds), [picked], 1e-6)


def test_a_product_less_zero_keeps_its_sign(device):
    graph = Graph()
    graph.add("Sub", graph.add("Mul", floats(-1, 1), floats(0, 0)), floats(0, 0))
    assert np.signbit(run(graph, device)[0]).tolist() == [True, False]


def test_softmax_of_the_lowest_floats_is_uniform(engine):
    assert_all_same(run(single("Softmax", np.full((2, 4), LOWEST)), engine), [np.full((2, 4), 0.25, "f4")])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_flattens_only_before_opset_13(engine, op, opset):
    assert_like_onnx_runtime(single(op, normal(2, 3, 4), axis=1, opset=opset), engine)


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("x", [WIDE, np.full(5, -np.inf, np.float32)], ids=["wide", "infinite"])
def test_argmax_breaks_ties_by_position(engine, x, last):
    if x is WIDE:
        require_64_bits(engine)
    ties = np.flatnonzero(x == x.max())
    assert run(single("ArgMax", x, select_last_index=last, keepdims=0), engine)[0] == ties[-last]


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceSum", "ReduceMax"])
def test_no_axes_means_all_or_none(engine, op):
    x, none = normal(2, 3), Fixed(np.zeros(0, np.int64))
    assert_all_same(run(single(op, x, none, noop_with_empty_axes=1), engine), [x])
    assert_like_onnx_runtime(single(op, x, none), engine)


def test_sums_of_the_last_axis_can_be_stacked(engine):
    graph = Graph()
    sums = [graph.add("ReduceSum", normal(3, length), [-1]) for length in (5, 17)]
    graph.add("Concat", *sums, axis=1)
    assert_like_onnx_runtime(graph, engine)


def test_a_norm_keeps_its_precision_beside_a_large_mean(engine):
    x = normal(2, 64) + 3000
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_all_same(run(single("LayerNormalization", x, [1.0] * 64), engine), [expected.astype("f4")], 2e-3)


def test_a_norm_over_channels_may_be_spelled_out(engine):
    graph = Graph()
    x = graph.input(normal(2, 6, 3, 5))
    centred = graph.add("Sub", x, graph.add("ReduceMean", x, [1]))
    variance = graph.add("ReduceMean", graph.add("Pow", centred, 2.0), [1])
    graph.add("Div", centred, graph.add("Sqrt", graph.add("Add", variance, 1e-6)))
    assert_like_onnx_runtime(graph, engine)


@pytest.mark.parametrize(("opset", "scales"), [(18, 2), (21, 6)])
def test_group_norm_scales_groups_or_channels_as_its_opset_says(engine, opset, scales):
    operands = normal(2, 6, 3, 5), Fixed(normal(scales)), Fixed(normal(scales) + 1)
    assert_like_onnx_runtime(single("GroupNormalization", *operands, num_groups=2, opset=opset), engine)


@pytest.mark.parametrize("groups", [1, 2, 4, 6])  # four groups cut through the channels
def test_group_norm_may_be_spelled_as_an_instance_norm(engine, groups):
    graph = Graph()
    grouped = graph.add("Reshape", normal(2, 6, 4, 5) + 3, [0, groups, -1])
    graph.add("InstanceNormalization", grouped, Fixed(normal(groups)), Fixed(normal(groups) + 1))
    assert_like_onnx_runtime(graph, engine)


def test_batch_norm_after_an_activation_stays_after_it(engine):
    graph = Graph()
    x = graph.add("Relu", graph.add("Conv", normal(1, 3, 5, 5), Fixed(normal(4, 3, 3, 3))))
    graph.add("BatchNormalization", x, [-1.0, 2, 3, -4], [1.0, 0, -1, 2], [0.5, 1, -1, 0], [1.0, 2, 3, 4])
    assert_like_onnx_runtime(graph, engine)


@pytest.mark.parametrize(
    "shapes", [((5,), (2, 3, 5, 4)), ((2, 3, 5), (5,)), ((5,), (5,)), ((2, 1, 3, 5), (4, 5, 2))]
)
def test_matmul_broadcasts_vectors_and_batches(engine, shapes):
    assert_like_onnx_runtime(single("MatMul", *(normal(*shape) for shape in shapes)), engine)


def test_matmul_reads_a_transposed_operand(engine):
    graph = Graph()
    graph.add("MatMul", normal(2, 5, 7), graph.add("Transpose", normal(2, 3, 7), perm=[0, 2, 1]))
    assert_like_onnx_runtime(graph, engine)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij->j", [(3, 3, 2)]),
        ("ab,c->ca", [(2, 3), (4,)]),
    ],
)
def test_einsum_matches_numpy(engine, equation, shapes):
    operands = [normal(*shape) for shape in shapes]
    assert_all_same(
        run(single("Einsum", *operands, equation=equation), engine), [np.einsum(equation, *operands)]
    )


def test_determinants_pivot(engine):
    x = normal(3, 4, 4)
    x[0, 0, 0], x[1, :, 1] = 0, 0
    assert_all_same(run(single("Det", x), engine), [np.linalg.det(x)], 1e-4)


@pytest.mark.parametrize("length", [12, 1100])
@pytest.mark.parametrize("inverse", [0, 1])
def test_dft_matches_numpy_whether_direct_or_split(engine, length, inverse):
    x = normal(2, length, 2)
    expected = (np.fft.ifft if inverse else np.fft.fft)(x[..., 0] + 1j * x[..., 1])
    parts = np.stack([expected.real, expected.imag], -1).astype(np.float32)
    assert_all_same(run(single("DFT", x, inverse=inverse), engine), [parts], 1e-4)


NARROW_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


@pytest.mark.parametrize("name", [*NARROW_FLOATS, "float8_e8m0fnu"])
def test_every_code_of_a_narrow_float_decodes(engine, name):
    codes = np.arange(2 ** ml_dtypes.finfo(name).bits, dtype=np.uint8).view(name)
    assert_all_same(run(single("Cast", codes, to=1, opset=24), engine), [codes.astype(np.float32)], 0)


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_narrow_floats_round_to_nearest_even(engine, name):
    exact = np.sort(np.arange(2 ** ml_dtypes.finfo(name).bits, dtype=np.uint8).view(name).astype(np.float32))
    exact = exact[np.isfinite(exact)]
    ties = (exact[1:] + exact[:-1]) / 2
    x = np.concatenate([exact, ties, ties * 1.001, ties * 0.999, floats(1e9, -1e9)])
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    assert_all_same(run(single("Cast", x, to=to, saturate=0, opset=24), engine), [x.astype(name)], 0)


def test_half_precision_has_its_bits(engine):
    bits = integers(0, 0x7C01, 500, dtype=np.uint16) | (integers(0, 2, 500, dtype=np.uint16) << 15)
    assert_all_same(run(single("BitCast", bits, to=10, opset=26), engine), [bits.view(np.float16)], 0)
    assert_all_same(run(single("BitCast", bits.view(np.float16), to=4, opset=26), engine), [bits], 0)
