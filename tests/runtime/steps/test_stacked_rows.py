import numpy as np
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
