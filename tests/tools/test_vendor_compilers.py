"""Small models through AMD's and Intel's own compilers, and the reading of what those report."""

import pytest

from benchmarks import target_rules as rules
from benchmarks.target_sources import kernels_of, step_kernels
from clinfer.device.records import RECORDS
from clinfer.tools.targets import AbsentModel
from clinfer.tools.vendor_compilers import NoCompiler, assembly_of, compile_each, compile_for, compiler_for
from tests.generation.llamas import llama
from tests.small_models import parse_model

RESIDUAL = (
    "float[1, 64, 28, 28] x, float[64, 64, 3, 3] Wide, float[64] Bias, float[64, 64, 1, 1] Point",
    "a = Conv<pads = [1, 1, 1, 1]>(x, Wide, Bias) b = Relu(a) c = Conv(b, Point) d = Add(c, x) y = Relu(d)",
)
DEPTHWISE = (
    "float[1, 24, 56, 56] x, float[144, 24, 1, 1] Expand, float[144, 1, 3, 3] Window",
    """a = Conv(x, Expand) b = HardSwish(a)
    c = Conv<group = 144, pads = [1, 1, 1, 1], strides = [2, 2]>(b, Window) y = Relu(c)""",
)
ENCODER = (
    "float[1, 128, 256] x, float[256, 256] Query, float[256, 256] Key, float[256, 256] Value, "
    "float[256, 256] Out, float[256] Scale",
    """heads = Constant<value_ints = [1, 128, 4, 64]>() whole = Constant<value_ints = [1, 128, 256]>()
    q = MatMul(x, Query) qh = Reshape(q, heads) qt = Transpose<perm = [0, 2, 1, 3]>(qh)
    k = MatMul(x, Key) kh = Reshape(k, heads) kt = Transpose<perm = [0, 2, 3, 1]>(kh)
    v = MatMul(x, Value) vh = Reshape(v, heads) vt = Transpose<perm = [0, 2, 1, 3]>(vh)
    s = MatMul(qt, kt) p = Softmax(s) m = MatMul(p, vt)
    mt = Transpose<perm = [0, 2, 1, 3]>(m) mixed = Reshape(mt, whole)
    o = MatMul(mixed, Out) g = Gelu(o) r = Add(g, x) y = LayerNormalization(r, Scale)""",
)
WIDE_WINDOWS = (
    "float[1, 96, 56, 56] x, float[96, 1, 7, 7] Seven, float[96, 1, 5, 5] Five, float[96, 96, 1, 1] Point",
    """a = Conv<group = 96, pads = [3, 3, 3, 3]>(x, Seven) b = Conv(a, Point)
    y = Conv<group = 96, pads = [2, 2, 2, 2], strides = [2, 2]>(b, Five)""",
)
CLASSIFIER = "float[1, 1280] x, float[1280, 1000] Weights, float[1000] Bias", "y = Gemm(x, Weights, Bias)"
MODELS = {
    "residual": RESIDUAL,
    "depthwise": DEPTHWISE,
    "encoder": ENCODER,
    "classifier": CLASSIFIER,
    "windows": WIDE_WINDOWS,
}
# Every target and every model, but not every pair: `python -m benchmarks.targets` has the time for that.
CASES = [
    ("residual", "amd-vega", "fp16"),
    ("residual", "amd-rdna", "fp32"),
    ("residual", "amd-rdna4", "fp16"),
    ("residual", "intel-gen9", "fp32"),
    ("residual", "intel-arc", "fp16"),
    ("depthwise", "amd-rdna", "fp16"),
    ("depthwise", "amd-cdna3", "fp16"),
    ("depthwise", "intel-xe2", "fp16"),
    ("windows", "amd-rdna", "fp32"),
    ("windows", "intel-gen9", "fp16"),
    ("encoder", "amd-vega", "fp32"),
    ("encoder", "amd-rdna3", "fp16"),
    ("encoder", "intel-xe", "fp16"),
    ("encoder", "intel-arc", "fp16"),
    ("classifier", "amd-vega", "fp16"),
    ("classifier", "amd-cdna3", "fp32"),
]


def installed(target):
    try:
        compiler_for(target)
    except NoCompiler as error:
        pytest.skip(str(error))
    return target


def sums(count, *, before=""):
    """A loop that keeps this many floats alive."""
    return f"""#define COUNT {count}
{before} __kernel void sums(__global float* data, int steps, float factor) {{
    int item = get_global_id(0);
    float sums[COUNT];
    #pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] = data[item + i * 4096];
    #pragma unroll 1
    for (int step = 0; step < steps; step++) {{
        #pragma unroll
        for (int i = 0; i < COUNT; i++) sums[i] = fma(sums[(i + 1) % COUNT], factor, sums[i]);
    }}
    #pragma unroll
    for (int i = 0; i < COUNT; i++) data[item + i * 4096] = sums[i];
}}"""


@pytest.mark.parametrize(("model", "target", "precision"), CASES)
def test_small_models_meet_every_target(model, target, precision):
    kernels = kernels_of(AbsentModel(parse_model(*MODELS[model])), installed(target), precision)
    assert any(kernel.kind == "product" for kernel in kernels)
    reports = compile_each(target, [kernel.source for kernel in kernels])
    assert rules.misses(kernels, reports, target, precision) == []


@pytest.mark.parametrize("target", ["amd-rdna3", pytest.param("intel-xe", marks=pytest.mark.slow)])
def test_a_decoders_own_plans_do_not_spill(target):
    kernels = step_kernels(llama("built"), None, installed(target), "fp16")
    reports = compile_each(target, [kernel.source for kernel in kernels])
    assert {(report.error, report.spilled_bytes) for report in reports.values()} == {("", 0)}


@pytest.mark.parametrize(
    ("target", "precision"), [("amd-vega", "fp32"), ("intel-xe", "fp32"), ("intel-xe2", "fp16")]
)
@pytest.mark.parametrize("head", [96, 128, 160])
def test_wide_heads_and_their_best_results_do_not_spill(target, precision, head):
    model = parse_model(
        f"float[2, 8, 1024, {head}] q, float[2, 8, {head}, 1024] k, float[2, 8, 1024, {head}] v",
        """s = MatMul(q, k) p = Softmax(s) m = MatMul(p, v) flat = Flatten(m)
        count = Constant<value_ints = [300]>() y, places = TopK(flat, count)""",
    )
    kernels = kernels_of(AbsentModel(model), installed(target), precision)
    reports = compile_each(target, [kernel.source for kernel in kernels])
    assert {(report.error, report.spilled_bytes) for report in reports.values()} == {("", 0)}


@pytest.mark.parametrize("target", ["amd-vega", "intel-gen9"])
def test_bytes_meet_every_target_without_a_dot_product(target):
    model = parse_model("uint8[1, 64, 14, 14] x, int8[64, 64, 3, 3] Filters", "y = ConvInteger(x, Filters)")
    kernels = kernels_of(AbsentModel(model), installed(target), "fp32")
    reports = compile_each(target, [kernel.source for kernel in kernels])
    assert rules.misses(kernels, reports, target, "fp32") == []


@pytest.mark.parametrize("target", ["amd-rdna", "amd-rdna3", "amd-cdna3", "intel-xe", "intel-arc"])
def test_bytes_are_multiplied_by_the_targets_own_instruction(target):
    model = parse_model("uint8[1, 64, 14, 14] x, int8[64, 64, 3, 3] Filters", "y = ConvInteger(x, Filters)")
    (kernel,) = (
        item for item in kernels_of(AbsentModel(model), installed(target), "fp32") if item.kind == "product"
    )
    report = compile_for(target, kernel.source)
    assert (report.error, report.spilled_bytes) == ("", 0)
    assert report.matrix_instructions if RECORDS[target].matrix_unit else report.dot_instructions


@pytest.mark.parametrize("target", ["amd-rdna", "intel-xe"])
def test_a_program_that_does_not_compile_gives_the_compilers_words(target):
    report = compile_for(installed(target), "__kernel void broken(__global int* out) { *out = absent; }")
    assert "absent" in report.error


@pytest.mark.parametrize("target", ["amd-rdna", "intel-xe", "intel-arc"])
def test_a_private_array_in_memory_counts_as_a_spill(target):
    source = """__kernel void pick(__global int* data) {
        int table[512], item = get_global_id(0);
        for (int i = 0; i < data[0]; i++) table[data[item + i]] = i;
        data[item] = table[data[item]];
    }"""
    assert 2048 <= compile_for(installed(target), source).spilled_bytes <= 4096


def test_amd_reports_registers_waves_and_spills():
    roomy = compile_for(installed("amd-vega"), sums(24))
    assert 24 <= roomy.registers <= 128
    assert (roomy.spilled_bytes, roomy.lanes, roomy.multiply_add_share) == (0, 64, 1)
    assert f"; Occupancy: {roomy.waves}\n" in assembly_of("amd-vega", sums(24))
    cramped = compile_for("amd-vega", sums(72, before="__attribute__((amdgpu_num_vgpr(48)))"))
    assert cramped.spilled_bytes >= 4 * (72 - 48)


def test_intel_reports_lanes_and_spills():
    wide = "__attribute__((intel_reqd_sub_group_size(16)))"
    roomy, cramped = (compile_for(installed("intel-gen9"), sums(count, before=wide)) for count in (8, 72))
    assert (roomy.spilled_bytes, roomy.lanes, cramped.lanes) == (0, 16, 16)
    assert cramped.spilled_bytes >= 4 * (72 - 64)


def test_the_inner_loop_counts_both_halves_of_a_dual_instruction():
    source = """__kernel void mixed(__global float4* data, int steps, float factor) {
        float4 a = data[get_global_id(0)], b = data[get_global_id(0) + 64], c = a * b;
        for (int outer = 0; outer < steps; outer++) {
            #pragma unroll 1
            for (int step = 0; step < steps; step++) { a = fma(b, c, a); c = fma(b, a, c); b += a; }
            a = sqrt(a);
        }
        data[get_global_id(0)] = a + b + c;
    }"""
    assert " :: v_dual_" in assembly_of(installed("amd-rdna3"), source)
    assert compile_for("amd-rdna3", source).multiply_add_share == 8 / 12


@pytest.mark.parametrize(
    ("target", "lanes", "call", "counts"),
    [
        (
            "amd-rdna3",
            32,
            "s = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16(a), as_half16(a), s)",
            (1, 0),
        ),
        (
            "amd-rdna",
            32,
            "s.s0 = __builtin_amdgcn_fdot2(as_half2(a.s0), as_half2(a.s1), s.s0, false)",
            (0, 1),
        ),
        ("intel-arc", 8, "s = intel_sub_group_f16_f16_matrix_mad_k16(a, a, s)", (1, 0)),
        ("intel-xe2", 16, "s = intel_sub_group_f16_f16_matrix_mad_k16(as_short8(a.lo), a, s)", (1, 0)),
        ("intel-xe", 16, "s.s0 = __builtin_IB_dp4a_ss(a.s0, a.s1, a.s2)", (0, 1)),
    ],
)
def test_matrix_and_dot_instructions_are_counted(target, lanes, call, counts):
    source = f"""#pragma OPENCL EXTENSION cl_khr_fp16 : enable
    int __builtin_IB_dp4a_ss(int, int, int);
    __attribute__((intel_reqd_sub_group_size({lanes})))
    __kernel void once(__global int8* in, __global float8* out) {{
        int8 a = in[get_global_id(0)]; float8 s = out[get_global_id(0)];
        {call};
        out[get_global_id(0)] = s;
    }}"""
    report = compile_for(installed(target), source)
    assert (report.error, report.lanes) == ("", lanes)
    assert (report.matrix_instructions, report.dot_instructions) == counts
