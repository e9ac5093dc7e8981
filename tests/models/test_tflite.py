"""TensorFlow Lite models, with LiteRT as the judge."""

import sys

import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers

import clinfer
from clinfer import ClinferError
from clinfer.models.tflite.builder import RULES
from clinfer.models.tflite.convert import convert
from tests.models.flatbuffer import Network, schema

RANDOM = np.random.default_rng(0)
SAME, VALID, RELU6 = 0, 1, 3
DETECTION = "TFLite_Detection_PostProcess"
NMS = "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"


@pytest.fixture(autouse=True)
def same_numbers_whichever_tests_ran_before():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min + 1, limits.max, shape, dtype)


def scalar(number):
    return np.array(number, np.int32)


def real(number):
    return np.array(number, np.float32)


def case(name, *inputs, **fields):
    """`...` stands for the image, of shape (2, 6, 8, 4)."""
    return name, inputs or (...,), fields


def strides(height, width, **others):
    return {"strideH": height, "strideW": width, **others}


def pool(**others):
    return {"options": "Pool2D", "filterHeight": 3, "filterWidth": 2, **strides(2, 3), **others}


UNARY = "ABS CEIL COS ELU EXP FLOOR LOG NEG RELU ROUND SIGN SIN SQRT RSQRT SQUARE TANH LOGISTIC HARD_SWISH"
CASES = {
    "elementwise": [
        *(case(name) for name in [*UNARY.split(), "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"]),
        case("LEAKY_RELU", options="LeakyRelu", alpha=0.1),
        *(case("GELU", options="Gelu", approximate=approximate) for approximate in (False, True)),
        case("CAST", dtype=np.int32),
    ],
    "binary": [
        *(case(name, ..., normal(8, 1), options=name.title()) for name in ("ADD", "SUB", "MUL", "DIV")),
        case("SUB", normal(4), ..., options="Sub", fusedActivationFunction=RELU6),
        *(case(name, ..., normal(4)) for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")),
        case("POW", ..., np.array(2, np.float32)),
        case("PRELU", ..., normal(1, 1, 4)),
        *(
            case(name, ..., normal(4), dtype=bool)
            for name in ("EQUAL", "NOT_EQUAL", "GREATER", "LESS", "GREATER_EQUAL", "LESS_EQUAL")
        ),
        case("SELECT_V2", normal(8, 4) > 0, ..., normal(4)),
        case("SELECT", np.array([True, False]), ..., normal(2, 6, 8, 4)),
        *(case(name, ..., normal(4)) for name in ("FLOOR_DIV", "FLOOR_MOD")),
        *(case(name, [7, -7, 7, -7], [2, 2, -2, -2], dtype=np.int32) for name in ("FLOOR_DIV", "FLOOR_MOD")),
        *(case(name, normal(8) > 0, normal(8) > 0, dtype=bool) for name in ("LOGICAL_AND", "LOGICAL_OR")),
        case("LOGICAL_NOT", normal(8) > 0, dtype=bool),
        case("ATAN2", ..., normal(2, 6, 8, 4).round() + 0),
        case("ADD_N", ..., ..., normal(2, 6, 8, 4)),
    ],
    "reductions": [
        *(
            case(name, ..., axes, options="Reducer", keepDims=keep)
            for name, axes, keep in [
                ("MEAN", [1, 2], False),
                ("MEAN", [-1], True),
                ("SUM", [1], False),
                ("REDUCE_MAX", [0, 3], True),
                ("REDUCE_MIN", [2, 1, 0], False),
                ("REDUCE_PROD", [0], False),
            ]
        ),
        *(
            case(name, normal(9, 2) > 0, [1], options="Reducer", dtype=bool)
            for name in ("REDUCE_ANY", "REDUCE_ALL")
        ),
        case("ARG_MAX", ..., scalar(3), options="ArgMax", outputType=schema.TensorType.INT64, dtype=np.int64),
        case("ARG_MIN", ..., scalar(1), options="ArgMin", outputType=schema.TensorType.INT32, dtype=np.int32),
        case("SOFTMAX", options="Softmax", beta=0.5),
        case("LOG_SOFTMAX"),
        case("TOPK_V2", ..., scalar(2), outputs=2, dtype=(np.float32, np.int32)),
        case("L2_NORMALIZATION", options="L2Norm"),
        case("CUMSUM", ..., scalar(2), options="Cumsum", exclusive=True, reverse=True),
        case(
            "LOCAL_RESPONSE_NORMALIZATION",
            options="LocalResponseNormalization",
            radius=1,
            bias=2,
            alpha=0.3,
            beta=0.75,
        ),
    ],
    "products": [
        case("FULLY_CONNECTED", ..., normal(5, 192), normal(5), options="FullyConnected"),
        case("FULLY_CONNECTED", ..., normal(5, 4), -1, options="FullyConnected", keepNumDims=True),
        case("BATCH_MATMUL", ..., normal(6, 3, 4), options="BatchMatMul", adjY=True),
        case("BATCH_MATMUL", ..., ..., options="BatchMatMul", adjX=True),
    ],
    "convolutions": [
        case(
            "CONV_3D",
            normal(1, 4, 5, 6, 2),
            normal(2, 3, 2, 2, 3),
            normal(3),
            options="Conv3D",
            **strides(2, 1, strideD=2),
        ),
        case("CONV_2D", ..., normal(5, 3, 2, 4), normal(5), options="Conv2D", **strides(2, 3)),
        case("CONV_2D", ..., normal(6, 2, 3, 2), normal(6), options="Conv2D", **strides(1, 1, padding=VALID)),
        case(
            "CONV_2D",
            ...,
            normal(5, 3, 3, 4),
            normal(5),
            options="Conv2D",
            **strides(1, 2, dilationHFactor=2),
        ),
        case(
            "DEPTHWISE_CONV_2D",
            ...,
            normal(1, 3, 3, 8),
            normal(8),
            options="DepthwiseConv2D",
            **strides(2, 2, depthMultiplier=2, fusedActivationFunction=RELU6),
        ),
        *(
            case(
                "TRANSPOSE_CONV",
                [2, *size, 3],
                normal(3, *kernel, 4),
                ...,
                normal(3),
                options="TransposeConv",
                **strides(2, 2, padding=padding),
            )
            for size, kernel, padding in [
                ((12, 16), (3, 4), SAME),
                ((11, 15), (3, 4), SAME),
                ((13, 16), (3, 1), VALID),
            ]
        ),
    ],
    "resampling": [
        *(
            case(name, **pool(padding=padding))
            for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
            for padding in (SAME, VALID)
        ),
        case("L2_POOL_2D", **pool(padding=SAME)),
        *(
            case(name, ..., size, options=options, alignCorners=corners, halfPixelCenters=centres)
            for name, options in [
                ("RESIZE_BILINEAR", "ResizeBilinear"),
                ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
            ]
            for corners, centres, size in [
                (False, False, [9, 5]),
                (True, False, [11, 5]),
                (False, True, [12, 4]),
            ]
        ),
        case("DEPTH_TO_SPACE", options="DepthToSpace", blockSize=2),
        case("SPACE_TO_DEPTH", options="SpaceToDepth", blockSize=2),
        case("SPACE_TO_BATCH_ND", ..., [2, 3], [[1, 1], [0, 1]]),
        case("BATCH_TO_SPACE_ND", ..., [1, 2], [[1, 0], [2, 1]]),
        case("SPACE_TO_BATCH_ND", normal(2, 7, 3), [4], [[1, 0]]),
        case("BATCH_TO_SPACE_ND", normal(6, 2, 3), [3], [[0, 1]]),
    ],
    "views": [
        case("SHAPE", options="Shape", outType=schema.TensorType.INT32, dtype=np.int32),
        case("RESHAPE", ..., [2, -1, 3]),
        case("RESHAPE", options="Reshape", newShape=[12, 32]),
        case("EXPAND_DIMS", ..., scalar(-2)),
        case("SQUEEZE", options="Squeeze"),
        case("TRANSPOSE", ..., [2, 0, 3, 1]),
        *(
            case("CONCATENATION", ..., normal(2, 6, 8, 4), options="Concatenation", axis=axis)
            for axis in (1, -1)
        ),
        case("PACK", ..., ..., options="Pack", valuesCount=2, axis=-1),
        case("UNPACK", options="Unpack", num=2, axis=0, outputs=2),
        case("SPLIT", scalar(3), ..., options="Split", numSplits=2, outputs=2),
        case("SPLIT_V", ..., [1, -1], scalar(-2), options="SplitV", numSplits=2, outputs=2),
        case("TILE", ..., [1, 2, 1, 3]),
        case("BROADCAST_TO", ..., [2, 2, 6, 8, 4]),
        case("FILL", [2, 3], np.array(1.5, np.float32)),
        case("REVERSE_V2", ..., [-1]),
        case("ZEROS_LIKE"),
        case("RANGE", scalar(1), scalar(9), scalar(3), dtype=np.int32),
        case("BROADCAST_ARGS", [2, 1, 3], [4, 1], dtype=np.int32),
        *(
            case("ONE_HOT", [[0, -1], [2, 3]], scalar(3), real(5), real(1), options="OneHot", axis=axis)
            for axis in (-1, 1)
        ),
    ],
    "parts": [
        case("SLICE", ..., [0, 1, 2, 1], [1, -1, 3, 2]),
        case(
            "STRIDED_SLICE",
            ...,
            [0, -1, 1, 0],
            [2, 0, 7, 3],
            [1, -2, 3, 1],
            options="StridedSlice",
            endMask=2,
        ),
        case(
            "STRIDED_SLICE",
            ...,
            [-1, 0, 0, 2],
            [0, 0, 5, 3],
            [1, 1, 1, 1],
            options="StridedSlice",
            endMask=2,
            shrinkAxisMask=9,
        ),
        case(
            "STRIDED_SLICE",
            ...,
            [0, 0, 1],
            [0, 0, 3],
            [1, 1, 1],
            options="StridedSlice",
            newAxisMask=1,
            ellipsisMask=2,
        ),
        case("PAD", ..., [[0, 0], [1, 2], [0, 1], [0, 3]]),
        case("PADV2", ..., [[0, 1], [1, 0], [0, 0], [2, 0]], np.array(1.5, np.float32)),
        *(
            case("MIRROR_PAD", ..., [[0, 0], [2, 1], [0, 3], [1, 0]], options="MirrorPad", mode=mode)
            for mode in (0, 1)
        ),
        case("GATHER", ..., [[3, 0], [1, 1]], options="Gather", axis=2),
        case("GATHER", ..., [[3, 0, 5], [1, 1, 2]], options="Gather", axis=1, batchDims=1),
        case("GATHER_ND", ..., [[1, 2], [0, 5]]),
        case("EMBEDDING_LOOKUP", [2, 0], normal(3, 4)),
        case("SCATTER_ND", [[1], [3], [1]], normal(3, 2), [4, 2]),
        case("WHERE", normal(3, 4) > 0, dtype=np.int64),
    ],
}


def open_model(network, device):
    return clinfer.InferenceSession(network.data(), device=device, fallback="error")


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize(
    "after_a_window",
    [
        pytest.param(False, id="channels last", marks=pytest.mark.slow),
        pytest.param(True, id="channels first"),
    ],
)
def test_operators_agree_with_litert(cpu_device, family, after_a_window):
    network, labels, outputs = Network(), [], []
    image = network.input(2 * normal(2, 6, 8, 4))
    if after_a_window:
        image = network.add("MAX_POOL_2D", image, **pool(filterHeight=1, filterWidth=1, **strides(1, 1)))
    for name, inputs, fields in CASES[family]:
        network.add(name, *(image if each is ... else each for each in inputs), **fields)
        outputs += network.graph.outputs
        labels += [f"{name} {fields}"] * len(network.graph.outputs)
    network.graph.outputs = outputs
    found = open_model(network, cpu_device).run(None, network.feeds)
    for label, ours, theirs in zip(labels, found, network.on_litert(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5, err_msg=label, strict=True)


def test_every_rule_has_a_case():
    in_other_tests = {"QUANTIZE", "DEQUANTIZE", "DENSIFY", "Convolution2DTransposeBias", DETECTION, *NMS}
    assert {name for cases in CASES.values() for name, *_ in cases} | in_other_tests >= RULES.keys()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_quantised_network_keeps_its_types_and_is_within_a_step_of_litert(cpu_device, dtype):
    middle = 0 if dtype is np.int8 else 128
    network = Network()

    def weights(axis, *shape):
        """By channel in int8; uint8 is the older scheme, with one scale."""
        scales = RANDOM.uniform(0.001, 0.003, shape[axis]) if dtype is np.int8 else 0.002
        bias = RANDOM.integers(-999, 999, shape[axis], np.int32)
        return (
            network.constant(
                integers(dtype, *shape), (scales, axis or 0) if np.ndim(scales) else (scales, 120)
            ),
            network.constant(bias, (scales * 0.02, 0)),
        )

    image = network.input(integers(dtype, 1, 9, 9, 4), (0.02, middle - 5))
    result = {"dtype": dtype, "grid": (0.03, middle + 3), **strides(2, 2)}
    first = network.add("CONV_2D", image, *weights(0, 4, 3, 3, 4), options="Conv2D", **result)
    result |= {"depthMultiplier": 1, "fusedActivationFunction": RELU6}
    second = network.add(
        "DEPTHWISE_CONV_2D", image, *weights(3, 1, 3, 3, 4), options="DepthwiseConv2D", **result
    )
    total = network.add("ADD", first, second, options="Add", dtype=dtype, grid=(0.07, middle - 20))
    real = network.add("DEQUANTIZE", total)
    network.graph.outputs = [first, second, total, real]

    session = open_model(network, cpu_device)
    found = session.run(None, network.feeds)
    for ours, theirs, step in zip(found, network.on_litert(), (1, 1, 1, 0.0701), strict=True):
        assert ours.dtype == theirs.dtype
        assert np.abs(ours.astype(float) - theirs).max() <= step
        assert np.isclose(ours, theirs).mean() > 0.95
    metadata = session.get_modelmeta().custom_metadata_map
    assert (float(metadata["t0.scale"]), int(metadata["t0.zero_point"])) == (np.float32(0.02), middle - 5)


def stored_weights(network):
    """Each operator that reads a constant through a DequantizeLinear, with the type of the constant."""
    graph = convert(network.data(), "network").graph
    types = {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in graph.initializer}
    widened = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return [
        (node.op_type, types[widened[name]])
        for node in graph.node
        for name in node.input
        if widened.get(name) in types
    ]


@pytest.mark.parametrize("kind", ["INT8", "INT4"])
def test_quantised_weights_stay_integers_and_mean_the_same(cpu_device, kind):
    def build(quantised):
        random, network = np.random.default_rng(1), Network()

        def weights(axis, *shape, dtype=np.int8):
            values, scales = random.integers(-8, 8, shape, dtype), random.uniform(0.1, 1, shape[axis])
            if not quantised:
                return np.moveaxis(np.moveaxis(values, axis, -1) * scales, -1, axis).astype(np.float32)
            number = network.constant(values, (scales, axis))
            if kind == "INT4" and dtype is np.int8:
                digits = np.append(values, [0] * (values.size % 2)).astype(np.uint8) & 15
                network.model.buffers[-1].data = digits[::2] | digits[1::2] << 4
                network.graph.tensors[number].type = schema.TensorType.INT4
            return number

        def add(name, *inputs, **fields):
            return network.add(name, *inputs, run=not quantised, **fields)

        image, rows = (network.input(random.random(shape, np.float32)) for shape in [(1, 3, 3, 3), (3, 3)])
        window, bias = strides(1, 1), weights(0, 3, dtype=np.int32)
        network.graph.outputs = [
            add("CONV_2D", image, weights(0, 3, 3, 3, 3), bias, options="Conv2D", **window),
            add(
                "DEPTHWISE_CONV_2D", image, weights(3, 1, 3, 3, 3), bias, options="DepthwiseConv2D", **window
            ),
            add(
                "TRANSPOSE_CONV",
                [1, 3, 3, 3],
                weights(0, 3, 3, 3, 3),
                image,
                options="TransposeConv",
                **window,
            ),
            add("FULLY_CONNECTED", rows, weights(0, 3, 3), bias, options="FullyConnected"),
            add("BATCH_MATMUL", rows, weights(0, 3, 3), options="BatchMatMul", adjY=True),
            add("EMBEDDING_LOOKUP", network.input(np.array([2, 0], np.int32)), weights(0, 3, 3)),
        ]
        return network

    network = build(quantised=True)
    assert stored_weights(network) == [
        *[("Conv", kind), ("Conv", "INT32")] * 2,
        *[("ConvTranspose", kind), ("MatMul", kind), ("Add", "INT32"), ("MatMul", kind), ("Gather", kind)],
    ]
    found = open_model(network, cpu_device).run(None, network.feeds)
    for ours, theirs in zip(found, build(quantised=False).on_litert(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5)


def test_a_dequantised_constant_keeps_its_axis_beside_an_image(cpu_device):
    network, values, scales = Network(), integers(np.int8, 3, 3), np.array([0.25, 0.5, 2])
    image = network.input(normal(1, 3, 3, 3))
    pooled = network.add("MAX_POOL_2D", image, **pool(filterHeight=1, filterWidth=1, **strides(1, 1)))
    network.add(
        "ADD", pooled, network.add("DEQUANTIZE", network.constant(values, (scales, 1))), options="Add"
    )
    assert stored_weights(network) == [("Add", "INT8")]
    (found,) = open_model(network, cpu_device).run(None, network.feeds)
    np.testing.assert_allclose(found, network.feeds["t0"] + values * scales, rtol=1e-6)


def test_scales_that_do_not_fit_their_tensor_are_refused_by_its_name():
    network = Network()
    table = network.constant(integers(np.int8, 4, 2), ([0.1, 0.2, 0.3], 0))
    network.add("EMBEDDING_LOOKUP", network.input(np.zeros(1, np.int32)), table, run=False)
    with pytest.raises(ClinferError, match="'t0' has 3 scales"):
        convert(network.data(), "network")


@pytest.mark.parametrize(
    ("activation", "grid", "kept"),
    [
        (1, (0.1, -128), []),
        (1, (0.1, -127), ["Relu"]),
        (RELU6, (6 / 255, -128), []),
        (RELU6, (6 / 254, -128), ["Clip"]),
        (RELU6, (0.01, -100), ["Clip"]),
    ],
)
def test_an_activation_is_left_out_only_where_the_range_implies_it(activation, grid, kept):
    network = Network()
    term = network.input(integers(np.int8, 4), (0.1, 0))
    network.add(
        "ADD", term, term, options="Add", dtype=np.int8, grid=grid, fusedActivationFunction=activation
    )
    nodes = convert(network.data(), "network").graph.node
    assert [node.op_type for node in nodes if node.op_type in ("Relu", "Clip")] == kept


def test_half_weights_and_an_open_batch_from_a_file(cpu_device, tmp_path):
    network = Network()
    image = network.input(normal(1, 5, 5, 3))
    network.graph.tensors[image].shapeSignature = [-1, 5, 5, 3]
    weights = network.add("DEQUANTIZE", normal(4, 3, 3, 3).astype(np.float16))
    features = network.add("CONV_2D", image, weights, normal(4), options="Conv2D", **strides(1, 1))
    network.add("RESIZE_BILINEAR", features, [10, 10], options="ResizeBilinear")
    (tmp_path / "model.tflite").write_bytes(network.data())
    session = clinfer.InferenceSession(tmp_path / "model.tflite", device=cpu_device, fallback="error")
    for batch in (1, 3):
        feeds = {"t0": normal(batch, 5, 5, 3)}
        np.testing.assert_allclose(session.run(None, feeds)[0], network.on_litert(feeds)[0], atol=1e-5)
    assert "tensorflow" not in sys.modules


def test_bounds_may_be_computed_from_an_open_size(cpu_device):
    network = Network()
    image = network.input(normal(1, 6, 4, 2))
    sizes = network.add("SHAPE", image, options="Shape", outType=schema.TensorType.INT32, dtype=np.int32)
    half = network.add("FLOOR_DIV", sizes, [1, 2, 1, 1], dtype=np.int32)
    edges = network.add("GATHER", half, [[0, 1], [0, 0]], options="Gather", dtype=np.int32)
    outputs = [
        network.add("SLICE", image, [0, 1, 0, 0], half),
        network.add("STRIDED_SLICE", image, [0, 0, 1, 0], half, [1, 1, 2, 1], options="StridedSlice"),
        network.add("PAD", image, network.add("TILE", edges, [2, 1], dtype=np.int32)),
        shuffled := network.add("SPACE_TO_BATCH_ND", image, [2, 2], [[1, 1], [0, 0]]),
        network.add("BATCH_TO_SPACE_ND", shuffled, [2, 2], [[0, 1], [1, 0]]),
        network.add("SPLIT", scalar(1), image, options="Split", numSplits=2, outputs=2) + 1,
    ]
    network.graph.outputs = outputs
    for number in image, *outputs:
        network.graph.tensors[number].shapeSignature = [1, -1, 4, 2] if number == image else [-1] * 4
    session = open_model(network, cpu_device)
    for height in 6, 10:
        feeds = {"t0": normal(1, height, 4, 2)}
        for ours, theirs in zip(session.run(None, feeds), network.on_litert(feeds), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_arithmetic_on_an_open_size_needs_no_read_from_the_device(cpu_device):
    """Keras pads so before a dilated convolution."""
    network, whole = Network(), {"dtype": np.int32}
    signal = network.input(normal(6))
    length = network.add("SHAPE", signal, options="Shape", outType=schema.TensorType.INT32, **whole)
    lacking = network.add("SUB", [4], network.add("FLOOR_MOD", length, [4], **whole), options="Sub", **whole)
    widths = network.add(
        "PACK",
        [0],
        network.add("FLOOR_MOD", lacking, [4], **whole),
        options="Pack",
        valuesCount=2,
        axis=1,
        **whole,
    )
    for number in signal, network.add("PAD", signal, widths):
        network.graph.tensors[number].shapeSignature = [-1]
    session = open_model(network, cpu_device)
    for given, padded in (6, 8), (12, 12):
        before = session.stats.bytes_from_device
        assert session.run_on_device(None, {"t0": normal(given)})[0].shape == (padded,)
        assert session.stats.bytes_from_device == before


@pytest.mark.parametrize("name", NMS)
def test_suppression_keeps_litert_s_boxes_and_fills_up_with_zeros(cpu_device, name):
    network, is_fifth = Network(), name.endswith("5")
    corners = RANDOM.uniform(0, 1, (30, 2)).astype(np.float32)
    inputs = network.input(np.hstack([corners, corners + 0.5])), network.input(normal(30))
    types = (np.int32, *[np.float32] * is_fifth, np.int32)
    network.add(name, *inputs, scalar(20), real(0.3), real(0.1), *[real(0)] * is_fifth, dtype=types)
    found = open_model(network, cpu_device).run(None, network.feeds)
    assert 1 < found[-1] < 20
    for ours, theirs in zip(found, network.on_litert(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_sparse_weights_are_expanded(cpu_device):
    network = Network()
    stored = network.constant(np.array([1, 2, 3], np.float32))
    rows, columns = schema.DimensionMetadataT(), schema.DimensionMetadataT()
    rows.denseSize, columns.format = 3, schema.DimensionType.SPARSE_CSR
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    columns.arraySegments.values, columns.arrayIndices.values = [0, 2, 2, 3], [0, 3, 1]
    tensor = network.graph.tensors[stored]
    tensor.shape, tensor.sparsity = [3, 4], schema.SparsityParametersT()
    tensor.sparsity.traversalOrder, tensor.sparsity.dimMetadata = [0, 1], [rows, columns]
    zeros = network.input(np.zeros((3, 4), np.float32))
    network.add("ADD", zeros, network.add("DENSIFY", stored), options="Add")
    (found,) = open_model(network, cpu_device).run(None, network.feeds)
    assert found.tolist() == [[1, 0, 0, 2], [0, 0, 0, 0], [0, 3, 0, 0]]


def test_mediapipes_transposed_convolution_is_the_built_in_one(cpu_device):
    image, weights, bias = normal(1, 4, 5, 3), normal(2, 2, 2, 3), normal(2)
    built_in, custom = Network(), Network()
    built_in.add(
        "TRANSPOSE_CONV",
        [1, 8, 10, 2],
        weights,
        built_in.input(image),
        bias,
        options="TransposeConv",
        **strides(2, 2),
    )
    result = custom.add("Convolution2DTransposeBias", custom.input(image), weights, bias, run=False)
    custom.graph.tensors[result].shape = [1, 8, 10, 2]
    custom.graph.operators[0].customOptions = np.array([1, 2, 2], "<i4").view(np.uint8)
    (found,) = open_model(custom, cpu_device).run(None, custom.feeds)
    np.testing.assert_allclose(found, built_in.on_litert()[0], atol=1e-5)


@pytest.mark.parametrize("by_class", [False, True])
def test_a_detectors_boxes_are_decoded_and_suppressed_as_in_litert(cpu_device, by_class):
    network = Network()
    anchors = RANDOM.uniform(0.2, 0.8, (60, 4)).astype(np.float32)
    encodings, scores = network.input(normal(1, 60, 4)), network.input(normal(1, 60, 4))
    network.add(DETECTION, encodings, scores, anchors, outputs=4, run=False)
    options = {
        "max_detections": 10,
        "max_classes_per_detection": 1,
        "detections_per_class": 4,
        "num_classes": 3,
    }
    options |= {"use_regular_nms": by_class, "nms_score_threshold": 0.5, "nms_iou_threshold": 0.4}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    network.graph.operators[0].customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    session, counts = open_model(network, cpu_device), []
    for lowered in (0, 1.5, 9):
        feeds = network.feeds | {"t1": network.feeds["t1"] - lowered}
        *ours, count = session.run(None, feeds)
        *theirs, their_count = network.on_litert(feeds)
        assert count == their_count
        counts.append(found := int(count[0]))
        for our, their in zip(ours, theirs, strict=True):
            assert our.shape == their.shape and not our[:, found:].any()
            np.testing.assert_allclose(our[:, :found], their[:, :found], atol=1e-5)
    assert counts[0] == 10 > counts[1] > counts[2] == 0


@pytest.mark.parametrize("left_empty", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_operator_is_known_by_either_of_its_codes(cpu_device, left_empty):
    network = Network()
    network.add("NEG", network.input(normal(3)))
    setattr(network.model.operatorCodes[0], left_empty, 0)
    assert np.array_equal(open_model(network, cpu_device).run(None, network.feeds)[0], -network.feeds["t0"])


def test_every_operator_that_we_lack_is_named(cpu_device):
    network = Network()
    network.add("SVDF", network.add("MyOwnOperator", network.input(normal(2)), run=False), run=False)
    with pytest.raises(ClinferError, match="lacks: MyOwnOperator, SVDF"):
        open_model(network, cpu_device)


def test_a_damaged_file_is_refused_by_name_or_loads(tmp_path):
    from clinfer.compiler.graph import load_model
    from clinfer.models.sources import resolve_source

    network = Network()
    network.add(
        "CONV_2D",
        network.input(normal(1, 4, 4, 2)),
        normal(2, 1, 1, 2),
        normal(2),
        options="Conv2D",
        **strides(1, 1),
    )
    whole, path = network.data(), tmp_path / "damaged.tflite"
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ClinferError, match=r"damaged\.tflite' is not a valid TensorFlow Lite model"):
        load_model(resolve_source(path))
    for place in range(8, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([RANDOM.integers(256)]) + whole[place + 1 :])
        try:
            load_model(resolve_source(path))
        except ClinferError as error:
            assert "damaged.tflite" in str(error)
