import re
from dataclasses import replace

import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.compiler import launches
from clinfer.compiler.kernels.gpu.chain import write_chain
from clinfer.device.programs import build_programs
from clinfer.device.records import RECORDS
from clinfer.runtime.precautions import HALF_SUMS
from tests.compiler.kernels.test_lookalikes import unrolled
from tests.compiler.ops.models import assert_like_onnx_runtime
from tests.small_models import (
    NVIDIA,
    assert_close,
    launches_of,
    make_feeds,
    parse_model,
    plan,
    reference,
    sizes_of,
)

CHAINING = replace(NVIDIA, chains=True)


def layers(rows, repeats):
    weights = ", ".join(f"float[64, 64] W{n}, float[64] Scale{n}" for n in range(repeats))
    body = " ".join(
        f"p{n} = MatMul(x{n}, W{n}) r{n} = Add(p{n}, x{n}) x{n + 1} = LayerNormalization(r{n}, Scale{n})"
        for n in range(repeats)
    )
    return parse_model(
        f"int64[{rows}] ids, float[50, 64] Table, {weights}",
        f"x0 = Gather(Table, ids) {body} y = Neg(x{repeats})",
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 4e-3)])
def test_a_chain_gives_each_run_its_own_answer(chaining_device, precision, tolerance):
    model = layers(37, 2)
    session = InferenceSession(model, device=chaining_device, precision=precision)
    for seed in range(20):
        feeds = {"ids": np.random.default_rng(seed).integers(0, 50, 37)}
        assert_close(session.run(None, feeds), reference(model, feeds), tolerance)
    assert session.stats.launches == 20


def test_open_sizes_leave_the_chain_when_they_outgrow_it(chaining_device):
    model = layers("n", 1)
    session, counts = InferenceSession(model, device=chaining_device), []
    for rows in (5, 0, 30_000, 33):
        feeds, before = make_feeds(model, {"n": rows}), session.stats.launches
        assert_close(session.run(None, feeds), reference(model, feeds))
        counts.append(session.stats.launches - before)
    assert counts == [1, 0, 3, 1]


def test_a_bad_index_inside_a_chain_is_reported(chaining_device):
    model = layers(37, 2)
    session = InferenceSession(model, device=chaining_device)
    with pytest.raises(ClinferError, match="x0"):
        session.run(None, {"ids": np.full(37, 50)})
    feeds = {"ids": np.arange(37)}
    assert_close(session.run(None, feeds), reference(model, feeds))


def test_a_launch_names_few_buffers_however_many_layers_it_runs():
    (launch,) = launches_of(plan(layers(128, 40), CHAINING, precision="fp16"))
    assert len(launch.listed) == 81
    assert len(launch.arguments) <= 6


@pytest.mark.parametrize(("rows", "count"), [(196, 1), (6272, 5)])
def test_layers_that_need_large_tiles_are_launched_apart(rows, count):
    weights = ", ".join(f"float[256, 1024] Up{n}, float[1024, 256] Down{n}" for n in range(2))
    body = " ".join(f"u{n} = MatMul(x{n}, Up{n}) x{n + 1} = MatMul(u{n}, Down{n})" for n in range(2))
    model = parse_model(f"float[{rows}, 256] x0, {weights}", f"{body} y = Relu(x2)")
    record = replace(CHAINING, compute_units=132, local_memory=226 << 10)
    assert len(launches_of(plan(model, record, precision="fp16"))) == count


def test_very_many_layers_share_their_chains():
    compiled = plan(layers(128, 300), CHAINING, precision="fp16")
    assert len(launches_of(compiled)) <= 8
    assert len(compiled.sources) <= 3


@pytest.mark.parametrize("rows", [37, "n"])
def test_members_that_share_a_function_get_their_own_buffers(chaining_device, rows):
    model = layers(rows, 7)
    session, feeds = InferenceSession(model, device=chaining_device), {"ids": np.arange(37)}
    session.warm_up()
    assert_close(session.run(None, feeds), reference(model, feeds))
    assert session.stats.launches == 1


def test_members_that_share_a_function_keep_their_own_starts(chaining_device):
    assert_like_onnx_runtime(unrolled(5), chaining_device)


def test_members_with_one_source_keep_their_own_numbers_of_work_groups(chaining_device):
    inputs = ", ".join(f"float[{n}, 16, 32] a{n}, float[{n}, 32, 16] b{n}" for n in (2, 5, 3))
    model = parse_model(inputs, " ".join(f"y{n} = MatMul(a{n}, b{n})" for n in (2, 5, 3)), "y2, y5, y3")
    session, feeds = InferenceSession(model, device=chaining_device), make_feeds(model, {})
    assert_close(session.run(None, feeds), reference(model, feeds))


def test_a_chain_has_few_functions_even_where_their_sources_are_equal():
    batches = range(2, 32)
    inputs = ", ".join(f"float[{n}, 16, 32] a{n}, float[{n}, 32, 16] b{n}" for n in batches)
    nodes = " ".join(f"y{n} = MatMul(a{n}, b{n})" for n in batches)
    compiled = plan(parse_model(inputs, nodes, ", ".join(f"y{n}" for n in batches)), CHAINING)
    assert max(source.text.count("if (function == ") for source in compiled.sources) == 12


def test_a_member_whose_half_sums_overflow_blames_its_own_nodes():
    compiled = plan(layers(37, 6), replace(RECORDS["amd-vega"], chains=True), precision="fp16")
    (launch,) = launches_of(compiled)
    blamed = [
        report.node for report in launch.reports if report.remedy and HALF_SUMS in report.remedy.avoided
    ]
    assert [node.split(" + ")[0] for node in blamed] == [f"p{n}" for n in range(6)]


def test_weights_are_found_in_several_arenas(chaining_device):
    model, feeds = layers(37, 7), {"ids": np.arange(37)}
    device = chaining_device.restricted(replace(chaining_device.capabilities, max_allocation=40_000))
    session = InferenceSession(model, device=device)
    assert_close(session.run(None, feeds), reference(model, feeds))
    (loaded,) = session._engine.loader.loaded()
    assert len({part.whole for part in loaded.shared.constants}) == 4


@pytest.mark.usefixtures("own_cache")
def test_a_chain_whose_wait_runs_out_is_given_up_for_good(chaining_device, monkeypatch):
    def without_the_first(context, sources, progress):
        skipping = "units + get_group_id(0)", "units + get_group_id(0) + 1"
        return build_programs(
            context, [replace(item, text=item.text.replace(*skipping)) for item in sources], progress
        )

    monkeypatch.setattr("clinfer.device.early.build_programs", without_the_first)
    model, feeds = layers(300, 4), {"ids": np.arange(300) % 50}
    for _ in range(2):
        session = InferenceSession(model, device=chaining_device)
        assert_close(session.run(None, feeds), reference(model, feeds))
        assert session._engine.plans.precautions.avoided == ("gpu-chain",)
    assert session.stats.launches == 9


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize("rows", [300, "n"])
def test_one_track_can_take_every_work_group_in_turn(chaining_cpu, monkeypatch, rows):
    monkeypatch.setattr(launches, "write_chain", lambda *given: replace(write_chain(*given), work_groups=1))
    model, feeds = layers(rows, 3), {"ids": np.arange(300) % 50}
    session = InferenceSession(model, device=chaining_cpu)
    session.warm_up()
    for _ in range(2):
        assert_close(session.run(None, feeds), reference(model, feeds))
    assert session.stats.launches == 2


@pytest.mark.parametrize(("rows", "tracks"), [(128, 2), (3000, 3)])
def test_a_unit_takes_one_work_group_with_a_third_track_only_for_long_levels(rows, tracks):
    record = replace(CHAINING, compute_units=132, local_memory=226 << 10)
    compiled = plan(layers(rows, 20), record, precision="fp16")
    (launch,) = launches_of(compiled)
    assert launch.work_group == 128 * tracks
    assert sizes_of(compiled)[launch.work_items] == 132 * launch.work_group
    memory = re.search(r"chain_memory\[(\d+)\]", compiled.sources[launch.source].text)
    assert record.local_memory / 2 < int(memory[1]) <= record.local_memory


def members_of(model):
    compiled = plan(model, replace(CHAINING, compute_units=132, local_memory=226 << 10), precision="fp16")
    chains = (source.text.split("__kernel")[0] for source in compiled.sources if "void chain" in source.text)
    return [member for chain in chains for member in chain.split("always_inline)) void ")[1:]]


def test_a_member_ends_the_signals_that_it_has_begun():
    model = parse_model(
        "float[1, 64, 28, 28] x, float[64, 64, 3, 3] First, float[64, 64, 1, 1] Next",
        "a = Conv<pads = [1, 1, 1, 1]>(x, First) b = Relu(a) y = Conv(b, Next)",
    )
    counts = {(text.count("mbarrier.init"), text.count("mbarrier.inval")) for text in members_of(model)}
    assert counts == {(0, 0), (1, 1)}


def test_attention_to_no_keys_starts_no_copy_that_would_outlive_it():
    model = parse_model(
        "float[1, 12, 512, 64] q, float[1, 12, 64, n] k, float[1, 12, n, 64] v, float[64, 64] Next",
        "s = MatMul(q, k) p = Softmax(s) a = MatMul(p, v) y = MatMul(a, Next)",
    )
    (text,) = (text for text in members_of(model) if text.startswith("tensor_attention"))
    assert re.search(r"if \(size\d+ > 0\)", text).start() < text.index("cp.async")


def branches(depth):
    weights = ", ".join(f"float[{depth}, {64 + 8 * n}] W{n}, float[{64 + 8 * n}, 64] V{n}" for n in range(3))
    body = " ".join(
        f"s{n} = Softmax(x{n}) a{n} = MatMul(s{n}, W{n}) b{n} = MatMul(a{n}, V{n})" for n in range(3)
    )
    inputs = ", ".join(f"float[70, {depth}] x{n}" for n in range(3))
    return parse_model(f"{inputs}, {weights}", f"{body} all = Sum(b0, b1, b2) y = Softmax(all)")


def test_branches_run_side_by_side():
    (launch,) = launches_of(plan(branches(64), CHAINING, precision="fp16"))
    assert launch.nodes[:6] == ("s0", "s1", "s2", "a0", "a1", "a2")


@pytest.mark.parametrize("depth", [64, 1024], ids=["whole", "with shared depths"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 4e-3)])
def test_members_of_one_level_leave_each_other_alone(chaining_device, depth, precision, tolerance):
    model = branches(depth)
    session = InferenceSession(model, device=chaining_device, precision=precision)
    for seed in range(4):
        random = np.random.default_rng(seed)
        feeds = {f"x{n}": 4 * random.standard_normal((70, depth), np.float32) for n in range(3)}
        assert_close(session.run(None, feeds), reference(model, feeds), tolerance)


@pytest.mark.parametrize("filters", ["Filters", "filters"], ids=["stored", "given"])
def test_a_member_copies_nothing_but_constants_before_it_waits(filters):
    model = parse_model(
        f"float[1, 64, 28, 28] x, float[64, 64, 3, 3] {filters}, float[64, 64, 1, 1] Next",
        f"a = Conv<pads = [1, 1, 1, 1]>(x, {filters}) b = Relu(a) y = Conv(b, Next)",
    )
    compiled = plan(model, replace(CHAINING, compute_units=132, local_memory=226 << 10), precision="fp16")
    (launch,) = launches_of(compiled)
    members = compiled.sources[launch.source].text.split("always_inline)) void tensor_product")[1:]
    early = [member[: member.index("await_groups")] for member in members]
    copied = [
        re.search(r"right = \(__global const uint4\*\)([a-z]+)", text)[1]
        for text in early
        if "cp.async" in text
    ]
    assert copied == ["weights"] * (2 if filters == "Filters" else 1)
