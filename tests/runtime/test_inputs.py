"""Arrays and queues that come from other libraries."""

import gc

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import clinfer
from clinfer import ClinferError, InferenceSession
from clinfer.device import api
from tests.compiler.ops.models import Graph, normal, on_onnx_runtime
from tests.networks import assert_close, perceptron

GRAPH = perceptron()
GIVEN = GRAPH.feeds["in0"]
EXPECTED = on_onnx_runtime(GRAPH.model(), GRAPH.feeds)


class OnlyDlpack:
    def __dlpack__(self, **options):
        return GIVEN.__dlpack__(**options)

    def __dlpack_device__(self):
        return GIVEN.__dlpack_device__()


class OnAnotherDevice:
    """As CuPy's arrays and PyTorch's CUDA tensors: they reach the host only when asked through DLPack."""

    def __dlpack__(self, dl_device=None, **options):
        assert dl_device == (1, 0)
        return GIVEN.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion is not allowed.")


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return GIVEN


@pytest.fixture(scope="module")
def session(cpu_device):
    return clinfer.InferenceSession(GRAPH.model(), device=cpu_device)


@pytest.fixture
def own_queue(device):
    context = cl.Context([device.handle])
    yield cl.CommandQueue(context)


@pytest.mark.parametrize(
    "given",
    [
        OnlyDlpack(),
        OnAnotherDevice(),
        OnlyArray(),
        memoryview(GIVEN),
        GIVEN.tolist(),
        np.asfortranarray(GIVEN),
        np.repeat(GIVEN, 2, axis=1)[:, ::2],
        np.frombuffer(GIVEN.tobytes(), np.float32).reshape(GIVEN.shape),
        GIVEN.astype(">f4"),
    ],
    ids=["dlpack", "gpu", "__array__", "buffer", "lists", "fortran", "strided", "read-only", "big-endian"],
)
def test_any_kind_of_host_array_is_an_input(session, given):
    assert_close(session.run(None, {"in0": given}), EXPECTED)


@pytest.mark.slow
def test_a_torch_tensor_is_an_input(session):
    torch = pytest.importorskip("torch")
    assert_close(session.run(None, {"in0": torch.from_numpy(GIVEN.T.copy()).T}), EXPECTED)
    with pytest.raises(ClinferError, match="detach"):
        session.run(None, {"in0": torch.ones(5, 16, requires_grad=True)})


def test_a_model_runs_on_the_callers_queue_and_arrays_cross_with_no_copy(own_queue):
    session = clinfer.InferenceSession(GRAPH.model(), device=own_queue)
    theirs = cl.array.to_device(own_queue, GIVEN)
    before = session.stats
    output = session.run_on_device(None, {"in0": theirs})[0].to_pyopencl()
    assert session.to_device(theirs).to_pyopencl().base_data == theirs.base_data
    after = session.stats
    assert (after.bytes_to_device, after.bytes_from_device) == (
        before.bytes_to_device,
        before.bytes_from_device,
    )
    assert output.queue == own_queue
    assert_close([output.get()], EXPECTED)
    assert np.array_equal(theirs.get(), GIVEN)


def test_a_converted_output_is_never_reused_by_later_runs(session):
    output = session.run_on_device(None, GRAPH.feeds)[0].to_pyopencl()
    gc.collect()
    for _ in range(4):
        session.run(None, {"in0": -GIVEN})
    assert_close([output.get()], EXPECTED)


def test_an_array_on_another_queue_of_the_context_is_waited_for(own_queue):
    session = clinfer.InferenceSession(GRAPH.model(), device=own_queue)
    theirs = cl.array.to_device(cl.CommandQueue(own_queue.context), GIVEN, async_=True)
    assert_close(session.run(None, {"in0": theirs}), EXPECTED)


def test_arrays_that_cannot_be_shared_are_refused(session, cpu_device):
    context = cl.Context([cpu_device.handle])
    with pytest.raises(ClinferError, match="another context"):
        session.run(None, {"in0": cl.array.to_device(cl.CommandQueue(context), GIVEN)})
    larger = session.to_device(normal(16, 16)).to_pyopencl()
    for view in (larger[1:], larger.T):
        with pytest.raises(ClinferError, match="C-contiguous"):
            session.run(None, {"in0": view})


@pytest.mark.parametrize("count", [1, 9])
def test_arrays_of_one_size_keep_their_buffers_from_run_to_run(cpu_device, monkeypatch, count):
    graph = Graph()
    session = InferenceSession(
        graph.model(*(graph.add("Neg", normal(64)) for _ in range(count))), device=cpu_device
    )
    session.warm_up()
    for _ in range(2):
        session.run(None, graph.feeds)
    bound, bind = [], api.set_argument
    monkeypatch.setattr(api, "set_argument", lambda *arguments: bound.append(arguments) or bind(*arguments))
    np.testing.assert_array_equal(session.run(None, graph.feeds), -np.array([*graph.feeds.values()]))
    assert not bound
