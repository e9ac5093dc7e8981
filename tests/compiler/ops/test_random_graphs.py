"""A few graphs that nobody wrote. `python -m tests.compiler.ops.fuzz` runs more, and shortens failures."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from clinfer.engine.plans import Recipe
from tests.compiler.ops.fuzz import complaint_about, precision_of
from tests.compiler.ops.judge import Judge
from tests.compiler.ops.models import Fixed, normal, on_onnx_runtime, single
from tests.compiler.ops.random_graphs import RandomGraph

SEEDS = [seed if seed < 6 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(100)]


def check(seed, device):
    made = RandomGraph(seed)
    complaint = complaint_about(made, device, precision_of(seed))
    assert complaint is None, made.describe()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_right_at_every_size(device, seed):
    check(seed, device)


@pytest.mark.parametrize("seed", SEEDS[:2] + SEEDS[6:])
def test_a_random_graph_is_right_unfused(device, seed, monkeypatch):
    monkeypatch.setattr("clinfer.engine.plans.Recipe", partial(Recipe, fuse=False))
    check(seed, device)


@pytest.mark.slow
def test_oclgrind_finds_nothing_in_a_random_graph(tmp_path):
    oclgrind = shutil.which("oclgrind") or pytest.skip("needs Oclgrind")
    under = [oclgrind, "--data-races", "--uniform-writes", "--log", tmp_path / "log"]
    command = [*under, sys.executable, "-m", "tests.compiler.ops.fuzz", "--seed", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0 and "Oclgrind" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("fp16", 0.2)])
def test_the_judge_minds_a_small_error_and_a_nan_that_is_lost_or_spreads(precision, error):
    x = normal(3, 16)
    x[0, 5] = np.nan
    graph = single("MatMul", x, Fixed(normal(16, 4)))
    (expected,) = Judge(graph.model(), precision).expect(graph.feeds)
    (right,) = on_onnx_runtime(graph.model(), graph.feeds)
    assert expected.complaint(right) is None
    for row, value in [(1, right[1, 0] + error), (0, 0), (2, np.nan), (2, np.inf)]:
        wrong = right.copy()
        wrong[row, 0] = value
        assert f"At [{row}, 0]" in expected.complaint(wrong)
