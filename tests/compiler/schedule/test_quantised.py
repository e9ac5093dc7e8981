"""Quantised products in every spelling: that they take their codes as stored, and are exact."""

import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import clinfer
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.tensor import compute, constant
from clinfer.compiler.kernels.families import DeviceTarget
from clinfer.compiler.schedule.formats import HALVES
from clinfer.compiler.schedule.target import Matrix
from clinfer.device.byte_dots import BYTE_DOTS, ByteDot
from clinfer.device.records import RECORDS
from clinfer.runtime.plan import launches_in
from tests.compiler.ops.models import (
    MICROSOFT,
    Fixed,
    Graph,
    assert_all_same,
    integers,
    normal,
    on_onnx_runtime,
    run,
    single,
)
from tests.small_models import CPU, GPU, NVIDIA, launches_of, plan

UINT8, INT8 = np.uint8, np.int8
INTEGERS = "8-bit integers"


def codes(*shape, dtype=UINT8):
    limits = ml_dtypes.iinfo(dtype)
    return integers(int(limits.min), int(limits.max) + 1, *shape).astype(dtype)


def fixed(number, dtype):
    return Fixed(np.array(number, dtype))


def notes_of(graph, record=GPU, precision="fp32"):
    compiled = plan(graph.model(), record, precision=precision)
    return [note for launch in launches_in(compiled.plan) for note in launch.quantisation]


def qdq_block(dtype=UINT8, weight_zero=0):
    """An inverted residual and a classifier, as ONNX Runtime's quantiser writes them."""
    graph = Graph()

    def rounded(x, scale):
        parameters = scale, fixed(131 if dtype == UINT8 else 3, dtype)
        return graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *parameters), *parameters)

    def weights(*shape):
        scales = Fixed((1 + normal(shape[0]) ** 2) / (99 * np.prod(shape[1:]) ** 0.5).astype(np.float32))
        zeros = fixed([weight_zero] * shape[0], INT8)
        return graph.add("DequantizeLinear", Fixed(codes(*shape, dtype=INT8)), scales, zeros, axis=0)

    x = rounded(graph.input(normal(2, 16, 7, 9)), 0.03)
    y = rounded(
        graph.add("Relu", graph.add("Conv", x, weights(48, 16, 3, 3), Fixed(normal(48)), pads=[1] * 4)), 0.05
    )
    y = rounded(graph.add("Conv", y, weights(48, 1, 3, 3), group=48, pads=[1] * 4), 0.07)
    y = rounded(graph.add("Add", rounded(graph.add("Conv", y, weights(16, 48, 1, 1)), 0.1), x), 0.11)
    y = rounded(graph.add("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2]), 0.11)
    graph.add("Gemm", graph.add("Flatten", y), weights(10, 192), transB=1)
    return graph


def dynamic_product():
    graph = Graph()
    x, scale, zero = graph.add("DynamicQuantizeLinear", graph.add("Tanh", normal(2, 19, 72)), outputs=3)
    sums = graph.add("MatMulInteger", x, Fixed(codes(72, 40, dtype=INT8)), zero, fixed(0, INT8))
    scaled = graph.add("Mul", graph.add("Cast", sums, to=1), graph.add("Mul", scale, 0.01))
    graph.add("Add", scaled, Fixed(normal(40)))
    return graph


def table(dtype=ml_dtypes.int4, rows=201, block=32):
    graph = Graph()
    factors = Fixed(normal(rows, -(-99 // block)))
    whole = graph.add("DequantizeLinear", Fixed(codes(rows, 99, dtype=dtype)), factors, block_size=block)
    return graph, whole


def n_bits(scales=8 * 2, block_size=32):
    sizes = {"K": 64, "N": 8, "bits": 4, "block_size": block_size}
    return single(
        "MatMulNBits", normal(3, 64), Fixed(codes(8, 2, 16)), Fixed(normal(scales)), domain=MICROSOFT, **sizes
    )


SPELLINGS = {
    "pairs": (qdq_block, [INTEGERS] * 3),
    "signed pairs": (lambda: qdq_block(INT8, 5), [INTEGERS] * 3),
    "dynamic": (dynamic_product, [INTEGERS]),
    "QLinearMatMul": (
        lambda: single(
            "QLinearMatMul", codes(9, 40), 0.02, fixed(7, UINT8), Fixed(codes(40, 24)), 0.01,
            fixed(120, UINT8), 0.9, fixed(99, UINT8),
        ),
        [INTEGERS],
    ),
    "MatMulNBits": (n_bits, ["4-bit weights"]),
}  # fmt: skip


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(
    "record", [CPU, GPU, NVIDIA, RECORDS["amd-rdna3"]], ids=["cpu", "gpu", "nvidia", "wmma"]
)
def test_the_product_is_found(name, record):
    make, expected = SPELLINGS[name]
    assert notes_of(make(), record) == expected


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_agrees_with_the_evaluator(name, device):
    graph = SPELLINGS[name][0]()
    (ours,), (exact,) = run(graph, device), run(graph)
    # The evaluator sums floats, so now and then it rounds a code the other way.
    assert abs(ours.astype(float) - exact).max() <= 0.01 * abs(exact).max()
    assert np.median(abs(ours.astype(float) - exact)) <= 1e-3 * abs(exact).max()


def test_activations_stay_in_bytes_and_requantising_rides_in_the_epilogues():
    compiled = plan(qdq_block().model(), GPU)
    (segment,) = compiled.plan.segments
    assert {need.item_size for need in segment.needs if need.place.kind == "scratch"} == {1}
    assert [launch.name for launch in launches_of(compiled)].count("map") <= 2  # the input's, and its padding


def test_two_products_that_are_added_meet_in_bytes():
    graph, parameters = Graph(), (0.5, fixed(128, UINT8))
    x = graph.input(codes(40, 64))
    sides = [
        graph.add(
            "QLinearMatMul",
            x,
            *parameters,
            Fixed(codes(64, 32, dtype=INT8) // n),
            0.01,
            fixed(0, INT8),
            *parameters,
        )
        for n in (1, 2)
    ]
    graph.nodes[0].input[0] = graph.input(codes(40, 64))
    graph.add("QLinearAdd", sides[0], *parameters, sides[1], *parameters, *parameters, domain=MICROSOFT)
    (segment,) = plan(graph.model(), GPU).plan.segments
    assert [need.item_size for need in segment.needs if need.place.kind == "scratch"] == [1]


def test_a_dynamic_range_takes_no_pass_of_its_own():
    assert "reduce" not in [launch.name for launch in launches_of(plan(dynamic_product().model(), GPU))]


WITHOUT_DOTS = {"skylake": (16, 32), "avx2": (8, 16), "neon": (4, 32)}  # a vector's lanes, and the registers
PATHS = ["cpu", *WITHOUT_DOTS, "arm", "portable", "amd-rdna", "amd-rdna3", "amd-cdna3", "intel-arc"]


@pytest.fixture(params=[*PATHS, pytest.param("nvidia", marks=pytest.mark.nvidia)])
def each_path(request, cpu_device, monkeypatch):
    if request.param == "arm":  # its instruction knows only signed bytes
        terms = "convert_int16(as_char16((uint4)(left))) * convert_int16(as_char16(right))"
        statement = f"int16 t = {terms}; return sums + t.s048c + t.s159d + t.s26ae + t.s37bf;"
        monkeypatch.setitem(BYTE_DOTS, "like-sdot", ByteDot(statement, signed_only=True))
        record = replace(cpu_device.capabilities, byte_dot="like-sdot", vector_width=4)
        return replace(cpu_device, capabilities=record)
    if request.param in WITHOUT_DOTS:
        width, registers = WITHOUT_DOTS[request.param]
        record = replace(cpu_device.capabilities, byte_dot="", vector_width=width, vector_registers=registers)
        return replace(cpu_device, capabilities=record)
    if request.param in RECORDS:
        return cpu_device.restricted(RECORDS[request.param])
    return request.getfixturevalue(f"{request.param}_device")


@pytest.mark.parametrize(("left_type", "right_type"), [(UINT8, INT8), (INT8, UINT8)])
def test_extreme_codes_neither_saturate_nor_round(each_path, left_type, right_type):
    left, right = codes(18, 1301, dtype=left_type), codes(1301, 21, dtype=right_type)
    for lines, dtype in ((left, left_type), (right.T, right_type)):
        lines[0], lines[1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    left_zero, right_zeros = left[0, 0], right[-1]
    expected = (left.astype(int) - left_zero) @ (right.astype(int) - right_zeros)
    graph = single("MatMulInteger", left, Fixed(right), fixed(left_zero, left_type), Fixed(right_zeros))
    assert abs(expected).max() > 2**24
    assert_all_same(run(graph, each_path), [expected.astype(np.int32)])


def test_a_sum_that_could_wrap_is_left_to_floats():
    graph, parameters = Graph(), (1.0, fixed(0, UINT8))
    sides = graph.input(np.full((2, 40_000), 255, UINT8)), Fixed(np.full((40_000, 2), 255, UINT8))
    graph.add("MatMul", *(graph.add("DequantizeLinear", side, *parameters) for side in sides))
    assert notes_of(graph) == ["8-bit weights"]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_a_table_of_four_bit_codes_takes_half_a_byte_each(dtype, device):
    graph, whole = table(dtype)
    graph.add("Gather", whole, ids := integers(0, 201, 5))
    assert sum(item.data.nbytes for item in plan(graph.model(), GPU).constants) == 9950 + 4 * 201 * 4
    expected = codes(201, 99, dtype=dtype).astype(np.float32) * normal(201, 4).repeat(32, 1)[:, :99]
    assert_all_same(run(graph, device), [expected[ids]])


def tied(bits):
    graph, settings = Graph(), {"domain": "com.microsoft", "bits": bits, "block_size": 32}
    packed = graph.add("Identity", Fixed(codes(500, 5, 4 * bits)))
    scales = graph.add("Identity", Fixed(normal(500, 5) / 50))
    table = graph.add("Reshape", packed, [500, -1])
    rows = graph.add("GatherBlockQuantized", table, integers(0, 500, 7), scales, **settings)
    return graph, graph.model(rows, graph.add("MatMulNBits", rows, packed, scales, K=160, N=500, **settings))


@pytest.mark.parametrize("bits", [4, 8])
def test_tied_embeddings_are_looked_up_in_the_product_s_codes(bits, device):
    graph, model = tied(bits)
    session = clinfer.InferenceSession(model, device=device)
    assert_all_same(session.run(None, graph.feeds), on_onnx_runtime(model, graph.feeds), 1e-4)
    assert session.stats.bytes_to_device < 1.1 * (500 * 20 * bits + 2 * 500 * 5 * 4)


@pytest.mark.parametrize("record", [NVIDIA, RECORDS["amd-rdna3"], RECORDS["intel-arc"]])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_family_finds_a_code_where_it_packed_it(record, bits):
    target, format, given = DeviceTarget(record), HALVES.in_blocks(bits), codes(96, 40) % np.uint16(2**bits)
    stored = constant(given, UINT8)
    packed = target.pack(Matrix(1, 96, 40, lambda _, *place: stored.padded(*place)), format)
    found = compute((96, 40), lambda *place: target.code_at(packed, format, *place))
    np.testing.assert_array_equal(evaluate(found), given)


def test_inspect_says_what_runs_in_integers_and_why_the_rest_does_not(tmp_path):
    graph, whole = table(rows=40, block=24)
    graph.add("Gemm", normal(3, 99), whole, transB=1)
    exact = graph.add("MatMulInteger", codes(3, 16), Fixed(codes(16, 8)))
    onnx.save(graph.model(graph.nodes[-2].output[0], exact), tmp_path / "model.onnx")
    command = [sys.executable, "-m", "clinfer", "inspect", tmp_path / "model.onnx", "--target", "powervr"]
    said = subprocess.check_output(command, text=True)
    assert "8-bit integers: kernel " in said
    assert "since its input is not quantised, and its blocks have 24 weights: kernel " in " ".join(
        said.split()
    )


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: n_bits(scales=15), "MatMulNBits_0.*scales"),
        (lambda: n_bits(block_size=0), "MatMulNBits_0.*block size 0"),
        (lambda: single("DequantizeLinear", codes(4, 6), [0.1] * 5), "DequantizeLinear_0.*scale"),
        (
            lambda: single("DequantizeLinear", codes(4, 6), normal(4, 2), block_size=2),
            "DequantizeLinear_0.*scale",
        ),
        (
            lambda: single("QuantizeLinear", normal(4, 6), normal(4, 2), block_size=-3),
            "QuantizeLinear_0.*block size",
        ),
    ],
)
def test_a_malformed_scale_or_block_names_its_node(make, words, cpu_device):
    with pytest.raises(clinfer.ClinferError, match=f"(?s){words}"):
        run(make(), cpu_device)
