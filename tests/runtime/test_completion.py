"""A run that didn't complete gives an error, and an interrupted one leaves the session whole."""

import itertools
import sys

import numpy as np
import pytest

import clinfer
from clinfer import ClinferError, InferenceSession
from clinfer.device import api, context, status
from tests.small_models import assert_close, lookup, normal, parse_model, reference

TWO_LAYERS = "float[n, 8] x, float[8, 8] W", "p = MatMul(x, W) t = Tanh(p) y = MatMul(t, W)"


@pytest.fixture(params=["cpu", "pocl", pytest.param("nvidia", marks=pytest.mark.nvidia)])
def losable(request, monkeypatch):
    """A device with a context of its own, which no other test's sessions share."""
    monkeypatch.setattr(context, "_ours", {})
    return request.getfixturevalue(f"{request.param}_device")


@pytest.mark.parametrize("dropped", [0, -1])
@pytest.mark.parametrize("way", ["run", "numpy", "synchronize"])
def test_a_launch_that_never_ran_is_a_lost_device(losable, monkeypatch, way, dropped):
    model = parse_model(*TWO_LAYERS)
    session, feeds = InferenceSession(model, device=losable), {"x": normal(3, 8)}
    session.run(None, feeds)
    ways = {
        "run": lambda: session.run(None, feeds),
        "numpy": lambda: session.run_on_device(None, feeds)[0].numpy(),
        "synchronize": lambda: (session.run_on_device(None, feeds), session.synchronize()),
    }
    with monkeypatch.context() as patch:
        enqueue, count = api.enqueue_kernel, itertools.count()
        (table,) = (bound.table for bound in session._engine.loader.loaded()[0].executor.segments)
        table._loop, lost = None, dropped % table._jobs[-1][1]
        patch.setattr(api, "enqueue_kernel", lambda *given: 0 if next(count) == lost else enqueue(*given))
        with pytest.raises(ClinferError, match="device was lost"):
            ways[way]()
    with pytest.raises(ClinferError, match="Open a new session"):
        session.run(None, feeds)
    assert_close(InferenceSession(model, device=losable).run(None, feeds), reference(model, feeds))


def test_a_read_that_failed_is_a_lost_device(pocl_device, monkeypatch):
    monkeypatch.setattr(context, "_ours", {})
    session = InferenceSession(parse_model(*TWO_LAYERS), device=pocl_device)
    monkeypatch.setattr(api, "final_status", lambda _: -5)
    with pytest.raises(ClinferError, match="device was lost"):
        session.run(None, {"x": normal(3, 8)})


def test_each_of_many_unchecked_runs_keeps_its_own_outcome(losable):
    session = InferenceSession(lookup(), device=losable)
    good, bad = ({"ids": session.to_device(np.int64([place]))} for place in (3, 7))
    results = [
        session.run_on_device(None, bad if run % 700 == 5 else good)[0] for run in range(2 * status.SLOTS + 9)
    ]
    for run, result in enumerate(results):
        if run % 700 == 5:
            with pytest.raises(ClinferError, match="out of range"):
                result.numpy()
        else:
            result.numpy()
    session.synchronize()


def interrupted_at(line, call):
    """Whether the call reached that many of the package's lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(clinfer.__path__[0]) or frame.f_code.co_name == "__del__":
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    except ClinferError:
        pass
    finally:
        sys.settrace(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fails", [False, True])
def test_an_interrupt_at_any_line_leaves_later_runs_right(losable, fails):
    model = parse_model(
        "int64[n] ids, float[7, 8] Table, float[8, 8] W",
        "x = Gather(Table, ids) p = MatMul(x, W) y = MatMul(p, W)",
    )
    session = InferenceSession(model, device=losable)
    small, large = ({"ids": np.arange(count) % 7} for count in (3, 5000))
    expected = [reference(model, feeds) for feeds in (large, small)]
    for line in itertools.count():
        session._engine.loader.loaded()[0].executor.release_scratch()
        session.run(None, small)
        # Scratch grows, and with a bad index the run also goes through the telling of its fault.
        if not interrupted_at(line, lambda: session.run(None, {"ids": large["ids"] + fails})):
            break
        for feeds, wanted in zip((large, small), expected, strict=True):
            assert_close(session.run(None, feeds), wanted)
    assert line > 200
