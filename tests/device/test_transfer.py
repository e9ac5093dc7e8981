"""Copies between host and device, which on some CPU runtimes are done in place."""

import _thread
import gc
import weakref

import numpy as np
import pytest

from clinfer import InferenceSession
from clinfer.device import api, transfer
from clinfer.engine.session import engine_of
from tests.small_models import parse_model


def test_a_new_input_never_reaches_a_run_that_is_still_queued(cpu_device):
    model = parse_model(
        "float[512, 512] x, float[512, 512] Weights",
        "a = MatMul(x, Weights) b = MatMul(a, Weights) c = MatMul(b, Weights) y = Add(c, x)",
    )
    session = InferenceSession(model, device=cpu_device)
    first, second = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    (expected,) = session.run(None, {"x": first})
    for _ in range(5):
        (queued,) = session.run_on_device(None, {"x": first})  # its input's buffer is back in the pool
        session.run(None, {"x": second.T})
        np.testing.assert_array_equal(queued.numpy(), expected)


def test_a_backlog_is_awaited_on_a_thread_unless_one_as_long_was_quick(cpu_device, monkeypatch):
    session = InferenceSession(parse_model("float[4] x", "y = Relu(x)"), device=cpu_device)
    feeds = {"x": session.to_device(np.ones(4, np.float32))}
    monkeypatch.setattr(transfer, "_LONG_WAIT", 3600)
    session.run(None, feeds)
    started, start = [], _thread.start_new_thread
    monkeypatch.setattr(_thread, "start_new_thread", lambda *call: started.append(call) or start(*call))

    def threads_for(runs):
        started.clear()
        for _ in range(runs):
            session.run_on_device(None, feeds)
        session.synchronize()
        return len(started)

    assert [threads_for(runs) for runs in (8, 12, 12, 13)] == [0, 1, 0, 1]
    monkeypatch.setattr(transfer, "_LONG_WAIT", 0)
    threads_for(12)
    monkeypatch.setattr(transfer, "_LONG_WAIT", 3600)
    assert [threads_for(runs) for runs in (1, 12)] == [1, 1]


def test_an_interrupted_upload_keeps_what_its_queued_copy_reads(cpu_device, monkeypatch):
    link = engine_of(InferenceSession(parse_model("float[4] x", "y = Relu(x)"), device=cpu_device)).link

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "check", interrupt)  # just after the write has been queued
    array = np.ones(1 << 20, np.float32)
    is_kept = weakref.ref(array)
    with pytest.raises(KeyboardInterrupt):
        link.upload(array)
    del array
    gc.collect()
    assert is_kept() is not None
