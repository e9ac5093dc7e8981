"""A card starts on a large input from the host before all of it has arrived."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.assess.selftest.cases import make_feeds, parse_model
from clinfer.compiler import halving, heads
from clinfer.device import background, copying, early
from clinfer.engine.session import engine_of
from clinfer.runtime import executor
from clinfer.runtime.plan import launches_in
from tests.networks import mobilenet
from tests.small_models import GPU, assert_close, normal, plan, reference

ROWS = "float[8, 24, 32] x, float[32, 32] First, float[32, 32] Second, float[32] Scale"
LAST = " y = MatMul(c, Second)"
SEPARABLE = {
    "convolutions": (
        "float[8, 3, 20, 20] x, float[16, 3, 3, 3] Stem, float[16, 16, 3, 3] Mix",
        "a = Conv<pads=[1, 1, 1, 1]>(x, Stem) b = Relu(a) "
        "c = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(b) "
        "d = Conv<pads=[1, 1, 1, 1]>(c, Mix) e = Add(d, c) y = Conv(e, Mix)",
    ),
    "attention": (
        ROWS,
        "q = MatMul(x, First) k = Transpose<perm=[0, 2, 1]>(q) s = MatMul(q, k) w = Softmax(s) "
        "m = MatMul(w, q) c = LayerNormalization(m, Scale)" + LAST,
    ),
    "a later layer reads another input": (
        ROWS + ", float[8, 1, 32] shift",
        "a = MatMul(x, First) b = MatMul(a, Second) c = Add(b, shift)" + LAST,
    ),
    "three pieces": (ROWS.replace("[8", "[9"), "c = MatMul(x, First)" + LAST),
}
INTS = "first = Constant<value_ints=[0]>() back = Constant<value_ints=[-1]>() "
MIXING = {
    "a mean of all": INTS + "m = ReduceMean(a, first) b = Sub(a, m)",
    "reversed": INTS + "end = Constant<value_ints=[-9]>() b = Slice(a, back, end, first, back)",
    "the row before": INTS + "pads = Constant<value_ints=[1, 0, 0, 0, 0, 0]>() p = Pad(a, pads) "
    "n = Slice(p, first, back, first) b = Add(a, n)",
    "looked up": "order = Constant<value_ints=[7, 0, 3, 3, 1, 6, 2, 5]>() b = Gather(a, order)",
    "a softmax across": "b = Softmax<axis=0>(a)",
    "transposed": "b = Transpose<perm=[1, 0, 2]>(a)",
}


@pytest.fixture(autouse=True)
def _any_input_is_large(uncached_plans, monkeypatch):
    monkeypatch.setattr(heads, "_LEAST_PIECE", 1)
    monkeypatch.setattr(heads, "_BYTES", 8)


@pytest.fixture(params=["portable", pytest.param("nvidia", marks=pytest.mark.nvidia)])
def card(request):
    """Without chains, which would take layers as small as these."""
    device = request.getfixturevalue(f"{request.param}_device")
    return replace(device, capabilities=replace(device.capabilities, shares_host_memory=False, chains=False))


def counted(session, feeds):
    before = session.stats.launches
    return session.run(None, feeds), session.stats.launches - before


def check(model, card, precision="fp32"):
    """Twice, so that pieces left by one run would show in the next."""
    session, feeds = InferenceSession(model, device=card, precision=precision), make_feeds(model, {})
    for feeds in feeds, {name: array[::-1] for name, array in feeds.items()}:  # noqa: B020
        whole, launches = counted(session, {name: session.to_device(item) for name, item in feeds.items()})
        in_pieces, more_launches = counted(session, feeds)
        assert more_launches > launches
        assert_close(in_pieces, reference(model, feeds), 2e-5 if precision == "fp32" else 1e-2)
        np.testing.assert_array_equal(in_pieces, whole)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", SEPARABLE)
def test_pieces_give_the_bits_that_the_whole_does(name, precision, card):
    check(parse_model(*SEPARABLE[name]), card, precision)


def test_a_window_is_cut_with_its_product(card):
    model = mobilenet(side=16, batch=8).model()
    check(model, card, "fp16")
    piece = launches_in(plan(model, card.capabilities, precision="fp16").plan.head.plan)
    assert any(sum(node.startswith("Conv") for node in launch.nodes) == 2 for launch in piece)


@pytest.mark.parametrize("name", MIXING)
def test_a_layer_that_mixes_the_rows_waits_for_them_all(name, card):
    check(parse_model(ROWS, f"a = MatMul(x, First) {MIXING[name]} c = MatMul(b, First)" + LAST), card)


@pytest.mark.parametrize(
    "inputs, nodes, record",
    [
        (ROWS, "c = MatMul(x, First)" + LAST, replace(GPU, shares_host_memory=True)),
        (ROWS.replace("[8", "[n"), "c = MatMul(x, First)" + LAST, GPU),
        (ROWS.replace("[8", "[7"), "c = MatMul(x, First)" + LAST, GPU),
        (ROWS, "a = MatMul(x, First) b = MatMul(a, Second) y = Add(b, x)", GPU),
        (ROWS + ", float[8, 1, 32] shift", "a = MatMul(x, First) c = Add(a, shift)" + LAST, GPU),
        (ROWS + ", float[8, 1, 32] Shift", "a = MatMul(x, First) c = Add(a, Shift)" + LAST, GPU),
        (ROWS, "c = MatMul(x, First)" + LAST, replace(GPU, launch_flops=1 << 30)),
    ],
    ids=[
        "no bus",
        "an open size",
        "no equal pieces",
        "the last layer reads it too",
        "the first reads two",
        "a weight for each row",
        "a watchdog",
    ],
)
def test_other_inputs_go_whole(inputs, nodes, record):
    assert plan(parse_model(inputs, nodes), record).plan.head is None


def test_an_overflow_in_the_last_piece_is_noticed(card):
    model = parse_model(*SEPARABLE["convolutions"])
    session, x = InferenceSession(model, device=card, precision="fp16"), normal(8, 3, 20, 20)
    x[7] *= 1e6
    assert_close(session.run(None, {"x": x}), reference(model, {"x": x}), 1e-2)


@pytest.mark.parametrize("image", [0, 7])
def test_pieces_go_as_halves_until_one_does_not_fit(card, image, own_cache, monkeypatch):
    if not copying.can_halve():
        pytest.skip("needs F16C")
    monkeypatch.setattr(halving, "LEAST_HALVED", 1)
    model = parse_model(*SEPARABLE["convolutions"])
    check(model, card, "fp16")
    session, x = InferenceSession(model, device=card, precision="fp16"), normal(8, 3, 20, 20)
    before = session.stats.bytes_to_device
    session.run(None, {"x": x})
    assert session.stats.bytes_to_device - before == x.nbytes // 2
    x[image, 2, 19, 19] = 70_000
    assert_close(session.run(None, {"x": x}), reference(model, {"x": x}), 1e-2)


def test_a_bad_index_in_a_piece_names_its_node_and_spares_later_runs(card):
    inputs = "int64[8, 24] ids, float[7, 32] Table, float[32, 32] First, float[32, 32] Second"
    model = parse_model(inputs, "a = Gather(Table, ids) c = MatMul(a, First)" + LAST)
    session, ids = InferenceSession(model, device=card), np.arange(8 * 24).reshape(8, 24) % 7
    assert engine_of(session).loader.usual().executor.plan.head
    with pytest.raises(ClinferError, match="Node 'a' met an index"):
        session.run(None, {"ids": np.where(np.arange(8)[:, None] == 5, 7, ids)})
    assert_close(session.run(None, {"ids": ids}), reference(model, {"ids": ids}))


def test_pieces_need_no_more_memory_than_the_whole(card):
    model = parse_model(*SEPARABLE["convolutions"])
    plain, feeds = InferenceSession(model, device=card), make_feeds(model, {})
    expected = plain.run(None, {"x": plain.to_device(feeds["x"])})
    session = InferenceSession(model, device=card, memory_limit=plain.stats.device_bytes)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, feeds), expected)


def test_the_host_goes_on_after_a_head(card):
    model = parse_model(ROWS, "a = MatMul(x, First) b = MatMul(a, Second) c = Relu(b) y = NonZero(c)")
    session, feeds = InferenceSession(model, device=card), make_feeds(model, {})
    whole, launches = counted(session, {"x": session.to_device(feeds["x"])})
    in_pieces, more_launches = counted(session, feeds)
    assert more_launches > launches
    np.testing.assert_array_equal(in_pieces, whole)


@pytest.mark.parametrize("use", ["f = Cast<to=1>(s) c = Div(a, f)", "p = Gather(Second, s) c = Add(a, p)"])
def test_a_layer_that_uses_another_inputs_open_size_goes_whole(use, card):
    model = parse_model(
        ROWS + ", float[n, 4] past", f"s = Shape<end=1>(past) a = MatMul(x, First) {use}" + LAST
    )
    feeds = make_feeds(model, {"n": 5})
    assert_close(InferenceSession(model, device=card).run(None, feeds), reference(model, feeds))


def test_launches_that_a_chain_may_replace_are_no_head():
    nodes = "a = MatMul(x, First) b = MatMul(a, Second) q = MatMul(other, First) t = Transpose(q) "
    nodes += "y = MatMul(b, t)"
    model, record = parse_model(ROWS + ", float[n, 32] other", nodes), replace(GPU, local_memory=64 << 10)
    assert plan(model, record).plan.head
    assert not plan(model, replace(record, chains=True, compute_units=32)).plan.head


def test_a_piece_that_the_device_cannot_run_leaves_the_input_whole(card, monkeypatch):
    def refuse(launch, *_):
        raise executor.WorkGroupTooLarge(1, launch.choice)

    model = parse_model(*SEPARABLE["three pieces"])
    session, feeds = InferenceSession(model, device=card), make_feeds(model, {})
    monkeypatch.setattr(executor, "kernel_for", refuse)
    assert_close(session.run(None, feeds), reference(model, feeds))


def test_steps_that_have_no_launch_do_not_change_what_a_head_hands_over():
    layers = "a = MatMul(x, First) b = MatMul(a, Second) c = MatMul(b, First)" + LAST
    empty = "e = Relu(none) f = Softmax(e) g = Softmax<axis=0>(f) "
    plain, with_empty = parse_model(ROWS, layers), parse_model(ROWS + ", float[0, 4] none", empty + layers)
    with_empty.graph.output.insert(0, onnx.ValueInfoProto(name="g"))
    ours, theirs = (plan(model, GPU).plan.head for model in (with_empty, plain))
    assert len([*launches_in(ours.plan)]) == len([*launches_in(theirs.plan)])
    assert len(ours.results) == len(theirs.results) == 1


def test_threads_get_their_own_answers(card):
    model = parse_model(*SEPARABLE["attention"])
    session, batches = InferenceSession(model, device=card), normal(24, 8, 24, 32)
    alone = [session.run(None, {"x": x}) for x in batches]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal([*pool.map(lambda x: session.run(None, {"x": x}), batches)], alone)


def test_a_first_result_does_not_wait_for_the_pieces_kernels(card, own_cache, monkeypatch):
    monkeypatch.setattr(InferenceSession, "_answers_early", True)
    monkeypatch.setattr(early, "FEWEST_SOURCES", 1)
    monkeypatch.setattr(background, "_HEAD_START", 60)
    monkeypatch.setattr(background, "_builders", {})
    model = parse_model(*SEPARABLE["three pieces"])
    session, feeds = InferenceSession(model, device=card), make_feeds(model, {})
    first, launches = counted(session, feeds)
    assert (session.stats.kernels_built, launches) == (1, 2)
    session.warm_up()
    session.run(None, feeds)
    later, launches = counted(session, feeds)
    assert launches == 4
    np.testing.assert_array_equal(first, later)
