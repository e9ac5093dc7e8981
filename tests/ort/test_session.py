import logging
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

from clinfer import ClinferError, ort
from clinfer.ort.values import DEVICE_TYPE
from tests.compiler.graph.models import parse
from tests.ort.conftest import WEIGHTS
from tests.small_models import lookup

OPENCL, CPU = "OpenCLExecutionProvider", "CPUExecutionProvider"
X = np.array([[1, 2, 3], [-4, 5, 0]], np.float32)
Y = np.maximum(X @ WEIGHTS, 0)


@pytest.mark.parametrize(
    "providers", [None, [CPU], [(CPU, {"use_arena": "0"})], [OPENCL, "CUDAExecutionProvider"]]
)
def test_a_session_that_asks_for_nothing_else_runs_on_opencl(model, providers, caplog, cpu_device):
    caplog.set_level(logging.INFO)
    session = ort.InferenceSession(model, ort.SessionOptions(), providers)
    np.testing.assert_array_equal(session.run([], {"x": X}), [Y, -Y])
    assert session.get_providers() == [OPENCL, CPU]
    assert f"layer.onnx: {cpu_device.name}" in caplog.text


def test_a_session_describes_its_model_as_onnx_runtime_does(model):
    theirs = onnxruntime.InferenceSession(model)
    for ours in (
        ort.InferenceSession(model),
        ort.InferenceSession(model.read_bytes()),
    ):  # the second is cached
        for side in ("get_inputs", "get_outputs"):
            described = [
                [(one.name, one.type, one.shape) for one in getattr(each, side)()] for each in (ours, theirs)
            ]
            assert described[0] == described[1]
        for field, value in vars(ours.get_modelmeta()).items():
            assert value == getattr(theirs.get_modelmeta(), field)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_asks_for_another_provider_is_left_alone(model, caplog):
    session = ort.InferenceSession(model, providers=["CUDAExecutionProvider", CPU])
    assert OPENCL not in session.get_providers() and "asks for CUDAExecutionProvider" in caplog.text
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [Y])
    np.testing.assert_array_equal(session.run(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)}), [Y])
    session.set_providers([CPU])
    assert session.get_providers()[0] == OPENCL


def test_weights_replaced_through_the_options_are_not_ignored(model):
    options = ort.SessionOptions()
    doubled = ort.OrtValue.ortvalue_from_numpy(2 * WEIGHTS)
    options.add_initializer("w", doubled)
    np.testing.assert_array_equal(ort.InferenceSession(model, options).run(["y"], {"x": X}), [2 * Y])


def test_a_program_that_feeds_an_initializer_stays_on_the_device():
    text = "g (float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }"
    session = ort.InferenceSession(parse(text, w=X[0]).SerializeToString())
    assert [each.name for each in session.get_overridable_initializers()] == ["w"]
    np.testing.assert_array_equal(session.run(None, {"x": X[0]}), [2 * X[0]])
    assert session.get_providers()[0] == OPENCL
    np.testing.assert_array_equal(session.run(None, {"x": X[0], "w": X[1]}), [X.sum(0)])
    assert session.get_providers()[0] == OPENCL


@pytest.mark.parametrize("feeds", [{}, {"x": X, "z": X}, {"x": X.T}, {"x": X.astype(np.float64)}])
def test_a_bad_input_is_caught_by_the_handler_that_was_written_for_onnx_runtime(model, feeds):
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(model).run(None, feeds)
    session = ort.InferenceSession(model)
    with pytest.raises(theirs.type) as ours:
        session.run(None, feeds)
    assert isinstance(ours.value, ClinferError) and session.get_providers()[0] == OPENCL


@pytest.mark.filterwarnings("ignore::clinfer.ClinferWarning")
def test_names_scalars_and_strings_are_taken_as_loosely_as_onnx_runtime_takes_them():
    text = (
        "g (float k, float[3] x, string[n] s) => (float[3] y, string[n] t) { y = Mul(x, k) t = Identity(s) }"
    )
    data = parse(text).SerializeToString()
    feeds = {"k": np.array([2], np.float32), "x": X[0], "s": np.array(["a", "bé"])}
    ours, theirs = (
        module.InferenceSession(data).run(dict.fromkeys("ty").keys(), feeds) for module in (ort, onnxruntime)
    )
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(our, their, strict=True)


def test_a_free_dimension_override_fixes_the_size(model):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    session = ort.InferenceSession(model, options)
    assert session.get_inputs()[0].shape == [2, 3]
    np.testing.assert_array_equal(session.run(["y"], {"x": X.tolist()}), [Y])
    with pytest.raises(ClinferError, match="'x'"):
        session.run(None, {"x": X[:1]})


def test_the_file_may_be_deleted_once_the_session_exists(model):
    session = ort.InferenceSession(model)
    model.unlink()
    np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])


@pytest.mark.parametrize(
    ("options", "cause"), [({"precison": "fp16"}, "no option"), ({"precision": "int3"}, "fp16")]
)
def test_a_mistyped_provider_option_is_refused(model, options, cause):
    with pytest.raises(ClinferError, match=cause):
        ort.InferenceSession(model, providers=[OPENCL], provider_options=[options])


def test_a_format_that_only_onnx_runtime_reads_goes_to_it_unless_forbidden(model, caplog):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(model.with_suffix(".ort"))
    ort.InferenceSession(model, options)
    session = ort.InferenceSession(model.with_suffix(".ort"))
    np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])
    assert "own .ort format" in caplog.text
    with pytest.raises(ClinferError, match=r"own \.ort format"):
        ort.InferenceSession(model.with_suffix(".ort"), providers=[(OPENCL, {"engine": "clinfer"})])


@pytest.mark.parametrize(("times", "provider"), [((1, 2), OPENCL), ((2, 1), CPU)])
def test_the_engine_that_measures_faster_is_kept(model, monkeypatch, times, provider):
    clock = iter(times)
    monkeypatch.setattr("clinfer.ort.engine._time_runs", lambda session, feeds: next(clock))
    session = ort.InferenceSession(model, providers=[(OPENCL, {"engine": "fastest"})])
    for _ in range(2):
        np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])
    assert session.get_providers()[0] == provider


def test_an_asynchronous_run_reports_its_result_or_its_error(model):
    session, answers = ort.InferenceSession(model), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    results, user_data, error = answers.get()
    assert (results[0].tolist(), user_data, error) == (Y.tolist(), "mine", "")
    options = ort.RunOptions()
    options.terminate = True
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), None, options)
    assert "terminate" in answers.get()[2]


def test_unknown_names_are_onnx_runtimes():
    assert (ort.SparseTensor, ort.__version__) == (onnxruntime.SparseTensor, onnxruntime.__version__)
    assert ort.get_available_providers() == [OPENCL, *onnxruntime.get_available_providers()]
    assert not hasattr(ort, "no_such_name")


@pytest.mark.parametrize("module", [onnxruntime, ort], ids=["the real one", "ours"])
def test_bound_memory_is_read_and_written_at_every_run(model, module):
    session = module.InferenceSession(model)
    source, by_address = X.copy(), np.zeros_like(Y)
    by_value = module.OrtValue.ortvalue_from_shape_and_type([2, 4], np.float32)
    binding = module.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, source.shape, source.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, by_address.shape, by_address.ctypes.data)
    binding.bind_ortvalue_output("minus", by_value)
    for scale in (1, 3):
        source[...] = scale * X
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal([by_address, by_value.numpy()], [scale * Y, -scale * Y])
    assert [(value.shape(), value.data_type(), value.device_name()) for value in binding.get_outputs()] == [
        ([2, 4], "tensor(float)", "cpu")
    ] * 2


def test_a_bound_buffer_of_the_wrong_size_is_not_written(model):
    session = ort.InferenceSession(model)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((1, 4), np.float32)))
    with pytest.raises(ClinferError, match=r"'y' holds float32 \[1, 4\]"):
        session.run_with_iobinding(binding)


def test_values_of_either_library_are_taken(model):
    session = ort.InferenceSession(model)
    for module in (ort, onnxruntime):
        (result,) = session.run_with_ort_values(["y"], {"x": module.OrtValue.ortvalue_from_numpy(X)})
        np.testing.assert_array_equal(result.numpy(), Y)


def test_a_value_on_the_device_stays_there_between_runs():
    session = ort.InferenceSession(
        parse("g (float[999] x) => (float[999] y) { y = Add(x, x) }").SerializeToString()
    )
    state = ort.OrtValue.ortvalue_from_numpy(np.ones(999, np.float32), "opencl")
    binding = session.io_binding()
    binding.bind_output("y", "opencl")
    moved = []
    for _ in range(4):
        binding.bind_ortvalue_input("x", state)
        session.run_with_iobinding(binding)
        (state,) = binding.get_outputs()
        stats = session._engine.session(dict).stats
        moved.append(stats.bytes_to_device + stats.bytes_from_device)
    assert moved[-1] - moved[0] < 999
    assert state.device_name() == "opencl" and state.numpy().tolist() == [16] * 999


def test_with_outputs_on_the_device_each_thread_gets_its_own_errors():
    session = ort.InferenceSession(lookup().SerializeToString())

    def failures(place):
        binding, count = session.io_binding(), 0
        binding.bind_cpu_input("ids", np.int64([place]))
        binding.bind_output("y", DEVICE_TYPE)
        for _ in range(1000):
            try:
                session.run_with_iobinding(binding)
            except ClinferError:
                count += 1
        return count

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(failures, [3, 9])) == [0, 1000]
