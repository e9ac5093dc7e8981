import os

import onnx
import pytest

from clinfer.child import Isolated
from clinfer.compiler.tuning import results
from clinfer.tools import tune as tuner
from tests.cli.program import clinfer, clinfer_json
from tests.small_models import parse_model

MODEL = parse_model("float[64, 48] x", "y = Tanh(x)")  # it has few candidates


pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.mark.slow
def test_the_command_keeps_to_no_budget_then_finishes_then_has_nothing_left(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    idle = clinfer_json("tune", path, "--budget", 0)
    assert idle["tried"] == 0 and idle["untried"] > 0
    whole = clinfer_json("tune", path, "--export", tmp_path / "results.json")
    assert (whole["tried"], whole["untried"], whole["rejected"]) == (idle["untried"], 0, [])
    assert f"Tried 0 candidates, after {whole['tried']} in earlier runs" in clinfer("tune", path).stdout
    assert clinfer_json("tune", "--import", tmp_path / "results.json") == {"imported": whole["exported"]}


def test_a_candidate_that_crashes_is_rejected_and_the_next_may_win(gpu_family_device, monkeypatch):
    call, judged = Isolated.call, []

    def crash_then_win(child, function, *arguments, **options):
        if function != "judge":
            return call(child, function, *arguments, **options)
        judged.append(arguments[1])
        if len(judged) == 1:
            return call(child, os._exit, 9, **options)
        assert call(child, function, *arguments, **options) > 0
        return 0.5 if len(judged) == 2 else 1.0

    monkeypatch.setattr(Isolated, "call", crash_then_win)
    tuning = tuner.tune(MODEL, device=gpu_family_device, budget=600)
    assert tuning.rejected == (f"{judged[0]}: crashed (exit status 9)",)
    assert tuning.kernels[0].choice == judged[1]
    assert [*results.load(gpu_family_device).values()] == [{str(64 * 48): judged[1]}]
