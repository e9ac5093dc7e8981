"""Products that leave out the zeros after a ReLU."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer import InferenceSession
from clinfer.compiler.schedule import operands
from clinfer.tools.workbench import launched_choices
from tests.compiler.ops.models import Fixed, Graph, normal, on_onnx_runtime
from tests.networks import assert_close, weights
from tests.small_models import CPU, launches_of, plan

VARIANT = "cpu-nonzeros"
on_x86 = pytest.mark.parametrize("shaped_device", ["avx512", "avx2"], indirect=True)


def answer(graph, device):
    session = InferenceSession(graph.model(), device=device, fallback="error")
    session.warm_up()  # a rough build leaves nothing out
    (result,) = session.run(None, graph.feeds)
    return result, {choice.split()[0] for choice in launched_choices(session._engine)}


def thinning(*shape):
    """Its first rows are all positive and its last all negative, so work-items take either way."""
    rows = normal(*shape).reshape(-1, shape[-1])
    return (
        rows + np.linspace(-0.5 if len(rows) == 1 else 4, -6, len(rows), dtype=np.float32)[:, None]
    ).reshape(shape)


def product(rows, depth, columns, shape=None):
    graph = Graph()
    x = graph.add("Relu", graph.input(thinning(rows, depth), shape))
    graph.add("Add", graph.add("MatMul", x, weights(depth, columns, fan_in=depth)), normal(rows, columns))
    return graph


def convolution(channels, columns, group):
    graph = Graph()
    x = graph.add("Transpose", graph.add("Clip", thinning(2, 21, 17, channels), 0.0, 6.0), perm=[0, 3, 1, 2])
    filters = weights(columns, channels // group, 3, 3, fan_in=9 * channels // group)
    y = graph.add("Conv", x, filters, strides=[2, 1], pads=[1, 2, 1, 0], group=group)
    graph.add("Transpose", y, perm=[0, 2, 3, 1])
    return graph


LAYERS = {
    "a short last piece": lambda: product(301, 176, 128),
    "blocks and a ragged panel": lambda: product(257, 1584, 250),
    "an odd number of rows in pairs": lambda: product(863, 1056, 64),
    "one row": lambda: product(1, 1280, 512),
    "open rows": lambda: product(401, 256, 192, ["rows", 256]),
    "padded taps": lambda: convolution(80, 96, 1),
    "groups": lambda: convolution(64, 256, 2),
}


@on_x86
@pytest.mark.parametrize("layer", LAYERS)
def test_the_bits_are_those_of_the_whole_sum(shaped_device, layer):
    graph = LAYERS[layer]()
    plain = replace(shaped_device.capabilities, avoided_variants=(VARIANT,))
    (ours, used), (whole, used_plainly) = (
        answer(graph, device) for device in (shaped_device, replace(shaped_device, capabilities=plain))
    )
    assert VARIANT in used - used_plainly
    np.testing.assert_array_equal(ours, whole)
    assert_close([ours], on_onnx_runtime(graph.model(), graph.feeds), 2e-5)


def with_an_infinite_weight():
    graph, x, matrix = Graph(), normal(120, 256) - 1, normal(256, 128)
    x[:, 7], matrix[7, 5] = -1, np.inf
    x[3, 200], x[90, 9] = np.nan, np.inf
    graph.add("MatMul", graph.add("Relu", x), Fixed(matrix))
    return graph


@on_x86
def test_zero_times_an_infinite_weight_stays_nan(shaped_device):
    result, _ = answer(with_an_infinite_weight(), shaped_device)
    assert np.isnan(result[:, 5]).all()


@on_x86
def test_zeros_are_left_out_but_not_nan_or_infinity(shaped_device, monkeypatch, tmp_path):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(operands, "may_skip_zeros", lambda product: True)
    result, _ = answer(with_an_infinite_weight(), shaped_device)
    assert np.isnan(result[3]).all() and np.isinf(result[90]).all()
    assert np.isfinite(np.delete(result, [3, 90], 0)).all()


STEPS = {
    "a ReLU": (lambda graph, x: graph.add("Relu", x), True),
    "a gated ReLU": (lambda graph, x: graph.add("Mul", graph.add("Relu", x), normal(256)), True),
    "a shifted ReLU": (lambda graph, x: graph.add("Add", graph.add("Relu", x), normal(256)), False),
    "a hard swish": (lambda graph, x: graph.add("HardSwish", x), False),
    "a GELU": (lambda graph, x: graph.add("Gelu", x), False),
}


@pytest.mark.parametrize("step", STEPS)
def test_only_products_that_are_likely_to_meet_zeros_look_for_them(step):
    graph, (add, looks) = Graph(), STEPS[step]
    graph.add("MatMul", add(graph, normal(200, 256)), weights(256, 256, fan_in=256))
    assert any(VARIANT in launch.choice for launch in launches_of(plan(graph.model(), CPU))) == looks


@pytest.mark.parametrize(
    ("images", "step", "variant"),
    [(1, "Relu", VARIANT), (8, "Relu", "cpu-winograd"), (1, "Gelu", "cpu-winograd")],
)
def test_large_filters_are_transformed_unless_one_small_image_has_zeros(images, step, variant):
    graph = Graph()
    x = graph.add(step, normal(images, 256, 14, 14))
    graph.add("Conv", x, weights(256, 256, 3, 3, fan_in=2304), pads=[1] * 4)
    assert variant in {launch.choice.split()[0] for launch in launches_of(plan(graph.model(), CPU))}
