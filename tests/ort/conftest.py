import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.compiler.graph.models import parse

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4) - 5


@pytest.fixture(autouse=True)
def quiet_and_on_the_cpu(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")


@pytest.fixture
def model(tmp_path):
    """y = relu(x @ WEIGHTS), and its negation."""
    proto = parse(
        """layer (float[batch,3] x) => (float[batch,4] y, float[batch,4] minus) {
            sum = MatMul(x, w)  y = Relu(sum)  minus = Neg(y) }""",
        '"": 18',
        w=WEIGHTS,
    )
    proto.producer_name, proto.model_version = "tests", 3
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    onnx.save(proto, tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


@pytest.fixture
def launch(tmp_path):
    """Run a program's text under the launcher, in the folder that holds the model."""

    def run(program, *options, launcher=True, **variables):
        (tmp_path / "program.py").write_text(program)
        through = ["-m", "clinfer.ort", *options] if launcher else []
        return subprocess.run(
            [sys.executable, *through, "program.py"],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=900,
        )

    return run
