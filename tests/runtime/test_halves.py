"""A large input crosses the bus as halves, where that changes no answer."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession, host
from clinfer.assess.selftest.cases import parse_model
from clinfer.device import copying
from clinfer.device.staging import Pinned
from clinfer.runtime import halves
from tests.small_models import GPU, assert_close, normal, plan, reference

IMAGES = "float[n, 3, 101, 103] x, float[8, 3, 3, 3] Stem"
CONVOLVED = "y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, Stem)"
CAST = "h = Cast<to=10>(x) f = Cast<to=1>(h) y = Neg(f)"
MANY = 19  # images, whose elements fill no last vector


@pytest.fixture(params=["portable", pytest.param("nvidia", marks=pytest.mark.nvidia)])
def card(request):
    if "f16c" not in host.instruction_sets():
        pytest.skip("needs F16C")
    device = request.getfixturevalue(f"{request.param}_device")
    return replace(device, capabilities=replace(device.capabilities, shares_host_memory=False))


def sent_and_given(session, x, run="run"):
    before = session.stats.bytes_to_device
    (y,) = getattr(session, run)(None, {"x": x})
    return (session.stats.bytes_to_device - before) / x.nbytes, np.asarray(y)


@pytest.mark.parametrize("run", ["run", "run_on_device"])
@pytest.mark.parametrize("images, share", [(MANY, 0.5), (150, 0.5), (2, 1)])
def test_half_the_bytes_give_the_same_bits(card, run, images, share):
    session = InferenceSession(parse_model(IMAGES, CONVOLVED), device=card, precision="fp16")
    x = normal(images, 3, 101, 103)[::-1]
    sent, y = sent_and_given(session, x, run)
    assert sent == share
    np.testing.assert_array_equal(y, session.run(None, {"x": session.to_device(x)})[0])


@pytest.mark.parametrize("helpers", [0, 3])
def test_the_host_rounds_every_float_as_a_cast_does(card, helpers, monkeypatch):
    monkeypatch.setattr(copying, "_helpers", lambda: helpers)
    session = InferenceSession(parse_model("float[n] x", CAST), device=card)
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    around = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)  # the ties and their neighbours
    x = (every.view(np.uint32) + around[:, None]).view(np.float32).ravel()
    with np.errstate(all="ignore"):
        x = np.resize(x[~np.isfinite(x) | (abs(x) < 65520)], 1_000_003)
        sent, y = sent_and_given(session, x)
        assert sent == 0.5
        np.testing.assert_array_equal(y, -x.astype(np.float16))


@pytest.mark.parametrize("place", [0, 300_001, -1])
def test_a_value_too_large_for_a_half_is_answered_in_floats(card, place, own_cache):
    model, x = parse_model(IMAGES, CONVOLVED), normal(MANY, 3, 101, 103)
    x.flat[place] = -65520
    session = InferenceSession(model, device=card, precision="fp16")
    assert_close(session.run(None, {"x": x}), reference(model, {"x": x}), 1e-3)
    assert sent_and_given(session, x)[0] == 1


def test_a_plan_for_other_sizes_gets_the_digits_that_it_reads(card):
    model = parse_model("float[n, s, 64] x, float[m, 64, t] k", "y = MatMul(x, k)")
    session = InferenceSession(model, device=card, precision="fp16")
    feeds = {"x": normal(8, 1024, 64), "k": normal(1, 64, 1)}
    on_device = {name: session.to_device(array) for name, array in feeds.items()}
    np.testing.assert_array_equal(session.run(None, feeds), session.run(None, on_device))


def test_halves_need_no_more_memory_than_floats(card, monkeypatch):
    model, x = parse_model(IMAGES, CONVOLVED), normal(MANY, 3, 101, 103)
    with monkeypatch.context() as patch:
        patch.setattr(halves, "LEAST_HALVED", 1 << 30)
        plain = InferenceSession(model, device=card, precision="fp16")
        expected = plain.run(None, {"x": x})
    session = InferenceSession(model, device=card, precision="fp16", memory_limit=plain.stats.device_bytes)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, {"x": x}), expected)


def test_pinned_memory_outlives_a_failed_upload(card, monkeypatch):
    def fail(*_, **__):
        raise ClinferError("no launch")

    session, kept = InferenceSession(parse_model(IMAGES, CONVOLVED), device=card, precision="fp16"), []
    monkeypatch.setattr(halves.Kernel, "launch", fail)
    monkeypatch.setattr(halves.Link, "hold", lambda link, *items: (link.drain(), kept.extend(items)))
    with pytest.raises(ClinferError, match="no launch"):
        session.run_on_device(None, {"x": normal(MANY, 3, 101, 103)})
    assert [type(item) for item in kept] == [Pinned]


def test_threads_get_their_own_answers(card):
    session = InferenceSession(parse_model(IMAGES, CONVOLVED), device=card, precision="fp16")
    batches = normal(9, 40, 3, 101, 103)
    alone = [session.run(None, {"x": session.to_device(x)}) for x in batches]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal([*pool.map(lambda x: session.run(None, {"x": x}), batches)], alone)


@pytest.mark.parametrize(
    "inputs, nodes, record, precision",
    [
        (IMAGES, CONVOLVED, GPU, "fp32"),
        (IMAGES, CONVOLVED, replace(GPU, shares_host_memory=True), "fp16"),
        (IMAGES.replace("[n", "[2"), CONVOLVED, GPU, "fp16"),
        (IMAGES, "m = Constant<value_float=1000.0>() c = Sub(x, m) y = Conv(c, Stem)", GPU, "fp16"),
        (IMAGES, "c = Conv(x, Stem) m = ReduceMax(x) y = Add(c, m)", GPU, "fp16"),
        (IMAGES, "h = Cast<to=10>(x) f = Cast<to=1>(h) y = Sub(x, f)", GPU, "fp16"),
        (
            IMAGES,
            "z = Constant<value_float=0.0>() p = Greater(x, z) c = Where(p, z, x) y = Conv(c, Stem)",
            GPU,
            "fp16",
        ),
        (IMAGES, "h = Cast<to=16>(x) y = Cast<to=1>(h)", GPU, "fp16"),
    ],
    ids=["fp32", "no bus", "small", "centred", "reduced too", "its rounding error", "compared", "bfloat16"],
)
def test_other_inputs_keep_their_digits(inputs, nodes, record, precision):
    assert plan(parse_model(inputs, nodes), record, precision=precision).halving is None


def test_a_choice_between_two_casts_keeps_the_digits_that_its_test_reads():
    casts = "g = Cast<to=10>(x) a = Cast<to=1>(g) h = Cast<to=10>(w) b = Cast<to=1>(h) "
    model = parse_model("float[n] x, float[n] w", casts + "p = Greater(x, a) y = Where(p, a, b)")
    assert plan(model, GPU).halving.inputs == (1,)
