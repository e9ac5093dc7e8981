import numpy as np
import pytest

import clinfer
from tests.compiler.ops.models import (
    MICROSOFT,
    Fixed,
    Graph,
    assert_all_same,
    assert_like_onnx_runtime,
    assert_like_onnx_runtime_with_one_plan,
    integers,
    normal,
    on_onnx_runtime,
    run,
    single,
)


def codes(*shape, dtype=np.uint8):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


def zero(number, dtype=np.uint8):
    return Fixed(np.array(number, dtype))


def assert_within_one_step(graph, engine):
    """Engines may round a tie either way."""
    (actual,), (expected,) = run(graph, engine), on_onnx_runtime(graph.model(), graph.feeds)
    assert actual.dtype == expected.dtype and len(np.unique(expected)) > 3
    assert abs(actual.astype(int) - expected).max() <= 1 and (actual == expected).mean() > 0.9


@pytest.mark.parametrize("depth", [40, 1500, 6000])
def test_integer_products_are_exact_past_what_floats_hold(engine, depth):
    left, right = (integers(250, 256, *shape, dtype=np.uint8) for shape in ((3, depth), (depth, 5)))
    (result,) = run(single("MatMulInteger", left, Fixed(right), zero(1), zero([0, 1, 2, 0, 1])), engine)
    assert_all_same([result], [((left - np.int32(1)) @ (right - np.array([0, 1, 2, 0, 1]))).astype(np.int32)])


def test_an_integer_conv_pads_with_its_zero_point(engine):
    graph = single(
        "ConvInteger", codes(1, 4, 5, 5), Fixed(codes(6, 2, 3, 3)), zero(120), zero(7), group=2, pads=[1] * 4
    )
    assert_like_onnx_runtime(graph, engine)


def test_a_quantised_conv_has_a_scale_for_each_filter(engine):
    weights = Fixed(codes(3, 4, 3, 3, dtype=np.int8) // 2), [0.01, 0.02, 0.005], zero([0] * 3, np.int8)
    bias = Fixed(integers(-999, 999, 3, dtype=np.int32))
    assert_within_one_step(
        single("QLinearConv", codes(1, 4, 6, 6), 0.02, zero(128), *weights, 0.1, zero(100), bias), engine
    )


def test_quantising_and_back_matches(engine):
    graph = Graph()
    parameters = [0.01, 0.1, 0.02], zero([-3, 0, 9], np.int8)
    graph.add("DequantizeLinear", graph.add("QuantizeLinear", normal(2, 3, 9), *parameters), *parameters)
    assert_like_onnx_runtime(graph, engine)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.3}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2]}),
    ],
)
def test_quantised_unary_operators_match(engine, op, attributes):
    operands = codes(2, 4, 5, 6), 0.03, zero(128), 0.013, zero(100)
    assert_within_one_step(single(op, *operands, domain=MICROSOFT, **attributes), engine)


@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_quantised_binary_operators_match(engine, op):
    operands = codes(4, 9), 0.031, zero(128), codes(9), 0.017, zero(90), 0.043, zero(100)
    assert_within_one_step(single(op, *operands, domain=MICROSOFT), engine)


def test_quantised_concat_and_gemm_match(engine):
    parts = codes(2, 9), 0.031, zero(128), codes(3, 9), 0.017, zero(90)
    assert_within_one_step(single("QLinearConcat", 0.043, zero(99), *parts, axis=0, domain=MICROSOFT), engine)
    bias = Fixed(integers(-999, 999, 3, dtype=np.int32))
    assert_like_onnx_runtime(single("QGemm", *parts, bias, transB=1, alpha=0.5, domain=MICROSOFT), engine)


def test_dynamic_products_match(engine):
    operands = (
        normal(2, 3, 20),
        Fixed(codes(20, 4)),
        [0.01, 0.02, 0.03, 0.01],
        zero([128] * 4),
        Fixed(normal(4)),
    )
    assert_like_onnx_runtime(single("DynamicQuantizeMatMul", *operands, domain=MICROSOFT), engine, 1e-4)


def n_bits(depth, width, bits=4, zeros=None, rows=3):
    blocks = -(-depth // 32)
    packed, scales = codes(width, blocks, 4 * bits), normal(width * blocks) / 2**bits
    points = {
        None: None,
        "packed": Fixed(codes(width * -(-blocks * bits // 8))),
        "float": Fixed(normal(width * blocks)),
    }
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": 32}
    return single(
        "MatMulNBits",
        normal(2, rows, depth),
        Fixed(packed),
        Fixed(scales),
        points[zeros],
        domain=MICROSOFT,
        **sizes,
    )


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, None)]
)
@pytest.mark.parametrize("rows", [1, 3])
def test_packed_weights_unpack_with_a_ragged_last_block(engine, bits, zeros, rows):
    assert_like_onnx_runtime(n_bits(80, 70, bits, zeros, rows), engine, 1e-4)


def test_packed_weights_are_widened_only_for_many_rows(device):
    model = n_bits(256, 512, zeros="packed").model()
    for size, name in zip(model.graph.input[0].type.tensor_type.shape.dim, "ab", strict=False):
        size.dim_param = name
    feeds = [{"in0": normal(*rows, 256)} for rows in [(1, 1), (2, 2), (1, 5), (3, 7), (1, 2)]]
    few = assert_like_onnx_runtime_with_one_plan(model, feeds[:2], device, 1e-4)
    assert few.stats.device_bytes < 256 * 512 * 2
    assert_like_onnx_runtime_with_one_plan(model, feeds, device, 1e-4)


@pytest.mark.parametrize("with_zeros", [False, True])
def test_rows_are_gathered_from_a_packed_table(engine, with_zeros):
    zeros = Fixed(codes(10, 1)) if with_zeros else None
    operands = Fixed(codes(10, 16)), integers(-10, 10, 2, 3), Fixed(normal(10, 2)), zeros
    assert_like_onnx_runtime(
        single("GatherBlockQuantized", *operands, block_size=16, domain=MICROSOFT), engine
    )


def test_weights_stay_small_in_device_memory(device):
    layers, width = 16, 512
    graph = Graph()
    x = graph.input(normal(8, width))
    for layer in range(layers):
        packed = Fixed(np.roll(codes(width, width // 32, 16), layer))
        sizes = {"K": width, "N": width, "bits": 4, "block_size": 32}
        x = graph.add(
            "MatMulNBits", x, packed, Fixed(normal(width * width // 32) / 100), domain=MICROSOFT, **sizes
        )
    session = clinfer.InferenceSession(graph.model(), device=device, fallback="error")
    assert_all_same(session.run(None, graph.feeds), on_onnx_runtime(graph.model(), graph.feeds), 1e-3)
    assert session.stats.device_bytes < layers * width * width * 4 / 3


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_bitsandbytes_weights_unpack(engine, kind):
    sizes = {"K": 23, "N": 5, "block_size": 16, "quant_type": kind}
    operands = normal(3, 23), Fixed(codes(58)), Fixed(normal(8))
    assert_like_onnx_runtime(single("MatMulBnb4", *operands, domain=MICROSOFT, **sizes), engine)


def test_quantised_where_matches(engine):
    operands = normal(9) > 0, codes(4, 9), 0.031, zero(128), codes(9), 0.017, zero(90), 0.043, zero(100)
    assert_within_one_step(single("QLinearWhere", *operands, domain=MICROSOFT), engine)


@pytest.mark.parametrize("taps", [9, 258, 259, 601])
def test_a_depthwise_sum_of_extreme_bytes_is_exact(engine, taps):
    x, weights = np.full((1, 16, taps + 2), 255, np.uint8), np.full((16, 1, taps), 255, np.uint8)
    (y,) = run(single("ConvInteger", x, Fixed(weights), group=16), engine)
    assert y.tolist() == [[[taps * 255 * 255] * 3] * 16]


def test_a_float_past_an_integers_range_stops_at_its_end(cpu_device):
    x = np.tile(np.float32([-np.inf, -3e9, -(2.0**31), -1.9, 2**31 - 128, 2**31, np.inf, np.nan]), 5)
    (y,) = run(single("Cast", x, to=6), cpu_device)
    low, high = -(2**31), 2**31 - 1
    assert y.tolist() == [low, low, low, -1, 2**31 - 128, high, high, 0] * 5
