"""On a CPU a product's subnormal weights become zeros where others dwarf them, and no other value does."""

import numpy as np
import pytest
from onnx import numpy_helper

import clinfer
from tests.small_models import CPU, check, parse_model, plan

SUBNORMAL = np.float32(2.0**-130)
LAYER = "float[8, 64] x, float[64, 96] Weights, float[96] Bias"


def with_weights(model, change):
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor).copy()
        change(tensor.name, array.reshape(-1))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


def every_third_subnormal(name, values):
    values[::3] = SUBNORMAL


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        (
            f"{LAYER}, float[96, 8] Next",
            "a = MatMul(x, Weights) b = Add(a, Bias) t = Tanh(b) y = MatMul(t, Next)",
        ),
        ("float[1, 16, 9, 9] x, float[96, 16, 1, 1] Filters, float[96] Bias", "y = Conv(x, Filters, Bias)"),
    ],
)
def test_no_subnormal_weight_or_bias_reaches_a_product(inputs, nodes, cpu_device):
    model = with_weights(parse_model(inputs, nodes), every_third_subnormal)
    packed = np.abs(np.concatenate([item.data.view(np.float32) for item in plan(model, CPU).constants]))
    assert packed[packed > 0].min() > SUBNORMAL
    check(model, cpu_device)


def outputs_for_ones(model, device):
    return clinfer.InferenceSession(model, device=device).run(None, {"x": np.ones((8, 64), np.float32)})[0]


def test_weights_that_are_all_tiny_stay(cpu_device):
    model = parse_model("float[8, 64] x, float[64, 96] Weights", "y = MatMul(x, Weights)")
    model = with_weights(model, lambda name, values: values.fill(SUBNORMAL))
    assert (outputs_for_ones(model, cpu_device) == 64 * SUBNORMAL).all()


def test_a_bias_that_is_also_a_floor_stays(cpu_device):
    def change(name, values):
        values.fill(-1 if name == "Weights" else 1)
        values[::3] = SUBNORMAL if name == "Bias" else -1

    model = with_weights(parse_model(LAYER, "a = Gemm(x, Weights, Bias) y = Max(a, Bias)"), change)
    assert (outputs_for_ones(model, cpu_device)[:, ::3] == SUBNORMAL).all()
