"""Each fusion, by its number of launches and by its values."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.compiler.kernels.families import DeviceTarget
from clinfer.tools.workbench import launched_choices
from tests.small_models import (
    GPU,
    NVIDIA,
    check,
    launches_of,
    make_feeds,
    normal,
    parse_model,
    plan,
    with_constants,
)


def constants(**numbers):
    return " ".join(f"{name} = Constant<value_float = {float(number)}>()" for name, number in numbers.items())


LAST_AXIS = "last = Constant<value_ints = [-1]>()"
HEADS = "float[2, 2, 9, 8] q, float[2, 2, 9, 8] k, float[2, 2, 9, 8] v"
DOTS = "turned = Transpose<perm = [0, 1, 3, 2]>(k) dots = MatMul(q, turned)"
ROWS = "float[5, 32] x, float[5, 32] rest, float[32] Scale, float[32] Bias"
SOFTMAX = "top = ReduceMax(s, last) d = Sub(s, top) e = Exp(d) total = ReduceSum(e, last) p = Div(e, total)"

ONE_LAUNCH = {
    "chain_of_elementwise_operators_and_views": (
        "float[4, 6] x, float[3, 8] z",
        "shape = Constant<value_ints = [8, 3]>() a = Exp(x) b = Reshape(a, shape) "
        "c = Transpose(b) y = Mul(c, z)",
    ),
    "bias_spelled_out_gelu_and_residual_after_a_product": (
        "float[5, 32] x, float[32, 32] Weights, float[32] Bias",
        constants(root=1.4142135, one=1, half=0.5)
        + """ a = MatMul(x, Weights) b = Add(a, Bias) c = Div(b, root) d = Erf(c) e = Add(d, one)
        f = Mul(b, e) g = Mul(f, half) y = Add(g, x)""",
    ),
    "residual_and_spelled_out_layer_norm": (
        ROWS,
        constants(two=2, epsilon=1e-12)
        + f""" {LAST_AXIS} s = Add(x, rest) mean = ReduceMean(s, last) d = Sub(s, mean) squares = Pow(d, two)
        variance = ReduceMean(squares, last) e = Add(variance, epsilon) root = Sqrt(e) n = Div(d, root)
        scaled = Mul(n, Scale) y = Add(scaled, Bias)""",
    ),
    "spelled_out_rms_norm": (
        ROWS,
        f"""{LAST_AXIS} squares = Mul(x, x) mean = ReduceMean(squares, last) root = Sqrt(mean)
        inverse = Reciprocal(root) n = Mul(x, inverse) y = Mul(n, Scale)""",
    ),
    "rotary_embedding": (
        "float[5, 32] x, float[5, 32] cosine, float[5, 32] sine",
        """low, high = Split<axis = 1, num_outputs = 2>(x) m = Neg(high) turned = Concat<axis = 1>(m, low)
        a = Mul(x, cosine) b = Mul(turned, sine) y = Add(a, b)""",
    ),
    "spelled_out_softmax": ("float[5, 32] s", f"{LAST_AXIS} {SOFTMAX} y = Identity(p)"),
}
ATTENTION = {
    "scaled_scores": f"{constants(root=2.83)} {DOTS} s = Div(dots, root) p = Softmax(s) y = MatMul(p, v)",
    "scaled_operands_and_a_guard_against_nan": constants(scale=0.6, zero=0)
    + """ turned = Transpose<perm = [0, 1, 3, 2]>(k) left = Mul(q, scale) right = Mul(turned, scale)
    s = MatMul(left, right) p = Softmax(s) lost = IsNaN(p) kept = Where(lost, zero, p) y = MatMul(kept, v)""",
    "spelled_out_softmax_and_a_bias": f"{LAST_AXIS} {DOTS} s = Add(dots, Bias) {SOFTMAX} y = MatMul(p, v)",
    "whole_rows_masked_and_then_zeroed": f"{constants(zero=0, one=1)} {DOTS}"
    + """ first = Constant<value_ints = [0]>() row = Gather(Bias, first) column = Transpose(row)
    blind = Less(column, zero) seeing = Where(blind, zero, one) mask = Log(seeing) s = Add(dots, mask)
    p = Softmax(s) kept = Where(blind, zero, p) y = MatMul(kept, v)""",
    "a_factor_for_each_query": f"{DOTS} first = Constant<value_ints = [0]>() p = Softmax(dots)"
    + " factor = Gather<axis = 1>(Bias, first) gated = Mul(factor, p) y = MatMul(gated, v)",
}


def kernels_of(session):
    (loaded,) = session._engine.loader.loaded()
    return [launch.name for launch in loaded.executor.plan.segments[0].launches]


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch_does_a(name, device):
    assert check(parse_model(*ONE_LAUNCH[name]), device).stats.launches == 1


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_found_with(name, device):
    kernels = kernels_of(check(parse_model(f"{HEADS}, float[9, 9] Bias", ATTENTION[name]), device))
    assert [kernel for kernel in kernels if kernel != "map"] == ["attention"]


def test_attention_whose_weights_are_wanted_gives_them_too(device):
    check(parse_model(HEADS, ATTENTION["scaled_scores"], "y, p"), device)


@pytest.mark.parametrize(
    "gate", ["Mul(p, Bias)", "Where(hidden, zero, p)", "Where(blind, one, p)", "Where(blind, p, one)"]
)
def test_weights_that_are_changed_otherwise_than_by_whole_rows_are_honoured(gate, device):
    nodes = f"""{constants(zero=0, one=1)} {DOTS} first = Constant<value_ints = [0]>() p = Softmax(dots)
    hidden = Less(Bias, zero) blind = Gather<axis = 1>(hidden, first) gated = {gate} y = MatMul(gated, v)"""
    check(parse_model(f"{HEADS}, float[9, 9] Bias", nodes), device)


def test_softmax_over_the_queries_is_not_taken_for_attention(device):
    model = parse_model(HEADS, f"{DOTS} p = Softmax<axis = 2>(dots) y = MatMul(p, v)")
    assert "attention" not in kernels_of(check(model, device))


def test_query_key_and_value_are_one_product(device):
    projections = " ".join(
        f"""{name}1 = MatMul(x, W{name}) {name}2 = Add({name}1, B{name}) {name}3 = Reshape({name}2, heads)
        {name} = Transpose<perm = [0, 2, 1, 3]>({name}3)"""
        for name in "qkv"
    )
    weights = ", ".join(f"float[32, 32] W{name}, float[32] B{name}" for name in "qkv")
    nodes = f"heads = Constant<value_ints = [2, 9, 2, 16]>() {projections} {ATTENTION['scaled_scores']}"
    assert kernels_of(check(parse_model(f"float[2, 9, 32] x, {weights}", nodes), device)) == [
        "product",
        "attention",
    ]


def test_buckets_of_distances_are_worked_out_once_for_all_heads(cpu_device):
    model = parse_model(
        "float[8, n, n] x",
        """zero = Constant<value_int = 0>() one = Constant<value_int = 1>() last = Constant<value_int = 2>()
        shape = Shape(x) n = Gather(shape, last) r = Range(zero, n, one) more = Add(r, one)
        places = Cast<to = 1>(more) buckets = Log(places) y = Add(x, buckets)""",
    )
    assert check(model, cpu_device, feeds=make_feeds(model, {"n": 20})).stats.launches == 2


def test_batch_norm_is_folded_into_the_weights(device):
    inputs = "float[1, 8, 6, 6] x, float[16, 8, 3, 3] Filters, float[16] Bias"
    statistics = "float[16] Scale, float[16] Shift, float[16] Mean, float[16] Spread"
    normalising = "variance = Exp(Spread) b = BatchNormalization(a, Scale, Shift, Mean, variance)"
    plain = check(parse_model(inputs, "a = Conv(x, Filters, Bias) y = Relu(a)"), device)
    nodes = f"a = Conv(x, Filters, Bias) {normalising} y = Relu(b)"
    folded = check(parse_model(f"{inputs}, {statistics}", nodes), device)
    assert folded.stats.launches == plain.stats.launches
    assert folded.stats.bytes_to_device == plain.stats.bytes_to_device


BRANCHES = "float[1, 8, 6, 7] x, float[16, 8, 1, 1] A, float[24, 16, 3, 3] B, float[8, 40, 1, 1] C"


@pytest.mark.parametrize(
    ("joined", "copies"),
    [
        ("Concat<axis = 1>(a, b)", 0),
        ("Concat<axis = 1>(low, high, b)", 0),
        ("Concat<axis = 1>(x, x, b)", 1),
    ],
)
def test_a_concatenation_is_written_by_the_makers_of_its_parts(device, joined, copies):
    device = device.restricted(replace(device.capabilities, chains=False))
    makers = """a = Conv(x, A) b = Conv<pads = [1, 1, 1, 1]>(a, B)
    low, high = Split<axis = 1, num_outputs = 2>(a)"""
    session = check(parse_model(BRANCHES, f"{makers} c = {joined} d = Relu(c) y = Conv(d, C)"), device)
    (loaded,) = session._engine.loader.loaded()
    writers = [launch.name for launch in loaded.executor.plan.segments[0].launches if "c" in launch.nodes]
    assert [name == "map" for name in writers] == [False] * (2 - copies) + [True] * copies


def test_a_shuffle_of_channels_reads_whole_vectors_on_a_cpu(cpu_device):
    nodes = """split = Constant<value_ints = [5, 2, 58]>() whole = Constant<value_ints = [5, 116]>()
    c = Concat<axis = 1>(a, b) d = Reshape(c, split) e = Transpose<perm = [0, 2, 1]>(d)
    y = Reshape(e, whole)"""
    session = check(parse_model("float[5, 58] a, float[5, 58] b", nodes), cpu_device)
    assert launched_choices(session._engine) == [f"cpu-loops width={cpu_device.capabilities.vector_width}"]


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_a_transpose_moves_whole_vectors_on_a_cpu(cpu_device, kind):
    session = check(parse_model(f"{kind}[2, 80, 37] x", "y = Transpose<perm = [0, 2, 1]>(x)"), cpu_device)
    assert launched_choices(session._engine) == [f"cpu-loops width={cpu_device.capabilities.vector_width}"]


def test_a_value_inside_an_epilogue_can_be_an_output_too(device):
    model = parse_model("float[5, 32] x, float[32, 8] Weights", "a = MatMul(x, Weights) y = Relu(a)", "y, a")
    assert check(model, device).stats.launches == 1


def test_a_scale_that_is_computed_after_a_product_still_rides_in_its_epilogue(cpu_device):
    inputs = "float[5, 32] x, float[1] gain, float[32, 8] Weights, float[8] Scale"
    model = parse_model(inputs, "a = MatMul(x, Weights) scale = Mul(gain, Scale) y = Mul(a, scale)")
    assert kernels_of(check(model, cpu_device)) == ["product"]


def test_a_scale_is_not_folded_into_a_product_that_others_read(device):
    inputs = "float[5, 32] x, float[32, 8] Weights, float[8] Scale"
    check(parse_model(inputs, "a = MatMul(x, Weights) b = Mul(a, Scale) y = Add(a, b)"), device)


def test_a_deep_chain_reuses_its_buffers(cpu_device, monkeypatch):
    def scratch_bytes(depth):
        layers = " ".join(f"a{n} = MatMul(x{n}, Weights) x{n + 1} = Tanh(a{n})" for n in range(depth))
        model = parse_model("float[64, 32] x0, float[32, 32] Weights", layers, f"x{depth}")
        return check(model, cpu_device).stats.device_bytes

    monkeypatch.setattr("clinfer.device.relays.Relays.add", lambda *_: None)  # its tables grow with the depth
    assert scratch_bytes(12) == scratch_bytes(4)


def test_what_depends_only_on_weights_is_computed_beforehand(cpu_device):
    model = parse_model("float[4, 8] x, float[4, 4] A, float[4, 8] B", "a = MatMul(A, B) y = Add(x, a)")
    assert kernels_of(check(model, cpu_device)) == ["map"]


def test_a_product_of_weights_as_large_as_a_table_of_positions_is_computed_beforehand(cpu_device):
    inputs = "float[2, 512, 200] x, float[2, 512, 384] A, float[384, 200] B"
    model = parse_model(inputs, "a = MatMul(A, B) y = Add(x, a)")
    assert kernels_of(check(model, cpu_device)) == ["map"]


PRE_NORM = (
    "float[40, 768] x, float[768, 96] Weights, float[96] Bias, float[96] Scale, float[96, 96] Next",
    "a = MatMul(x, Weights) s = Add(a, Bias) n = LayerNormalization(s, Scale) "
    "m = MatMul(n, Next) y = Add(m, s)",
)


def test_a_norm_stores_the_sum_that_it_reads(device):
    nodes = "s = Add(x, rest) n = LayerNormalization(s, Scale, Bias) m = MatMul(n, Weights) y = Add(m, s)"
    session = check(parse_model(f"{ROWS}, float[32, 32] Weights", nodes), device)
    assert "map" not in kernels_of(session)


def test_a_norm_adds_the_parts_of_a_small_deep_product():
    launches = plan(parse_model(*PRE_NORM), NVIDIA, precision="fp16").plan.segments[0].launches
    assert [launch.name for launch in launches] == ["map", "tensor_product", "reduce", "tensor_product"]
    assert "a" in launches[2].nodes


@pytest.fixture
def cutting_device(device, monkeypatch, uncached_plans):
    traits = DeviceTarget(device.capabilities).traits
    monkeypatch.setattr(DeviceTarget, "traits", replace(traits, cuts_depths=True, lanes=64, half_sums=False))
    return device


def test_the_parts_add_up(cutting_device):
    check(parse_model(*PRE_NORM), cutting_device, precision="fp16", tolerance=4e-3)


def test_parts_that_cancel_lose_nothing(cutting_device):
    half = np.abs(normal(384, 96)) / 2
    weights = np.concatenate([half, -half]) + normal(768, 96) / 20
    nodes = "a = MatMul(x, w) y = LayerNormalization(a, Scale)"
    model = with_constants("float[40, 768] x, float[96] Scale", nodes, w=weights.astype("f2").astype("f4"))
    feeds = {"x": (20 + 2 * normal(40, 768)).astype("f2").astype("f4")}
    check(model, cutting_device, feeds=feeds, precision="fp16", tolerance=4e-3)


def test_a_costly_input_is_not_worked_out_in_each_pass_of_its_norm(device):
    device = device.restricted(replace(device.capabilities, chains=False))
    nodes = "s = Tanh(x) n = LayerNormalization(s, Scale, Bias) m = MatMul(n, Weights) y = Add(m, s)"
    assert "map" in kernels_of(check(parse_model(f"{ROWS}, float[32, 32] Weights", nodes), device))


def joined_slices(first, second):
    cuts = " ".join(
        f"""s{n} = Constant<value_ints = [{start}]>() e{n} = Constant<value_ints = [{end}]>()
        part{n} = Slice(a, s{n}, e{n}, axes)"""
        for n, (start, end) in enumerate((first, second))
    )
    return parse_model(
        "float[2, 7, 16] x, float[16] Scale",
        f"""a = LayerNormalization(x, Scale) axes = Constant<value_ints = [1]>() {cuts}
        y = Concat<axis = 1>(part0, part1)""",
    )


@pytest.mark.parametrize("cuts", [((3, 7), (0, 3)), ((0, 3), (3, 7)), ((2, 6), (0, 3)), ((3, 7), (1, 4))])
def test_two_slices_are_joined_as_they_were_cut(device, cuts):
    check(joined_slices(*cuts), device)


def test_a_roll_costs_no_launch():
    assert len(launches_of(plan(joined_slices((3, 7), (0, 3)), GPU))) == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_output_may_be_a_product_of_constants(device, precision):
    model = parse_model("float[2] x, float[27, 9] Left, float[9, 33] Right", "y = MatMul(Left, Right)")
    check(model, device, precision=precision, tolerance=2e-3 if precision == "fp16" else 2e-5)
