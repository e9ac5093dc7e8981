import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession
from tests.small_models import assert_close, dense, make_feeds, parse_model, reference

ENCODER = (
    "float[batch, length, 16] x, float[16, 16] Weights, float[16] Scale",
    """q = MatMul(x, Weights) turned = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, turned) p = Softmax(s)
    a = MatMul(p, x) y = LayerNormalization(a, Scale)""",
)
HALVING = (  # as in a U-Net, the skip connection fits only if the length is even
    "float[1, 2, n] x",
    """down = MaxPool<kernel_shape = [2], strides = [2]>(x)
    scales = Constant<value_floats = [1.0, 1.0, 2.0]>()
    up = Resize(down, "", scales) y = Concat<axis = 1>(x, up)""",
)


def assert_right(session, model, **sizes):
    feeds = make_feeds(model, sizes)
    assert_close(session.run(None, feeds), reference(model, feeds))


def test_a_hundred_new_shapes_build_no_kernel_and_take_no_more_memory(device):
    model = parse_model(*ENCODER)
    session = InferenceSession(model, device=device)
    assert_right(session, model, batch=4, length=26)
    first = session.stats
    for batch in range(1, 5):
        for length in range(1, 26):
            assert_right(session, model, batch=batch, length=length)
    assert len(session._engine.loader.loaded()) == 1  # a warm cache would hide a second plan's builds
    assert session.stats.kernels_built == first.kernels_built
    assert session.stats.device_bytes <= first.device_bytes


def test_growing_shapes_leave_memory_at_what_the_largest_needs(cpu_device):
    model = parse_model(*ENCODER)
    grown, direct = (InferenceSession(model, device=cpu_device) for _ in range(2))
    for length in range(10, 301, 10):
        grown.run(None, make_feeds(model, {"batch": 4, "length": length}))
    direct.run(None, make_feeds(model, {"batch": 4, "length": 300}))
    assert grown.stats.device_bytes <= 1.25 * direct.stats.device_bytes


def test_a_size_may_be_zero(device):
    assert_right(InferenceSession(dense(), device=device), dense(), n=0)


def test_sizes_that_break_a_guard_are_refused_by_node_and_the_session_works_on(cpu_device):
    model = parse_model(*HALVING)
    session = InferenceSession(model, device=cpu_device)
    assert_right(session, model, n=8)
    with pytest.raises(ClinferError, match=r"\[1, 2, 9\].*'y'"):
        session.run(None, make_feeds(model, {"n": 9}))
    assert_right(session, model, n=12)
    assert len(session._engine.loader.loaded()) == 1


def test_open_sizes_that_were_taken_for_equal_may_still_broadcast(cpu_device):
    model = parse_model("float[n] x, float[m] z", "y = Add(x, z)")
    session = InferenceSession(model, device=cpu_device)
    for n, m in ((5, 5), (5, 1), (1, 7), (3, 3)):
        assert_right(session, model, n=n, m=m)
    with pytest.raises(ClinferError, match="'y'"):
        session.run(None, make_feeds(model, {"n": 2, "m": 3}))


@pytest.mark.parametrize(("start", "stop"), [(-1, 2**63 - 1), (0, 1), (2, 3), (-2, -1)])
def test_one_line_of_an_open_axis_broadcasts_over_it_with_one_plan(cpu_device, start, stop):
    bounds = f"start = Constant<value_ints = [{start}]>() stop = Constant<value_ints = [{stop}]>()"
    model = parse_model("float[n, m] x", f"{bounds} line = Slice(x, start, stop) y = Sub(x, line)")
    session = InferenceSession(model, device=cpu_device)
    for n in (3, 4, 9):
        assert_right(session, model, n=n, m=5)
    assert len(session._engine.loader.loaded()) == 1
    assert_right(session, model, n=0, m=5)


@pytest.mark.parametrize("frames", ["strided", "difference"])
def test_a_size_that_is_empty_for_short_inputs_can_be_a_product_s(device, frames):
    taken = {
        "strided": "a = Conv<strides = [320]>(x, Filters)",
        "difference": "s = Shape(z) skip = Slice(s, two, end) a = Slice(x, skip, end, two)",
    }
    model = parse_model(
        "float[1, 8, n] x, float[1, 8, m] z, float[8, 8, 400] Filters",
        f"two = Constant<value_ints = [2]>() end = Constant<value_ints = [{2**63 - 1}]>() {taken[frames]} "
        "turned = Transpose<perm = [0, 2, 1]>(a) y = MatMul(turned, a)",
    )
    assert_right(InferenceSession(model, device=device), model, n=1500, m=1490)


@pytest.mark.parametrize(("step", "segments"), [("Mod", 1), ("Div", 1), ("BitwiseAnd", 13)])
def test_a_dozen_reshapes_to_sizes_computed_in_int32(cpu_device, step, segments):
    other = {"Mod": "Add(a#, a#)", "Div": "Div(a#, a#)", "BitwiseAnd": "Identity(a#)"}[step]
    layer = f"""s# = Shape(x#) a# = Cast<to = 6>(s#) o# = {other} b# = {step}(a#, o#) c# = Cast<to = 7>(b#)
    r# = Reshape(x#, c#) x$ = Sin(r#) """
    layers = "".join(layer.replace("#", str(n)).replace("$", str(n + 1)) for n in range(12))
    model = parse_model("float[n, h, w] x0", layers, "x12")
    session = InferenceSession(model, device=cpu_device, fallback="error")
    assert_right(session, model, n=2, h=3, w=5)
    assert len(session._engine.loader.loaded()[0].executor.plan.segments) == segments


def test_an_input_that_decides_axes_gets_a_plan_for_each_value(cpu_device):
    model = parse_model("float[3, 4] x, int64[1] axes", "y = ReduceSum<keepdims = 0>(x, axes)")
    session, x = InferenceSession(model, device=cpu_device, fallback="error"), make_feeds(model, {})["x"]
    for axis in (0, 1, 0):
        assert_close(session.run(None, {"x": x, "axes": np.array([axis])}), [x.sum(axis)])
