"""The child's side, on small layers and by a clock that the test sets."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

from clinfer.child import Isolated
from clinfer.device.fast_paths import TILES
from clinfer.engine.runs import Engine
from clinfer.engine.trial import bench, judge, layers
from clinfer.engine.trial.run import after_trial
from clinfer.engine.trial.terms import LAYERS, Layer
from tests.device.rig import run_python


@pytest.fixture
def in_process(monkeypatch):
    """Gives the clock: each field's factor on a layer's time."""
    factors = {}

    def seconds(subject, _):
        return np.prod([by for name, by in factors.items() if getattr(subject.device.capabilities, name)])

    for name, size in {"SIDE": 5, "CHANNELS": 32, "TOKENS": 32, "WIDTH": 64}.items():
        monkeypatch.setattr(layers, name, size)
    monkeypatch.setattr(bench, "example", layers.example.__wrapped__)
    monkeypatch.setattr(bench, "_subject", bench.Subject)
    monkeypatch.setattr(bench.Subject, "seconds", seconds)
    monkeypatch.setattr(Isolated, "call", lambda _, function, *given, seconds: function(*given))
    monkeypatch.setattr(judge, "LAYERS", [Layer("product", "fp16")])
    return factors


def finding_of(device, step):
    return judge.Judge(device, Isolated()).find(step, ())


@pytest.mark.parametrize(("factor", "outcome"), [(0.5, "faster"), (1.5, "slower")])
def test_a_right_path_is_judged_by_its_time(pose, in_process, factor, outcome):
    in_process["half_sums"] = factor
    finding = finding_of(pose(half_sums=True), "half_sums")
    assert (finding.outcome, finding.share) == (outcome, factor)


def test_half_sums_fail_where_subnormals_are_flushed(pose, in_process, monkeypatch):
    run = Engine.run

    def flushing(engine, feeds):
        (result,) = run(engine, feeds)
        return [np.where(engine.device.capabilities.half_sums & (np.abs(result) < 2**-14), 0, result)]

    monkeypatch.setattr(Engine, "run", flushing)
    finding = finding_of(pose(half_sums=True), "half_sums")
    assert finding.outcome == "failed" and "subnormal" in finding.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [{"half_dot": True}, {"subgroup_blocks": True}, {"image_texels": 1 << 16}, {"matrix_unit": "amd-rdna3"}],
    ids=str,
)
def test_each_path_changes_a_layer_and_passes_its_check(pose, in_process, monkeypatch, path):
    monkeypatch.setattr(judge, "LAYERS", LAYERS)
    (name,) = path
    in_process[name] = 0.5
    device = after_trial(pose(**path, registers=160))
    assert [(item.outcome, item.detail) for item in device.verdict] == [("faster", ""), ("measured", "")]
    assert len(device.capabilities.tile_costs) == 2 + (name == "subgroup_blocks")


@pytest.mark.slow
def test_a_real_child_that_dies_costs_only_its_own_path(pose, monkeypatch):
    call = Isolated.call

    def crash(child, function, name, background, first, *rest, seconds):
        if name == "check" and first.capabilities.half_sums:
            return call(child, os.abort, seconds=seconds)
        return call(child, function, name, background, first, *rest, seconds=seconds)

    monkeypatch.setattr(Isolated, "call", crash)
    found = {item.step: item for item in after_trial(pose(half_sums=True)).verdict}
    assert (found["half_sums"].outcome, found["half_sums"].detail) == ("failed", "crashed (Aborted)")
    assert found[TILES].costs or found[TILES].detail == "the device was busy"


@pytest.mark.slow
def test_the_child_has_low_priority_and_ends_with_a_program_that_never_waits_for_it(tmp_path):
    code = """
        import os, time
        from dataclasses import replace
        import clinfer, clinfer.child as child
        from clinfer.device.records import RECORDS
        from tests.small_models import dense, normal
        small = clinfer.InferenceSession(dense(), device="cpu").device.restricted(RECORDS["generic-gpu"])
        session = clinfer.InferenceSession(
            dense(), device=replace(small, kind="gpu", offered=small.capabilities).judged(())
        )
        children, start = [], child.Child.__init__
        child.Child.__init__ = lambda self, **options: (start(self, **options), children.append(self))[0]
        session.run(None, {"x": normal(3, 8)})
        deadline = time.monotonic() + 60
        while not (children and os.getpriority(os.PRIO_PROCESS, children[0].pid) >= 10):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        print(children[0].pid)
    """
    status = Path(f"/proc/{run_python(code, CLINFER_CACHE_DIR=tmp_path)}/status")
    for _ in range(200):
        if not status.exists() or "zombie" in status.read_text():
            return
        time.sleep(0.05)
    pytest.fail("the child outlived its parent")
