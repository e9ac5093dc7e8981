from dataclasses import replace

import pytest

from clinfer.plans import Plans, Recipe
from clinfer.runtime.signature import general
from clinfer.storage.sources import resolve_source
from clinfer.tools.workbench import groups_of, launched_choices, open_engine
from clinfer.tuning.candidates import Bench, Job, next_candidates, winner_of
from clinfer.tuning.trial import Trial
from tests.models import assert_close, dense, make_feeds, reference

JOB = Job("product", 64, ("node",), 1, "default", (("likely", 1.1), ("unlikely", 3.0)))


def plans_for(device, tuned):
    return Plans(resolve_source(dense()), device, Recipe(half=False, fallback=False), tuned)


@pytest.fixture
def bench(device):
    plans = plans_for(device, {})
    signature = general(plans.description.inputs)
    return Bench(device, groups_of(plans.model(), signature, [(37, 8)], device.capabilities, half=False))


def test_the_likeliest_candidates_of_the_costliest_groups_go_first():
    jobs, seconds = [JOB, replace(JOB, uses=3)], [2.0, 1.0]
    assert next_candidates(jobs, seconds, [{}, {}], 2) == [(1, "likely"), (0, "likely")]
    assert next_candidates(jobs, seconds, [{"likely": 1.0}, {"likely": "hung"}], 1) == [(1, "unlikely")]


def test_only_a_clear_gain_displaces_the_default():
    assert winner_of(JOB, {"likely": 0.99, "unlikely": "hung"}) == ("default", 1.0)
    assert winner_of(JOB, {"likely": 0.9, "unlikely": 0.8}) == ("unlikely", 0.8)


def test_a_sound_candidate_is_timed_at_open_sizes(bench):
    (job,) = bench.jobs
    assert job.work == 37
    assert bench.judge(0, job.candidates[0][0]) > 0


def test_a_candidate_that_leaves_work_undone_is_rejected(bench, monkeypatch):
    bench.default_seconds(0)
    write = Trial.write

    def write_idle(trial, choice):
        kernel = write(trial, choice)
        head, _, body = kernel.source.rpartition("status) {")
        return replace(kernel, source=f"{head}status) {{ return; {body}")

    monkeypatch.setattr(Trial, "write", write_idle)
    assert "another result" in bench.judge(0, bench.jobs[0].candidates[0][0])


def test_a_stored_winner_is_launched_and_an_unknown_one_is_ignored(bench, device):
    (job,) = bench.jobs
    feeds = make_feeds(dense(), {"n": job.work})
    for stored, launched in ((job.candidates[0][0],) * 2, ("from another release", job.default)):
        engine = open_engine(plans_for(device, {job.description: {str(job.work): stored}}), device)
        assert_close(engine.run(feeds), reference(dense(), feeds))
        assert launched_choices(engine) == [launched]
