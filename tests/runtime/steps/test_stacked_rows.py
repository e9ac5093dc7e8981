import functools

import numpy as np
import onnx
import onnxruntime
import pytest

import clinfer
from tests.small_models import parse_model

BODY = """<body = step (int64 i, bool going, float[3] s) => (bool more, float[3] t, float[3] row) {{
    one = Constant<value_float = 1.0>() t = Add(s, one) row = Neg(t) more = {}
}}>"""


@pytest.mark.parametrize("trips", [0, 1, 5, 700])
@pytest.mark.parametrize("is_counted", [True, False])
def test_a_loops_rows_are_held_in_one_array(cpu_device, trips, is_counted):
    if is_counted:
        nodes = f"last, y = Loop(n, , x) {BODY.format('Identity(going)')}"
    else:
        nodes = f"""one = Constant<value_int = 1>() final = Sub(n, one) any = GreaterOrEqual(n, one)
        last, y = Loop(, any, x) {BODY.format("Less(i, final)").replace("one", "step")}"""
    session = clinfer.InferenceSession(parse_model("int64 n, float[3] x", nodes), device=cpu_device)
    held, allocate = [], session._link.memory.allocate
    session._link.memory.allocate = lambda *given, **options: (held.append(1), allocate(*given, **options))[1]
    (rows,) = session.run(None, {"n": np.array(trips), "x": np.zeros(3, np.float32)})
    assert rows.tolist() == [[-1.0 - trip] * 3 for trip in range(trips)]
    assert len(held) < 40


def test_a_tiny_body_stacks_its_rows_rightly_whatever_is_left_over(device):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[5] x, float[40,5] table, int64 n) => (float[5] y, float[k,5] rows, int64[k] numbers) {
            y, rows, numbers = Loop(n, "", x) <body = b (int64 i, bool c, float[5] s) => (d, t, row, k) {
                d = Identity(c)  own = Gather(table, i)  sum = Add(s, own)  t = Tanh(sum)
                row = Mul(t, x)  k = Add(i, i) }> }""")
    session, random = (
        clinfer.InferenceSession(model, device=device, fallback="error"),
        np.random.default_rng(0),
    )
    feeds = {"x": random.random(5, np.float32), "table": random.standard_normal((40, 5), np.float32)}
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    for trips in (1, 7, 8, 19, 40):
        feeds["n"] = np.array(trips)
        for ours, theirs in zip(session.run(None, feeds), peer.run(None, feeds), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
    with pytest.raises(clinfer.ClinferError, match="out of range"):
        session.run(None, feeds | {"n": np.array(48)})


def test_a_tiny_body_does_several_iterations_at_a_launch(device):
    body = "<body = b (int64 i, bool c, float[5] s) => (d, t) { d = Identity(c) u = Mul(s, x) t = Cos(u) }>"
    model = parse_model("float[5] x", f'n = Constant<value = int64 {{803}}>() y = Loop(n, "", x) {body}')
    session, x = clinfer.InferenceSession(model, device=device), np.linspace(0, 1, 5, dtype=np.float32)
    expected = functools.reduce(lambda state, _: np.cos(state * x), range(803), x)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=1e-5)
    assert session.stats.launches < 803 / 3
