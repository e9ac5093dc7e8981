"""A folder of NAME.onnx and NAME.npz, if CLINFER_CASES names one. See CONTRIBUTING.md for the keys."""

import os
from pathlib import Path

import numpy as np
import pytest

import clinfer
from benchmarks.conformance import assert_same

FOLDER = os.environ.get("CLINFER_CASES")
MODELS = sorted(Path(FOLDER).glob("*.onnx")) if FOLDER else [Path("none")]


@pytest.mark.skipif(not FOLDER, reason="needs CLINFER_CASES")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_recorded_case_gives_its_outputs(device, path):
    case = np.load(path.with_suffix(".npz"))
    session = clinfer.InferenceSession(
        path, device=device, precision=str(case["precision"]), fallback="error"
    )
    runs = sorted({int(key.split(".")[1]) for key in case if key.startswith("out.")})
    assert runs
    for run in runs:
        feeds = {item.name: case[f"in.{run}.{item.name}"] for item in session.get_inputs()}
        for item, actual in zip(session.get_outputs(), session.run(None, feeds), strict=True):
            assert_same(actual, case[f"out.{run}.{item.name}"], float(case["rtol"]), float(case["atol"]))
