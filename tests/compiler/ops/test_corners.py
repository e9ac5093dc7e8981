"""Inputs that ONNX Runtime takes and that are easy to refuse, or to get wrong."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from clinfer import ClinferError, InferenceSession, ort
from tests.compiler.ops.models import Graph, on_onnx_runtime
from tests.small_models import assert_close, check, normal, with_constants


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> g {text}')


def agree(model, device, *runs):
    session = InferenceSession(model, device=device, fallback="error")
    for feeds in runs:
        assert_close(session.run(None, feeds), on_onnx_runtime(model, feeds))
    return session


def test_a_branch_that_is_invalid_fails_only_when_taken(cpu_device):
    model = parsed("""(bool[1] c, float[3, 4] x) => (float[?, ?] y) {
        n = Not(c)
        y = If(n) <then_branch = t () => (a) { s = Constant<value_ints = [5, 5]>() [bad] a = Reshape(x, s) },
                   else_branch = e () => (b) { b = Neg(x) }> }""")
    session, x = InferenceSession(model, device=cpu_device), normal(3, 4)
    with pytest.raises(ClinferError, match=r"'bad' \(Reshape\).*\[3, 4\]"):
        session.run(None, {"c": np.array([False]), "x": x})
    assert_close(session.run(None, {"c": np.array([True]), "x": x}), [-x])


def test_a_loop_whose_body_is_invalid_fails_only_when_entered(cpu_device):
    model = parsed("""(int64 trips, float[3, 4] x) => (float[?, ?] y, float[?, ?, ?] rows) {
        y, rows = Loop(trips, "", x) <body = b (int64 i, bool c, float[?, ?] v) => (c, a, float[5, 5] r) {
            s = Constant<value_ints = [5, 5]>() [bad] a = Reshape(v, s) r = Neg(a) }> }""")
    session, x = InferenceSession(model, device=cpu_device), normal(3, 4)
    assert_close(session.run(None, {"trips": np.array(0), "x": x}), [x, normal(0, 5, 5)])
    with pytest.raises(ClinferError, match="'bad'"):
        session.run(None, {"trips": np.array(1), "x": x})


def test_an_initializer_is_a_constant_until_a_run_feeds_it(cpu_device):
    model = parsed("(float[2, 4] x, float[4, 3] w) => (float[2, 3] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(normal(4, 3), "w"))
    plain = {"x": normal(2, 4)}
    fed = plain | {"w": normal(4, 3) + 1}
    session = agree(model, cpu_device, plain, fed, plain)
    assert [item.name for item in session.get_overridable_initializers()] == ["w"]
    drop_in = ort.InferenceSession(model.SerializeToString())
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in fed.items()}
    assert_close([drop_in.run_with_ort_values(None, values)[0].numpy()], [fed["x"] @ fed["w"]])
    assert drop_in.get_providers()[0] != "CPUExecutionProvider"


def test_einsum_broadcasts_one_row_of_an_open_axis(device):
    nodes = 'f = Slice(x, zero, one) y = Einsum<equation = "ij,ij->i">(f, x)'
    model = with_constants("float[n, 4] x", nodes, zero=np.int64([0]), one=np.int64([1]))
    x = normal(6, 4)
    assert_close(InferenceSession(model, device=device).run(None, {"x": x}), [x @ x[0]])


def test_a_range_may_span_more_than_32_bits(cpu_device):
    model = parsed(
        "(int64 a, int64 b) => (int64[?] y) { s = Constant<value_int = -3000000000>() y = Range(a, b, s) }"
    )
    agree(
        model, cpu_device, *({"a": np.array(10**12), "b": np.array(end)} for end in (97 * 10**10, 2 * 10**12))
    )


def grouped(queries, fresh, held, room):
    return {
        "q": normal(1, queries, 64),
        "k": normal(1, fresh, 32),
        "v": normal(1, fresh, 32) + 1,
        "pk": normal(1, 2, room, 16),
        "pv": normal(1, 2, room, 16) + 1,
        "last": np.int32([held - 1]),
        "total": np.array(held, np.int32),
    }


def grouped_model(more_inputs="", more_arguments="", attributes=""):
    return parsed(f"""(float[1, s, 64] q, float[1, t, 32] k, float[1, t, 32] v, float[1, 2, p, 16] pk,
        float[1, 2, p, 16] pv, int32[1] last, int32 total {more_inputs}) => (float[1, s, 64] y) {{
        y, a, b = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2 {attributes}>(
            q, k, v, pk, pv, last, total {more_arguments}) }}""")


def test_grouped_attention_may_borrow_its_cache(device):
    agree(grouped_model(), device, grouped(1, 0, 5, 5), grouped(3, 0, 7, 7), grouped(1, 1, 5, 4))


def test_a_borrowed_cache_is_not_turned_again(cpu_device):
    model = grouped_model(", float[9, 8] cos, float[9, 8] sin", ", cos, sin", ", do_rotary = 1")
    angles = {"cos": np.cos(normal(9, 8)), "sin": np.sin(normal(9, 8))}
    agree(model, cpu_device, *(grouped(*run) | angles for run in [(1, 0, 5, 5), (3, 0, 7, 7), (1, 1, 5, 4)]))


def test_a_bias_need_not_cover_a_roomy_cache(cpu_device):
    model = grouped_model(", float[1, 4, s, n] bias", ', "", "", "", bias')
    agree(model, cpu_device, grouped(3, 3, 7, 12) | {"bias": normal(1, 4, 3, 7)})


def test_a_mask_may_list_where_packed_items_start(cpu_device):
    model = parsed("""(float[2, 5, 16] x, int32[8] mask) => (float[2, 5, 16] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", mask) }""")
    agree(model, cpu_device, {"x": normal(2, 5, 16), "mask": np.int32([3, 5, 0, 5, 10, 0, 5, 10])})


@pytest.mark.parametrize("count", [3, 64])
@pytest.mark.parametrize(
    ("kind", "factor", "last"),
    [
        ("int64", 6364136223846793005, "Mod(p, five)"),
        ("int32", 1_000_000, "Mod(p, five)"),
        ("int32", 1103515245, "Cast<to = 7>(p)"),
        ("uint16", 65521, "Cast<to = 7>(p)"),
    ],
)
def test_integers_wrap(device, kind, factor, last, count):
    constants = {"k": np.array(factor, kind), "five": np.array(5, kind)}
    model = with_constants(f"{kind}[{count}] x", f"m = Mul(x, k) p = Add(m, m) y = {last}", **constants)
    check(model, device, feeds={"x": (np.arange(count) * 907 + 3000).astype(kind)}, tolerance=0)


@pytest.mark.parametrize("power", [0.5, -0.5])
def test_a_root_is_the_power_that_it_stands_for(cpu_device, power):
    x = np.float32([-np.inf, -0.0, 0, 4, -4, np.inf])
    session = InferenceSession(
        with_constants("float[6] x", "y = Pow(x, k)", k=np.float32(power)), device=cpu_device
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            session.run(None, {"x": x})[0], np.power(x, np.full(6, power, np.float32))
        )


def test_a_sequence_from_a_run_that_failed_is_not_handed_over(cpu_device):
    model = parsed(
        "(float[3] x, int64[1] i) => (seq(float) y) { [pick] g = Gather(x, i) y = SequenceConstruct(g) }"
    )
    with pytest.raises(ClinferError, match="'pick'"):
        InferenceSession(model, device=cpu_device).run_on_device(None, {"x": normal(3), "i": np.int64([9])})


def test_an_input_that_is_an_undeclared_output_too_keeps_its_type(cpu_device):
    graph = Graph()
    x = graph.input(normal(3, 5))
    model = graph.model(graph.add("Neg", x), x)
    outputs = InferenceSession(model, device=cpu_device, fallback="error").run(None, graph.feeds)
    np.testing.assert_array_equal(outputs, [-graph.feeds[x], graph.feeds[x]])
