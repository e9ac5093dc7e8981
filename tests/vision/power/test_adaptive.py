import subprocess
import sys
import threading

import numpy as np
import pytest

from clinfer.vision import AdaptiveSession, Pipeline
from clinfer.vision.power import adaptive
from clinfer.vision.power.switching import Policy
from tests.vision.cameras import moving_square
from tests.vision.models import cell_detector, column_of, model_from


def test_one_slow_run_is_borne_and_several_are_not():
    policy = Policy(budget=0.010, load_limit=0.75, hold=5)
    assert not any(policy.after_frugal_run(now, 0.005 if now % 10 else 1, 0) for now in range(40))
    reasons = [policy.after_frugal_run(40, 0.02, 0) for _ in range(3)]
    assert reasons == [None, None, "3 of the last 10 runs took over the budget of 10 ms, up to 20.0 ms"]
    assert not policy.is_frugal


def test_the_way_back_needs_time_a_quiet_cpu_and_room_to_spare():
    policy = Policy(budget=0.010, load_limit=0.75, hold=5)
    assert policy.after_frugal_run(0, 0.001, 0.9).startswith("other programs use 90% of the CPU")
    assert [policy.wants_trial(*state) for state in ((4, 0), (6, 0.7), (6, 0.1))] == [False, False, True]
    assert policy.after_trial(6, 0.0095) is None
    assert [policy.wants_trial(now, 0) for now in (15, 17)] == [False, True]
    assert policy.after_trial(17, 0.005) and policy.is_frugal


def test_a_device_that_keeps_disappointing_is_tried_ever_more_rarely():
    policy, switches = Policy(budget=0.010, load_limit=0.75, hold=5), 0
    for now in range(1000):
        if policy.is_frugal:
            switches += bool(policy.after_frugal_run(now, 0.011, 0))
        elif policy.wants_trial(now, 0):
            policy.after_trial(now, 0.005)
    assert 5 < switches < 15


def test_a_session_leaves_a_busy_cpu_and_comes_back_with_the_same_answers(
    cpu_device, pocl_device, monkeypatch
):
    load, told = [0.0], []
    monkeypatch.setattr(adaptive, "_OthersLoad", lambda: lambda: load[0])
    model, x = model_from("(float[4] x) => (float[4] y) { y = Neg(x) }"), np.arange(4, dtype=np.float32)
    devices = {"frugal": pocl_device, "fast": cpu_device}
    session = AdaptiveSession(model, budget_ms=60_000, hold_seconds=0, on_switch=told.append, **devices)
    for switches, load[0] in enumerate([0.0, 0.9, 0.1]):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)
        for thread in threading.enumerate():
            if thread.name == "clinfer-trial":
                thread.join()
        assert len(told) == switches
    assert session.active is session.frugal
    assert [(switch.to, switch.device) for switch in session.switches] == [
        ("fast", cpu_device.name),
        ("frugal", pocl_device.name),
    ]
    assert "90% of the CPU" in str(told[0])
    assert all(power.frames for power in session.power())


def test_a_pipeline_changes_device_without_losing_a_frame(cpu_device, pocl_device):
    session = AdaptiveSession(
        cell_detector(), frugal=pocl_device, fast=cpu_device, budget_ms=0.001, cpu_limit=1
    )
    pipeline = Pipeline(session, moving_square(24))
    assert [*map(column_of, pipeline)] == [number % 8 for number in range(24)]
    assert "over the budget of 0.001 ms" in session.switches[0].reason
    frugal, fast = pipeline.report().power
    assert frugal.frames >= 3 and fast.frames >= 10 and frugal.frames + fast.frames == 24


@pytest.mark.skipif(not adaptive._OthersLoad._seconds()[0], reason="/proc/stat counts nothing here")
def test_another_programs_work_counts_as_load(monkeypatch):
    monkeypatch.setattr(adaptive, "_LOAD_SECONDS", 0)
    load = adaptive._OthersLoad()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    assert 0 < load() <= 1
