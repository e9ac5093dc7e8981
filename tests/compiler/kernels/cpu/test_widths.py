"""The CPU kernels with the registers of each instruction set, whatever this machine has."""

import math
import os
import random

import numpy as np
import pytest

from clinfer import InferenceSession
from clinfer.tools.workbench import launched_choices
from tests.compiler.ops.models import Graph, normal, on_onnx_runtime
from tests.networks import assert_close, encoder, weights

VARIANTS = {
    "depthwise": "cpu-windows",
    "pool": "cpu-windows",
    "convolution": "cpu-product",
    "winograd": "cpu-winograd",
}
SEEDS = int(os.environ.get("CLINFER_TEST_SEEDS", "1"))  # for a deeper run


def random_layer(graph, kind, draw):
    channels = draw.choice([16, 24, 40] if kind == "winograd" else [3, 8, 12, 20, 48])
    height, width = draw.randint(19, 24) if kind == "winograd" else draw.randint(13, 16), draw.randint(19, 45)
    sizes = [2, height, width, channels]
    x = graph.input(
        normal(*sizes), [*(f"size{size}" if draw.random() < 0.2 else size for size in sizes[:3]), channels]
    )
    x = graph.add("Transpose", x, perm=[0, 3, 1, 2])  # channels last, as between two convolutions
    if kind == "winograd":
        taps, options = [3, 3], {}
    else:
        taps = [draw.choice([1, 2, 3, 3, 5, 7]), draw.choice([2, 3, 3, 5, 7])]
        options = {name: [draw.choice([1, 1, 2]) for _ in range(2)] for name in ("strides", "dilations")}
    options["pads"] = [draw.randrange(size) for size in 2 * taps]
    if kind == "pool":
        return graph.add(draw.choice(["MaxPool", "AveragePool"]), x, kernel_shape=taps, **options)
    group = channels if kind == "depthwise" else 1
    shape = [channels if kind == "depthwise" else draw.choice([16, 24, 37, 96]), channels // group, *taps]
    y = graph.add("Conv", x, weights(*shape, fan_in=math.prod(shape[1:])), group=group, **options)
    return graph.add(draw.choice(["Relu", "Gelu"]), y)


def check(graph, outputs, device):
    model = graph.model(*outputs)
    session = InferenceSession(model, device=device, fallback="error")
    assert_close(session.run(None, graph.feeds), on_onnx_runtime(model, graph.feeds), 2e-5)
    return {choice.split()[0] for choice in launched_choices(session._engine)}


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", VARIANTS)
def test_random_layers_agree_with_onnx_runtime(shaped_device, kind, seed):
    graph, draw = Graph(), random.Random(f"{kind} {seed} {shaped_device.capabilities.vector_width}")
    result = graph.add("Transpose", random_layer(graph, kind, draw), perm=[0, 2, 3, 1])
    variants = check(graph, [result], shaped_device)
    assert seed or VARIANTS[kind] in variants  # a few other seeds draw a layer that another choice serves


@pytest.mark.slow
def test_an_encoder_agrees_with_onnx_runtime(shaped_device):
    check(encoder(tokens=75, width=96), [], shaped_device)


def test_gelu_is_close_everywhere_and_exact_in_its_tails(cpu_device):
    x = np.concatenate([np.linspace(-7, 7, 20001), [-1e30, -1e4, 1e4, 1e30, np.nan]]).astype(np.float32)
    graph = Graph()
    graph.add("Gelu", x)
    (y,) = InferenceSession(graph.model(), device=cpu_device).run(None, graph.feeds)
    exact = [number / 2 * math.erfc(-number / math.sqrt(2)) for number in x.tolist()]
    np.testing.assert_allclose(y, exact, rtol=3e-7, atol=2e-7)
