"""A classifier's graph decides how its scores are computed, and no frame changes that."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import clinfer
from clinfer.vision import Pipeline
from tests.cli.program import clinfer as command
from tests.vision.models import model_from

# All of these could pass for probabilities, but for the last.
ROWS = np.float32([[0.7, 0.2, 0.1], [0.9, 0.5, 0], [0.9, 0.5, -0.1]])
SOFTMAX = np.exp(ROWS) / np.exp(ROWS).sum(1, keepdims=True)
SIGMOID = 1 / (1 + np.exp(-ROWS))


def ending_in(nodes, classes=3):
    return model_from(f"(float[1,{classes}] x) => (float[1,{classes}] y) {{ {nodes} }}")


def scores(model, device, rows=ROWS, **choices):
    pipeline = Pipeline(
        clinfer.InferenceSession(model, device=device), iter(rows), task="classify", **choices
    )
    return np.array([result.decision.scores for result in pipeline])


def test_a_single_logit_scores_smoothly_across_zero(device):
    found = scores(ending_in("y = Identity(x)", 1), device, np.float32([[-0.1], [0.1]]))
    np.testing.assert_allclose(found, [[0.475], [0.525]], atol=1e-4)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Identity(x)", SOFTMAX),
        ("y = Softmax(x)", SOFTMAX),
        ("y = LogSoftmax(x)", SOFTMAX),
        ("y = Sigmoid(x)", SIGMOID),
        ("p = Softmax(x) y = Log(p)", SOFTMAX),
        ("l = LogSoftmax(x) y = Exp(l)", SOFTMAX),
        ("p = Softmax(x) h = Flatten(p) y = Cast<to=1>(h)", SOFTMAX),
        ("e = Exp(x) total = ReduceSum(e) y = Div(e, total)", SOFTMAX),
        (
            "p = Softmax(x) q = Sigmoid(x) s = Add(p, q) two = Constant<value=float {2}>() y = Div(s, two)",
            (SOFTMAX + SIGMOID) / 2,
        ),
        ("p = Softmax(x) zero = Sub(p, p) y = Add(x, zero)", SOFTMAX),
    ],
)
def test_probabilities_are_kept_and_logits_get_a_softmax(cpu_device, nodes, expected):
    np.testing.assert_allclose(scores(ending_in(nodes), cpu_device), expected, rtol=1e-5)


def test_the_user_has_the_last_word(cpu_device):
    logits = ending_in("y = Identity(x)")
    np.testing.assert_array_equal(scores(logits, cpu_device, activation="none"), ROWS)
    np.testing.assert_allclose(scores(logits, cpu_device, activation="sigmoid"), SIGMOID, rtol=1e-5)


def test_a_model_of_several_labels_at_once_gets_a_sigmoid(cpu_device, tmp_path):
    onnx.save(ending_in("y = Identity(x)"), tmp_path / "a.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"problem_type": "multi_label_classification"}))
    np.testing.assert_allclose(scores(tmp_path / "a.onnx", cpu_device), SIGMOID, rtol=1e-5)


def test_a_bundle_scores_as_its_model_does(cpu_device, tmp_path):
    onnx.save(ending_in("y = Sigmoid(x)"), tmp_path / "a.onnx")
    command("compile", "a.onnx", "-o", "a.clinfer", cwd=tmp_path)
    (tmp_path / "a.onnx").unlink()
    np.testing.assert_allclose(scores(tmp_path / "a.clinfer", cpu_device), SIGMOID, rtol=1e-5)


def test_a_warm_start_does_not_parse_the_model_for_its_activation(tmp_path):
    onnx.save(ending_in("y = Softmax(x)"), tmp_path / "a.onnx")
    program = (
        "import sys, clinfer.vision\n"
        "best = clinfer.vision.TopK(clinfer.InferenceSession('a.onnx', device='cpu'))\n"
        "print(best.activation_for([(1, 3)]), 'onnx' in sys.modules)"
    )
    _, warm = (subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) for _ in range(2))
    assert warm.split() == [b"none", b"False"]
