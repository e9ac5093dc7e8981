"""A CPU's kernels use the caller's own arrays, however those lie in memory."""

import ctypes
import itertools
import mmap
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.assess.selftest.cases import parse_model
from clinfer.engine.session import engine_of
from tests.small_models import assert_close, normal, reference

LAYER = "float[n, 37] x, float[37, 21] Weights", "a = MatMul(x, Weights) y = Softmax(a)"


@pytest.fixture
def device(cpu_device):
    if not engine_of(InferenceSession(parse_model(*LAYER), device=cpu_device)).link.reads_any_memory:
        pytest.skip("the runtime shares no system memory")
    return cpu_device


def fenced(array, *, at_end):
    """A read-only copy. To touch the page beside it, or to write to it, ends the process."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + at_end * (pages - array.nbytes))
    copy[...], copy.flags.writeable = array, False
    protect, start = ctypes.CDLL(None).mprotect, memory.ctypes.data
    assert not protect(ctypes.c_void_p(start), ctypes.c_size_t(memory.size), 0)
    assert not protect(ctypes.c_void_p(start + mmap.PAGESIZE), ctypes.c_size_t(pages), mmap.PROT_READ)
    return copy


def test_neither_input_nor_output_takes_device_memory(device):
    session = InferenceSession(parse_model("float[n] x", "y = Relu(x)"), device=device)
    (y,) = session.run(None, {"x": (x := normal(1 << 20))})
    np.testing.assert_array_equal(y, x.clip(0))
    assert session.stats.device_bytes < x.nbytes // 8 and y.flags.owndata


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    "inputs, nodes, shape",
    [
        (*LAYER, (5, 37)),
        (
            "float[1, 3, 13, 11] x, float[9, 3, 3, 3] Stem",
            "y = Conv<pads=[1, 1, 1, 1]>(x, Stem)",
            (1, 3, 13, 11),
        ),
        ("float[1, 5, h, 19] x", "y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)", (1, 5, 7, 19)),
        ("float[a, b] x", "y = Transpose(x)", (17, 35)),
        (
            "float[2, n, 24] x",
            "k = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, k) w = Softmax(s) y = MatMul(w, x)",
            (2, 19, 24),
        ),
    ],
)
def test_an_input_is_only_read_and_only_within_its_bounds(device, inputs, nodes, shape, at_end):
    model, x = parse_model(inputs, nodes), normal(*shape)
    session = InferenceSession(model, device=device)
    assert_close(session.run(None, {"x": fenced(x, at_end=at_end)}), reference(model, {"x": x}))


def test_any_layout_gives_the_bits_that_a_device_array_does(device):
    session, x = InferenceSession(parse_model(*LAYER), device=device), normal(9, 37)
    odd = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    odd[...] = x
    for given in x, np.asfortranarray(x), x[::-1].copy()[::-1], odd, x:
        (y,) = session.run(None, {"x": given})
        np.testing.assert_array_equal(y, session.run(None, {"x": session.to_device(x)})[0])


def test_earlier_results_stay_as_they_were_while_threads_run(device):
    model, batches = parse_model(*LAYER), [normal(1 + number % 7, 37) + number for number in range(60)]
    session = InferenceSession(model, device=device)
    with ThreadPoolExecutor(3) as pool:
        results = [*pool.map(lambda x: session.run(None, {"x": x}), batches)]
    for x, found in zip(batches[::7], results[::7], strict=True):
        assert_close(found, reference(model, {"x": x}), 1e-4)


def test_the_arrays_outlive_a_run_that_is_interrupted_at_any_call(device):
    session, x = InferenceSession(parse_model(*LAYER), device=device), normal(9, 37)
    link, (expected,) = engine_of(session).link, session.run(None, {"x": x})
    queued = []

    def interrupt(frame, event, _):
        nonlocal calls
        if event == "call" and frame.f_code.co_name == "replay":
            queued.extend(map(weakref.ref, frame.f_back.f_locals["arrays"].values()))
        elif frame.f_code.co_name == "verify":  # the wait is over
            queued.clear()
        elif event in ("call", "c_return") and queued and not (calls := calls - 1):
            raise KeyboardInterrupt

    for first in itertools.count(1):
        calls = first
        sys.setprofile(interrupt)
        try:
            session.run(None, {"x": x.copy()})
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert all(array() is not None for array in queued)
        queued.clear()
        link.drain()
    assert first > 10 and not link.context.lock._is_owned()
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)


def test_an_output_past_the_limit_is_refused(device):
    model = parse_model("float[n, 1] x", "t = Transpose(x) y = Mul(x, t)")
    session = InferenceSession(model, device=device, memory_limit=1 << 20)
    with pytest.raises(ClinferError, match="memory_limit"):
        session.run(None, {"x": normal(1000, 1)})
    assert session.run(None, {"x": normal(10, 1)})[0].shape == (10, 10)
