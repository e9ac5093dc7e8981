import random

import numpy as np
import onnx
import pytest

import clinfer
from benchmarks import conformance
from clinfer import backend
from tests.compiler.ops.models import normal, single


def test_a_node_runs_alone(cpu_device):
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    result = backend.run_node(node, [np.arange(4), np.int64(2)], cpu_device)
    assert result["y"].tolist() == [0, 1, 2, 2]


def test_inputs_go_by_position_or_name(cpu_device):
    prepared = backend.prepare(single("Neg", normal(3)).model(), cpu_device)
    for inputs in (normal(3), [normal(3)], {"in0": normal(3)}):
        np.testing.assert_array_equal(prepared.run(inputs)[0], -normal(3))
    with pytest.raises(clinfer.ClinferError, match="takes 1 inputs"):
        prepared.run([])


def failures(tests, device):
    outcomes = {
        test.name: conformance.on_clinfer(test, device)
        for test in tests
        if not conformance.disputed(test.name)
    }
    return {name: outcome for name, outcome in outcomes.items() if outcome[0] not in ("device", "fallback")}


@pytest.mark.nvidia
def test_a_sample_of_onnx_s_node_tests_passes_on_a_gpu(nvidia_device):
    assert failures(random.Random(0).sample(conformance.node_tests(), 25), nvidia_device) == {}


@pytest.mark.slow
def test_node_tests_whose_sizes_show_only_at_run_time_pass_with_those_open(cpu_device):
    names = "rotary_embedding resize_tf_crop_and_resize quantizelinear_e5m2 affine_grid_2d_expanded"
    wanted = {f"test_{name}" for name in (*names.split(), "linear_attention_gated_per_head_decay")}
    tests = [conformance.in_form(test, "open") for test in conformance.node_tests() if test.name in wanted]
    assert len(tests) == len(wanted) and failures(tests, cpu_device) == {}


def test_any_outcome_but_the_listed_one_is_a_surprise():
    known = conformance.known_outcomes()
    assert set(known) <= {test.name for test in conformance.node_tests()}
    assert all(conformance.disputed(name) for name, outcome in known.items() if outcome != "fallback")
    listed = next(name for name, outcome in known.items() if outcome == "fallback")
    for name, expected in [("test_abs", "device"), (listed, "fallback")]:
        for outcome in ("device", "fallback", "refused", "wrong", "crashed"):
            found = conformance.surprises([{"name": name, "outcome": outcome, "said": ""}])
            assert len(found) == (outcome != expected)
