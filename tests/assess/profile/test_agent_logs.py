"""Judging logs as the agent writes them, with no clock and no GPU."""

import json

import pytest

from clinfer.assess.profile.agent_logs import read_samples
from clinfer.assess.profile.launch import Ending
from clinfer.assess.profile.summary import summarise
from clinfer.assess.profile.timeline import share_out

ARRAYS = {"there": [2, 0, True], "large": [2, 1 << 20, False], "tiny": [1, 32, False]}


def write_log(folder, process, *moments, slots=100, others=()):
    """Each moment is an expression and a thread's state, for one second."""
    script = folder / f"{process}.py"
    script.write_text("\n".join(["import numpy, os, time, zlib", *(text for text, _ in moments)]))
    records = [{"process": process}, {"gpu": True}, *others]
    for at, (text, state) in enumerate(moments):
        frames, position = [[str(script), "<module>", at + 2]], [at + 2, at + 2, 0, len(text)]
        records.append({"stack": at, "frames": frames, "position": position, "arrays": ARRAYS})
        records.append(
            {"start": at, "end": at + 1, "slots": slots, "samples": 100, "threads": [[process, at, state]]}
        )
    (folder / f"{process}.jsonl").write_text("\n".join(map(json.dumps, records)))


def judged(folder):
    recording = read_samples(folder, 7, {})
    return summarise(recording, share_out(recording.spans), (), Ending("finished"))


@pytest.mark.parametrize(
    ("expression", "state", "share", "verdict"),
    [
        ("large @ large", "native", "numeric", "offload"),
        ("large @ large", "python", "numeric", "offload"),
        ("zlib.compress(data)", "native", "numeric", "stay"),
        ("total + 1", "python", "interpreter", "cython"),
        ("tiny * tiny", "python", "interpreter", "restructure"),
        ("numpy.dot(tiny, tiny)", "held", "interpreter", "restructure"),
        ("large.tolist()", "held", "interpreter", "restructure"),
        ("there @ there", "python", "interpreter", "restructure"),
        ("time.sleep(1)", "blocked", "io", "fix-io"),
        ("file.read()", "native", "io", "fix-io"),
        ("os.remove(name)", "native", "io", "fix-io"),
        ("cursor.execute(query)", "native", "io", "fix-io"),
    ],
)
def test_an_expression_and_a_state_give_the_share_and_the_verdict(
    tmp_path, expression, state, share, verdict
):
    write_log(tmp_path, 7, (expression, state))
    profile = judged(tmp_path)
    assert (getattr(profile.shares, share), profile.verdict, profile.notes) == (1, verdict, ())


def test_a_call_that_often_blocks_is_io_also_while_it_runs(tmp_path):
    blocked = {"start": 1, "end": 2, "slots": 100, "samples": 100, "threads": [[7, 0, "blocked"]]}
    write_log(tmp_path, 7, ("store.lookup(key)", "native"))
    with (tmp_path / "7.jsonl").open("a") as log:
        log.write("\n" + json.dumps(blocked))
    assert judged(tmp_path).shares.io == 1


@pytest.mark.parametrize(("wait", "asleep"), [("time.sleep(1)", "blocked"), ("lock.acquire()", "lock")])
def test_a_heartbeat_that_waits_for_the_gil_takes_no_time_from_the_thread_that_works(tmp_path, wait, asleep):
    write_log(tmp_path, 7, (wait, asleep), ("total + 1", "python"))
    woken = {"start": 1, "end": 2, "slots": 0, "samples": 0, "threads": [[8, 0, "python"]]}
    with (tmp_path / "7.jsonl").open("a") as log:
        log.write("\n" + json.dumps(woken))
    assert judged(tmp_path).shares.interpreter == 0.5


@pytest.mark.parametrize(("size", "share"), [(512, "interpreter"), (1 << 20, "numeric")])
def test_a_librarys_wrapper_is_judged_by_the_arrays_that_it_holds(tmp_path, size, share):
    frames = [["/site-packages/numpy/_core/fromnumeric.py", "_wrapfunc", 54]]
    stack = {"stack": 0, "frames": frames, "position": None, "arrays": {"obj": [1, size, False]}}
    sample = {"start": 0, "end": 1, "slots": 100, "samples": 100, "threads": [[7, 0, "held"]]}
    write_log(tmp_path, 7, others=[stack, sample])
    assert getattr(judged(tmp_path).shares, share) == 1


@pytest.mark.parametrize("wait", ["float(there[0, 0])", "there @ there", "stream.synchronize()"])
def test_waiting_for_a_gpu_is_shown_apart(tmp_path, wait):
    write_log(tmp_path, 7, (wait, "native"), (wait, "native"), ("total + 1", "python"))
    profile = judged(tmp_path)
    assert (profile.gpu_wait_seconds, profile.seconds, profile.verdict) == (2, 1, "stay")


def test_a_parents_wait_is_its_childs_start_up_and_work(tmp_path):
    write_log(tmp_path, 7, *[("child.join()", "blocked")] * 2)
    write_log(tmp_path, 8, ("total + 1", "python"), others=[{"boot": 1, "seconds": 1}])
    profile = judged(tmp_path)
    assert (profile.startup_seconds, profile.shares.interpreter) == (1, 1)


def test_missed_samples_are_owned_up_to(tmp_path):
    write_log(tmp_path, 7, ("total + 1", "python"), slots=300)
    assert "Only 100 of 300" in judged(tmp_path).notes[0]
