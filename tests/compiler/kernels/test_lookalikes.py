"""Layers that differ only in where they read and write share a kernel, and keep their own names."""

import numpy as np
import pytest

import clinfer
from tests.compiler.ops.models import Fixed, Graph, assert_like_onnx_runtime, normal
from tests.small_models import CPU, GPU, plan


def unrolled(steps):
    graph = Graph()
    x, state, states = graph.input(normal(3, steps, 16)), graph.input(normal(3, 16)), []
    for step in range(steps):
        mixed = graph.add("MatMul", state, Fixed(np.roll(normal(16, 16), step) / 4))
        state = graph.add("Tanh", graph.add("Add", mixed, graph.add("Gather", x, step, axis=1)))
        states.append(graph.add("Unsqueeze", state, [1]))
    graph.add("Concat", *states, axis=1)
    return graph


@pytest.mark.parametrize("record", [CPU, GPU], ids=["cpu", "gpu"])
def test_more_steps_need_no_more_kernels(record):
    few, many = (len(plan(unrolled(steps).model(), record).sources) for steps in (4, 20))
    assert many == few


def test_each_step_reads_its_own_place(device):
    assert_like_onnx_runtime(unrolled(5), device)


def test_a_shared_kernel_blames_the_layer_that_failed(cpu_device):
    graph, table = Graph(), Fixed(normal(7, 8))
    rows = [graph.add("Gather", table, np.array([1, place])) for place in (2, 99, 3)]
    with pytest.raises(clinfer.ClinferError, match="Gather_1"):
        clinfer.InferenceSession(graph.model(*rows), device=cpu_device).run(None, graph.feeds)
