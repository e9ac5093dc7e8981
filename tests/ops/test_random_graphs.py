from functools import partial

import pytest

import clinfer
from clinfer.plans import Recipe
from tests.ops.models import assert_all_same, on_onnx_runtime
from tests.ops.random_graphs import RandomGraph

SEEDS = [seed if seed < 3 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(100)]


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_and_unfused_graphs_match_onnx_runtime(device, seed, monkeypatch):
    made = RandomGraph(seed)
    fused = clinfer.InferenceSession(made.model, device=device, fallback="error")
    monkeypatch.setattr("clinfer.session.Recipe", partial(Recipe, fuse=False))
    unfused = clinfer.InferenceSession(made.model, device=device, fallback="error")
    for open_size in (5, 1, 19):
        feeds = made.feeds(open_size)
        results = fused.run(None, feeds)
        assert_all_same(results, unfused.run(None, feeds), 2e-4)
        assert_all_same(results, on_onnx_runtime(made.model, feeds), 2e-4)
