"""What the parent makes of the child's answers, which a script gives here."""

import json
import threading
import time
import warnings
import zipfile
from dataclasses import replace

import pytest

import clinfer
from clinfer.child import Crashed, TimedOut
from clinfer.device import fast_paths, verdicts
from clinfer.device.api import OutOfMemory
from clinfer.device.discovery import make_device
from clinfer.device.drivers import Driver
from clinfer.device.fast_paths import FAST_PATHS, TILES
from clinfer.device.probe.survey import Tried
from clinfer.engine.trial import run
from clinfer.engine.trial.judge import TILE_FAMILIES, Judge
from clinfer.engine.trial.run import after_trial
from clinfer.engine.trial.terms import Timing
from clinfer.errors import ClinferError
from clinfer.models.sources import BUNDLE_MANIFEST
from tests.small_models import check, dense, normal
from tests.stored.made_up import LISTING

LOCAL, REGISTER, SUBGROUP = TILE_FAMILIES
FEEDS = {"x": normal(3, 8)}


class Script:
    """`effects` gives each path's or forced family's factor on the time, or its error."""

    def __init__(self):
        self.effects, self.is_steady, self.asked, self.fails_in = {}, True, [], "check"

    def ask(self, function, first, *rest, seconds=0):
        self.asked.append(function)
        if function == "time_by_turns":
            return [Timing(self._seconds(device), self.is_steady, 1) for device, _ in first]
        names = self._names(first)
        for error in [self.effects.get(name) for name in ["plain", *names]] * (function == self.fails_in):
            if isinstance(error, BaseException):
                raise error
        if function == "predictions":
            return dict.fromkeys(rest[0], 4.0 if rest[1] == REGISTER else 1.0)
        return [[name for name in names if name in self.effects]] * len(rest[0])

    def _names(self, device):
        record = device.capabilities
        left = [family for family in TILE_FAMILIES if family not in record.avoided_variants]
        return [path for path in FAST_PATHS if getattr(record, path)] + left * (len(left) == 1)

    def _seconds(self, device):
        seconds = 1.0
        for name in self._names(device):
            seconds *= self.effects.get(name, 1)
        return seconds


@pytest.fixture(autouse=True)
def script(monkeypatch):
    found = Script()
    monkeypatch.setattr(Judge, "ask", lambda _, *given, **options: found.ask(*given, **options))
    monkeypatch.setattr(run, "_DELAY_S", 0)
    return found


def outcomes(device):
    return {finding.step: finding.outcome for finding in device.verdict}


def join_background():
    for thread in threading.enumerate():
        if thread.name == "clinfer-trial":
            thread.join()


def test_only_a_path_that_is_right_and_faster_is_used(pose, script):
    offered = {"half_sums": True, "half_dot": True, "matrix_unit": "amd-rdna3", "image_texels": 1 << 16}
    script.effects = {"image_texels": 0.99, "half_sums": 0.6, "matrix_unit": Crashed("crashed (Aborted)")}
    new = pose(**offered, subgroup_blocks=True)
    assert not any(getattr(new.capabilities, path) for path in FAST_PATHS)
    device = after_trial(new)
    assert outcomes(device) == {
        "subgroup_blocks": "unused",
        "image_texels": "slower",
        "half_sums": "faster",
        "half_dot": "unused",
        "matrix_unit": "failed",
        TILES: "measured",
    }
    assert [path for path in FAST_PATHS if getattr(device.capabilities, path)] == ["half_sums"]
    script.asked.clear()
    assert after_trial(new).capabilities == device.capabilities
    assert script.asked == []


def test_tile_costs_are_measured_over_predicted_time(pose, script):
    script.effects = {"subgroup_blocks": 1, LOCAL: 1.26, REGISTER: 2.0, SUBGROUP: 0.9}
    costs = after_trial(pose(subgroup_blocks=True)).capabilities.tile_costs
    assert dict(costs) == {LOCAL: 2.5, REGISTER: 1.0, SUBGROUP: 1.8}


def test_a_tile_family_that_is_wrong_is_the_last_resort(pose, script):
    script.effects = {LOCAL: ClinferError("is off by 1")}
    assert after_trial(pose()).capabilities.tile_costs == ((LOCAL, 1000),)


@pytest.mark.parametrize(
    "hindrance",
    [
        {"is_steady": False, "effects": {"half_sums": 1.01}},
        {"effects": {"half_sums": OutOfMemory("full")}},
        {"effects": {"half_sums": 0.5, "plain": Crashed("crashed (Aborted)")}},
    ],
)
def test_a_busy_or_broken_machine_condemns_no_path_for_ever(pose, script, monkeypatch, hindrance):
    vars(script).update(hindrance)
    device = after_trial(pose(half_sums=True))
    assert outcomes(device)["half_sums"] == "unclear"
    assert not device.capabilities.half_sums and not device.steps_due
    script.effects, script.is_steady, now = {"half_sums": 0.9}, True, time.time()
    monkeypatch.setattr(time, "time", lambda: now + 4000)
    assert after_trial(pose(half_sums=True)).capabilities.half_sums


def test_unsteady_timings_leave_the_cost_model_alone(pose, script):
    script.effects, script.is_steady = {"half_sums": 0.5}, False
    record = after_trial(pose(half_sums=True)).capabilities
    assert (record.half_sums, record.tile_costs) == (True, ())


@pytest.mark.parametrize(("fails_in", "outcome"), [("check", "failed"), ("build", "unclear")])
def test_a_hang_is_a_failure_unless_low_priority_may_explain_it(pose, script, fails_in, outcome):
    script.effects, script.fails_in = {"half_sums": TimedOut("gave no answer")}, fails_in
    run.start_in_background(pose(half_sums=True))
    join_background()
    assert outcomes(pose(half_sums=True))["half_sums"] == outcome


def test_a_trial_that_is_cut_short_is_taken_up_and_counts_only_when_whole(pose, script):
    script.effects = {"half_sums": 0.5, "half_dot": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        after_trial(pose(half_sums=True, half_dot=True))
    device = pose(half_sums=True, half_dot=True)
    assert (device.steps_due, device.capabilities.half_sums) == (["half_dot", TILES], False)
    script.effects = {"half_sums": 2, "half_dot": 0.5}
    assert outcomes(after_trial(device)) == {"half_sums": "faster", "half_dot": "faster", TILES: "measured"}


def test_it_starts_behind_the_first_result_and_serves_later_sessions(pose, script):
    script.effects, device = {"half_sums": 0.5}, pose(half_sums=True)
    first = clinfer.InferenceSession(dense(), device=device)
    join_background()
    assert script.asked == []
    first.run(None, FEEDS)
    join_background()
    assert not first.device.capabilities.half_sums
    assert check(dense(), device, feeds=FEEDS).device.capabilities.half_sums


def test_one_trial_runs_at_a_time(pose, script, monkeypatch):
    with run._alone(lambda: None):
        run.start_in_background(pose())
        time.sleep(0.1)
        assert script.asked == []
    join_background()
    assert outcomes(pose()) == {TILES: "measured"}


def test_restricted_records_cpus_and_tensor_cores_need_none(pose, script, cpu_device):
    new = pose(half_sums=True, half_dot=True)
    given = new.restricted(replace(new.capabilities, half_sums=True))
    tensor_cores = make_device(Driver("lib.so", ""), LISTING, Tried(None, {"tensor_cores": True}))
    for device in (given, cpu_device, tensor_cores):
        assert after_trial(device) is device
    assert given.capabilities.half_sums and script.asked == []


def test_a_found_gpu_gets_its_stored_verdict_less_what_failed_the_self_test(pose, script, monkeypatch):
    def found():
        return make_device(Driver("lib.so", ""), LISTING, Tried(None, {"has_half": True, "half_sums": True}))

    script.effects = {"half_sums": 0.5}
    assert found().offered.half_sums and not found().capabilities.half_sums
    after_trial(found())
    assert found().capabilities.half_sums
    monkeypatch.setattr(verdicts, "load", lambda _: ("half_sums",))
    assert not after_trial(found()).capabilities.half_sums


def test_a_bundle_brings_its_verdict_but_not_against_a_failure_here(pose, script, tmp_path):
    script.effects, path = (
        {"half_sums": 0.5, "half_dot": ClinferError("in /home/somebody")},
        tmp_path / "bundle",
    )
    new = pose(half_sums=True, half_dot=True)
    clinfer.compile_bundle(dense(), path, device=new)
    with zipfile.ZipFile(path) as archive:
        assert "somebody" not in json.dumps(json.loads(archive.read(BUNDLE_MANIFEST)))
    fast_paths.store(new.identity, new.offered, ())  # as on another machine
    script.asked.clear()
    with warnings.catch_warnings(action="error", category=clinfer.ClinferWarning):
        session = clinfer.InferenceSession(path, device=new)
    session.run(None, FEEDS)
    join_background()
    assert (session.device.capabilities.half_sums, session.stats.kernels_built, script.asked) == (True, 0, [])
    script.effects = {"half_sums": ClinferError("is off by 1")}
    with pytest.warns(clinfer.ClinferWarning, match="another device"):
        assert not clinfer.InferenceSession(path, device=after_trial(new)).device.capabilities.half_sums
