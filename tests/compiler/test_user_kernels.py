import re
from pathlib import Path

import numpy as np
import pytest

import clinfer
from clinfer.compiler import user_kernels
from tests.compiler.ops.models import Graph, assert_all_same, normal, run, single

SAME = {"y": lambda x: (x.shape, x.dtype)}


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    user_kernels.REGISTERED.clear()


def test_the_documented_kernel_runs_between_other_nodes_at_any_size(device):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    exec(
        next(block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "register_kernel" in block)
    )
    graph = Graph()
    x = graph.add("Neg", graph.input(normal(1, 1), ["rows", "columns"]))
    graph.add("Exp", graph.add("Difference", x, lag=2, domain="com.example"))
    session = clinfer.InferenceSession(graph.model(), device=device, fallback="error")
    built = []
    for x in (normal(3, 7), normal(40, 9)):
        assert_all_same(session.run(None, {"in0": x}), [np.exp(x[:, :-2] - x[:, 2:])])
        built.append(session.stats.kernels_built)
    assert built[0] == built[1]


def test_a_kernel_replaces_a_built_in_one_and_is_never_served_stale(cpu_device):
    graph = single("Relu", normal(5, dtype=np.float16))
    x = graph.feeds["in0"]
    assert_all_same(run(graph, cpu_device), [np.maximum(x, 0)])
    for factor in (2, 4):
        clinfer.register_kernel("Relu", f"y[index] = x[index] * {factor};", inputs=["x"], outputs=SAME)
        assert_all_same(run(graph, cpu_device), [x * factor])


def test_a_kernel_gets_its_whole_grid_however_few_the_cores(cpu_device):
    source = "y[get_global_id(0)] = 2 * x[get_global_id(0)];"
    clinfer.register_kernel("Relu", source, inputs=["x"], outputs=SAME)
    graph = single("Relu", normal(1000))
    assert_all_same(run(graph, cpu_device, threads=1), [2 * graph.feeds["in0"]])


def test_source_that_does_not_build_is_reported_with_the_compiler_s_words(cpu_device):
    clinfer.register_kernel("Relu", "y[index] = undeclared_thing;", inputs=["x"], outputs=SAME)
    with pytest.raises(clinfer.ClinferError, match="undeclared_thing"):
        run(single("Relu", normal(5)), cpu_device)


@pytest.mark.parametrize("inputs", [["two words"], ["y"], ["index"]])
def test_names_must_be_distinct_c_names(inputs):
    with pytest.raises(clinfer.ClinferError, match="distinct C names"):
        clinfer.register_kernel("Relu", "", inputs=inputs, outputs=SAME)
