"""One launch for a stretch of kernels gives what a launch for each does."""

import numpy as np
import pytest

from clinfer.device.binaries import has_relays
from clinfer.device.context import open_context
from clinfer.device.relays import Relays
from clinfer.engine.session import WarmSession, engine_of
from tests.small_models import assert_close, normal, reference, with_constants

LAYERS = 40  # their buffers are more than one launch takes


@pytest.fixture(scope="module")
def model(cpu_device):
    assert has_relays(open_context(cpu_device))
    names = ["x", *(f"x{n}" for n in range(1, LAYERS)), "y"]
    lines = [
        f"p{n} = Gemm({names[n]}, W{n}, B{n}) {names[n + 1]} = {'Softmax' if n % 2 else 'Tanh'}(p{n})"
        for n in range(LAYERS)
    ]
    weights = np.random.default_rng(0).standard_normal((LAYERS, 73, 72), np.float32) / 4
    constants = {f"W{n}": weights[n, 1:] for n in range(LAYERS)} | {
        f"B{n}": weights[n, 0] for n in range(LAYERS)
    }
    return with_constants("float[n, 72] x", " ".join(lines), **constants)


@pytest.mark.parametrize("threads", [None, 1])
def test_relayed_kernels_give_the_same_bits_at_every_size(cpu_device, model, threads, own_cache, monkeypatch):
    relayed = WarmSession(model, device=cpu_device, threads=threads)
    monkeypatch.setattr(Relays, "add", lambda *_: None)
    plain = WarmSession(model, device=cpu_device)
    for rows in (1, 700, 3, 700):
        feeds = {"x": normal(rows, 72)}
        (ours,), (theirs,) = relayed.run(None, feeds), plain.run(None, feeds)
        assert (ours == theirs).all()
    assert_close([ours], reference(model, feeds))
    (table,) = (bound.table for bound in engine_of(relayed).loader.loaded()[0].executor.segments)
    assert table.count >= LAYERS * 3 // 2 and table._jobs[-1][1] <= table.count // 8


def test_queued_runs_of_other_sizes_keep_their_own_tables(cpu_device, model):
    session = WarmSession(model, device=cpu_device)
    inputs = [session.to_device(normal(rows, 72)) for rows in (900, 1, 40, 2)]
    queued = [session.run_on_device(None, {"x": item})[0] for item in inputs]
    for item, result in zip(inputs, queued, strict=True):
        np.testing.assert_array_equal(result.numpy(), session.run(None, {"x": item})[0])
