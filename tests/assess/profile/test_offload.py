import json
import os
import signal
import subprocess
import sys
import time

import pytest

from clinfer.assess.profile import profile_program
from clinfer.assess.profile.models import CapturedModel, Shape
from clinfer.assess.profile.offload import _model_run, estimate
from clinfer.assess.profile.replay import warm_seconds
from clinfer.assess.profile.result import DeviceCosts
from clinfer.assess.profile.spans import Activity, Frame, Kind
from tests.assess.profile.programs import write_script

GPU = DeviceCosts("some GPU", "gpu", 90e-6, upload_bytes_per_second=10e9, download_bytes_per_second=5e9)
STACK = (Frame("main.py", "infer", 1),)


def half_numeric(call_seconds, operand_bytes):
    numeric = Activity(STACK, Kind.NUMERIC, call_seconds=call_seconds, operand_bytes=operand_bytes)
    return {numeric: 1.0, Activity(STACK, Kind.IO): 1.0, Activity(STACK, Kind.STARTUP): 5.0}


def test_the_estimate_is_net_of_transfers_and_launches():
    offload = estimate(half_numeric(10e-3, 5_000_000), GPU)
    on_device = 1e-3 + 0.5e-3 + 0.5e-3 + 90e-6  # kernel, upload, download, round trip
    assert offload.speedup.expected == pytest.approx(1 / (0.5 + 0.5 * on_device / 10e-3))
    assert offload.break_even_call_seconds == pytest.approx(100e-6)


def test_at_the_break_even_size_the_device_and_the_host_take_equally_long():
    size = estimate(half_numeric(10e-3, 5_000_000), GPU).break_even_bytes
    on_host = 10e-3 * size / 5_000_000
    assert on_host / 10 + size / 10e9 + size / 2 / 5e9 + 90e-6 == pytest.approx(on_host, rel=1e-4)


def test_work_cheaper_than_moving_its_data_never_breaks_even():
    offload = estimate(half_numeric(1e-3, 50_000_000), GPU)
    assert (offload.break_even_bytes, offload.speedup.high) == (None, 1)


MODEL = """
import numpy, onnx.parser, onnxruntime
model = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 18]> square (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }'
)
onnx.save(model, __file__ + ".onnx")
session = onnxruntime.InferenceSession(__file__ + ".onnx")
feeds = [{"x": numpy.random.default_rng(0).random((side, side), dtype="float32")} for side in (384, 512)]
repeat(lambda: [session.run(None, feed) for feed in feeds], 2.5)
"""


@pytest.mark.slow
def test_a_model_is_measured_on_clinfer_with_the_programs_own_inputs(tmp_path):
    pytest.importorskip("onnxruntime")
    result = profile_program([write_script(tmp_path, MODEL)])
    (model,) = result.models
    assert (model.name, model.problem, model.covered) == ("program.py", None, pytest.approx(1))
    assert model.largest_error < 1e-5
    assert model.speedup == pytest.approx(model.program_ms / model.clinfer_ms)
    assert (result.verdict, result.offload.basis) == ("offload", "measured")
    assert result.offload.device.upload_bytes_per_second > 0


@pytest.mark.slow
def test_a_device_that_is_not_there_costs_only_the_estimate(tmp_path):
    pytest.importorskip("onnxruntime")
    result = profile_program([write_script(tmp_path, MODEL)], device="no such device")
    assert (result.verdict, result.offload) == ("offload", None)
    assert "no such device" in result.notes[-1]


def test_the_range_widens_with_fewer_samples():
    few, many = (estimate(half_numeric(10e-3, 5_000_000), GPU, samples=count).speedup for count in (50, 5000))
    assert few.low < many.low < few.expected == many.expected < many.high < few.high


@pytest.mark.parametrize(
    ("in_the_program", "replayed", "speedup"),
    [
        ([0.5], 0.16, 1.6),
        ([0.5, 0.3, 0.2], 0.16, 1.6),
        ([0.5, 0.3, 0.17, 0.15], None, 1.6),
        ([0.5], None, None),
    ],
)
def test_a_first_call_is_never_set_against_a_warm_one(in_the_program, replayed, speedup):
    shape = Shape("inputs.npz", [(1, seconds) for seconds in in_the_program])
    model = CapturedModel("net", "net.onnx", "CPUExecutionProvider", {}, {("session", 0): shape})
    finding = {"file": "inputs.npz", "seconds": 0.1, "program_seconds": replayed, "error": 0}
    run = _model_run(model, [finding], share=1)
    assert (run.speedup, run.clinfer_ms) == pytest.approx((speedup, speedup and 100))
    assert (run.problem is None) == bool(speedup)


def test_the_replay_leaves_out_both_engines_first_calls():
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    def engine(*cold, warm):
        costs = iter(cold)
        return lambda: clock.sleep(next(costs, warm))

    clock = Clock()
    assert warm_seconds([engine(9, warm=0.01), engine(5, 1, warm=0.3)], clock) == pytest.approx([0.01, 0.3])


def test_a_model_that_ran_once_is_timed_again_on_the_programs_engine(tmp_path):
    pytest.importorskip("onnxruntime")
    once = MODEL.replace("repeat(lambda: [", "([").replace("], 2.5)", "]); repeat(spin)")
    with pytest.MonkeyPatch.context() as patch:  # so that the model counts, however fast this machine is
        patch.setattr("clinfer.assess.profile.offload.WORTH_MEASURING", 0)
        patch.setattr("clinfer.assess.profile.offload._WORTH_REPLAYING", 0)
        (model,) = profile_program([write_script(tmp_path, once)], device="cpu").models
    assert (model.calls, model.problem) == (2, None)
    assert model.speedup == pytest.approx(model.program_ms / model.clinfer_ms)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_replay_shows_progress_and_a_signal_leaves_no_inputs_behind(tmp_path, number):
    pytest.importorskip("onnxruntime")
    (scratch := tmp_path / "scratch").mkdir()
    script = write_script(tmp_path, MODEL.replace("2.5", "1"))
    command = [sys.executable, "-m", "clinfer", "profile", "--device=cpu", "--json", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as profiler:
        assert any("replaying the program's inputs: " in line for line in profiler.stderr)
        assert list(scratch.rglob("*.npz"))
        os.killpg(profiler.pid, number)
        printed = profiler.communicate(timeout=60)[0]
    if number == signal.SIGTERM:
        result = json.loads(printed)
        assert result["seconds"] > 0 and "Measuring the device was interrupted." in result["notes"]
    deadline = time.monotonic() + 30
    while list(scratch.glob("clinfer-profile-*")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(scratch.glob("clinfer-profile-*"))
