"""A plan's assumptions are checked, and a run that breaks one is answered from another plan."""

import os
from dataclasses import replace

import numpy as np
import onnx
import pytest

from clinfer import ClinferError, InferenceSession, compile_bundle
from clinfer.device.programs import build_programs
from clinfer.device.records import RECORDS
from clinfer.runtime.precautions import HALF_SUMS
from clinfer.tools.workbench import launched_choices
from tests.small_models import assert_close, check, dense, normal, parse_model, reference, with_constants

EYE = np.eye(64, dtype=np.float32)
LARGE, ORDINARY = {"x": np.full((2, 64), 3e4, np.float32)}, {"x": normal(2, 64)}


@pytest.fixture(params=["portable", pytest.param("nvidia", marks=pytest.mark.nvidia)])
def gpu(request):
    return request.getfixturevalue(f"{request.param}_device")


def feed_forward():
    """No two are the same model, since the cache remembers what each has learnt."""
    model = with_constants(
        "float[n, 64] x", "p = MatMul(x, w) q = Relu(p) y = MatMul(q, v)", w=EYE * 3, v=EYE / 1024
    )
    model.doc_string = os.urandom(8).hex()
    return model


def test_an_overflow_is_answered_in_fp32_and_remembered(gpu):
    model = feed_forward()
    session = InferenceSession(model, device=gpu, precision="fp16")
    session.run(None, ORDINARY)
    assert not session._engine.plans.precautions.wide
    assert_close(session.run(None, LARGE), reference(model, LARGE), 2e-3)
    assert session._engine.plans.precautions.wide == ("q",)
    later = InferenceSession(model, device=gpu, precision="fp16")
    assert_close([later.run_on_device(None, LARGE)[0].numpy()], reference(model, LARGE), 2e-3)


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[4, 64] x, float[64, 64] W", "y = MatMul(x, W)"),
        ("float[4, 64] x, float[64, 32] z", "y = MatMul(x, z)"),
        ("float[4, 64] z, float[64, 32] x", "y = MatMul(z, x)"),
        (
            "float[2, 9, 16] z, float[2, 16, 9] k, float[2, 9, 16] x",
            "s = MatMul(z, k) p = Softmax(s) y = MatMul(p, x)",
        ),
    ],
)
def test_an_input_too_large_for_half_is_right(gpu, inputs, nodes):
    model = parse_model(inputs, nodes)
    feeds = {
        item.name: normal(*(size.dim_value for size in item.type.tensor_type.shape.dim))
        for item in model.graph.input
    }
    check(model, gpu, feeds=feeds | {"x": feeds["x"] * 1e6}, tolerance=4e-3, precision="fp16")


def test_an_infinite_input_costs_the_session_nothing(gpu):
    session = InferenceSession(feed_forward(), device=gpu, precision="fp16")
    session.run(None, {"x": np.full((2, 64), np.inf, np.float32)})
    assert not session._engine.plans.precautions.wide


@pytest.mark.parametrize("way", ["numpy", "to_pyopencl", "synchronize", "another model"])
def test_after_run_on_device_an_overflow_is_an_error_and_the_next_run_is_right(gpu, way):
    model = feed_forward()
    session = InferenceSession(model, device=gpu, precision="fp16")
    other = InferenceSession(parse_model("float[n, 64] x", "y = Neg(x)"), device=gpu)
    (result,) = session.run_on_device(None, LARGE)
    ways = {"synchronize": session.synchronize, "another model": lambda: other.run(None, {"x": result})}
    with pytest.raises(ClinferError, match=r"'q'.*too large for fp16"):
        (ways.get(way) or getattr(result, way))()
    assert_close([session.run_on_device(None, LARGE)[0].numpy()], reference(model, LARGE), 2e-3)


def test_a_bundle_keeps_what_its_examples_taught(gpu, tmp_path):
    model = feed_forward()
    compile_bundle(model, tmp_path / "model.clinfer", device=gpu, precision="fp16", examples=[LARGE])
    (result,) = InferenceSession(tmp_path / "model.clinfer", device=gpu).run_on_device(None, LARGE)
    assert_close([result.numpy()], reference(model, LARGE), 2e-3)


def test_a_bundle_has_its_own_precision_unless_another_is_asked_for(gpu, tmp_path):
    model, feeds, path = dense(), {"x": normal(5, 8)}, tmp_path / "model.clinfer"
    compile_bundle(model, path, device=gpu, precision="fp16")
    (rounded,), (expected,) = InferenceSession(path, device=gpu).run(None, feeds), reference(model, feeds)
    assert 1e-5 < np.abs(rounded - expected).max() < 1e-2
    with pytest.warns(match="built again"):
        assert_close(InferenceSession(path, device=gpu, precision="fp32").run(None, feeds), [expected])


@pytest.mark.usefixtures("uncached_plans")
def test_half_sums_that_overflow_are_given_up(gpu_family_device):
    if not gpu_family_device.listing.has("cl_khr_fp16"):
        pytest.skip("needs half arithmetic")
    model = with_constants("float[40, 64] x", "y = MatMul(x, w)", w=np.full((64, 16), 0.99, np.float32))
    model.doc_string = os.urandom(8).hex()
    small, large = {"x": normal(40, 64)}, {"x": np.full((40, 64), 3e4, np.float32)}
    session = check(model, gpu_family_device, feeds=small, tolerance=4e-3, precision="fp16")
    assert not session._engine.plans.precautions.avoided
    assert_close(session.run(None, large), reference(model, large), 1e-3)
    assert session._engine.plans.precautions.avoided == (HALF_SUMS,)


@pytest.mark.usefixtures("uncached_plans")
def test_weighted_values_that_overflow_as_halves_are_added_again_as_floats(gpu_family_device):
    model = parse_model(
        "float16[1, 40, 16] q, float16[1, 16, 40] k, float16[1, 40, 16] v",
        "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
    )
    model.doc_string = os.urandom(8).hex()
    shapes = {"q": (1, 40, 16), "k": (1, 16, 40), "v": (1, 40, 16)}
    feeds = {name: np.full(shape, 3e4 * (name == "v"), np.float16) for name, shape in shapes.items()}
    session = InferenceSession(model, device=gpu_family_device, precision="fp16")
    assert_close(session.run(None, feeds), [feeds["v"]], 1e-3)
    assert session._engine.plans.precautions.avoided == (HALF_SUMS,)


@pytest.mark.usefixtures("uncached_plans")
@pytest.mark.parametrize("refused", [pytest.param("__local", marks=pytest.mark.refuses_kernels), "__kernel"])
def test_a_kernel_that_does_not_build_gives_way_to_the_next_choice(portable_device, monkeypatch, refused):
    def spoilt(context, sources, progress):
        broken = [replace(item, text=item.text.replace(refused, "no such word")) for item in sources]
        try:
            return build_programs(context, broken, progress)
        except ClinferError as error:
            error.refused = [sources[broken.index(item)] for item in error.refused]
            raise

    monkeypatch.setattr("clinfer.device.early.build_programs", spoilt)
    monkeypatch.setattr("clinfer.device.early.find_kept", lambda *_: {})  # other tests keep sound builds
    model = parse_model("float[256, 256] x, float[256, 256] W", "y = MatMul(x, W)")
    device = replace(
        portable_device, capabilities=replace(portable_device.capabilities, fast_local_memory=True)
    )
    if refused == "__kernel":
        with pytest.raises(ClinferError, match="could not build"):
            check(model, device)
    else:
        assert "gpu-register-tiles" in "".join(launched_choices(check(model, device)._engine))


def test_a_size_of_one_that_only_the_run_tells_broadcasts(device):
    model = parse_model("float[n] x, float[m] z", "i = NonZero(x) f = Cast<to = 1>(i) y = Add(f, z)")
    session = InferenceSession(model, device=device)
    for x in ([1, 2, 3], [0, 0, 5], [4, 4, 0, 4]):
        feeds = {"x": np.float32(x), "z": normal(3)}
        assert_close(session.run(None, feeds), reference(model, feeds))
    with pytest.raises(ClinferError, match=r"Node 'y' \(Add\) can't run on 'f' \[1, 2\], 'z' \[3\]"):
        session.run(None, {"x": np.float32([1, 1]), "z": normal(3)})


def test_arithmetic_on_sizes_keeps_its_64_bits(cpu_device):
    model = parse_model("float[n] x", "s = Shape(x) a = Mul(s, s) b = Mul(a, s) y = Add(b, s)")
    session = InferenceSession(model, device=cpu_device)
    for count in (5, 70_000):
        assert session.run(None, {"x": np.zeros(count, np.float32)})[0] == count**3 + count


def test_a_size_computed_in_floats_rounds_as_the_model_does(cpu_device):
    nodes = "s = Shape(x) f = Cast<to = 1>(s) p = Mul(f, share) k = Cast<to = 7>(p) y = Slice(x, zero, k)"
    model = with_constants("float[n] x", nodes, share=np.float32(0.7), zero=np.int64([0]))
    session = InferenceSession(model, device=cpu_device)
    for count in range(1, 200):
        assert len(session.run(None, {"x": normal(count)})[0]) == int(np.float32(count) * np.float32(0.7))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Div(x, k)",
        "a = Mul(x, k) y = Div(a, k)",
        "y = Cast<to = 1>(x)",
        "y = Gather(x, zero)",
        "y = CumSum(x, zero)",
        "y = ReduceSum(x)",
        "y = ArgMax(x)",
        "y = Pow(x, two)",
    ],
)
def test_without_64_bit_integers_a_timestamp_fails_by_name(cpu_device, nodes):
    model = with_constants("int64[2] x", nodes, k=np.int64(1000), zero=np.int64(0), two=np.int64(2))
    session = check(model, cpu_device.restricted(RECORDS["powervr"]), feeds={"x": np.int64([-7000, 40_000])})
    with pytest.raises(ClinferError, match=r"Node '.*y.*' met an integer beyond 32 bits"):
        session.run(None, {"x": np.int64([1_767_000_000_000, 1_767_003_600_000])})


def test_without_64_bit_integers_a_huge_value_can_still_be_bounded_and_compared(cpu_device):
    nodes = "c = Clip(x, low, high) g = Greater(x, high) y = Where(g, low, c)"
    model = with_constants("int64[3] x", nodes, low=np.int64(-5), high=np.int64(9))
    check(model, cpu_device.restricted(RECORDS["powervr"]), feeds={"x": np.int64([2**62, 3, -(2**40)])})


def test_an_overflowed_value_that_would_choose_a_plan_is_an_error(gpu):
    first = feed_forward()
    first.graph.node.append(onnx.helper.make_node("Size", ["y"], ["count"]))
    first.graph.output.add().name = "count"
    _, count = InferenceSession(first, device=gpu, precision="fp16").run_on_device(None, LARGE)
    second = InferenceSession(parse_model("float[2, 2] x, int64 axis", "y = CumSum(x, axis)"), device=gpu)
    with pytest.raises(ClinferError, match="too large for fp16"):
        second.run(None, {"x": normal(2, 2), "axis": count})


@pytest.mark.parametrize("nodes", ["y = Pow(two, x)", "y = Pow(x, x)", "y = BitwiseAnd(x, mask)"])
def test_without_64_bit_integers_small_results_are_not_refused(cpu_device, nodes):
    model = with_constants("int64[3] x", nodes, two=np.int64(2), mask=np.int64(0xFFFFFFFF))
    check(model, cpu_device.restricted(RECORDS["powervr"]), feeds={"x": np.int64([3, 5, 8])}, tolerance=0)
