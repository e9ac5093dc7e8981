import copy
import pickle
import re
import subprocess
import sys
import threading
import weakref
from dataclasses import replace

import numpy as np
import onnx
import pytest

from clinfer import ClinferError, InferenceSession, progress
from clinfer.compiler import constants
from clinfer.compiler.graph.weights import WeightReader
from clinfer.device import cache
from clinfer.engine import chores
from clinfer.engine.loading import Loader
from tests.compiler.ops.models import Fixed, Graph
from tests.small_models import assert_close, dense, make_feeds, normal, parse_model, reference, with_constants

MODEL = dense()
X = make_feeds(MODEL, {"n": 6})["x"]
EXPECTED = reference(MODEL, {"x": X})


@pytest.fixture(scope="module")
def session(cpu_device):
    return InferenceSession(MODEL, device=cpu_device)


def python(code, *arguments):
    finished = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


def test_importing_touches_no_driver():
    loaded = python("import sys, clinfer; print(*sys.modules, open('/proc/self/maps').read())")
    assert "clinfer" in loaded
    assert not [name for name in loaded if "opencl" in name.lower() or "libintelocl" in name]


def test_a_warm_start_builds_nothing_and_imports_no_compiler(cpu_device, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    code = """import sys, numpy, clinfer
session = clinfer.InferenceSession(sys.argv[1], device="cpu")
(y,) = session.run(None, {"x": numpy.ones((3, 8), "float32")})
print(session.stats.kernels_built, y.sum(), *sys.modules)"""
    assert "clinfer.models.tflite" not in python(code, tmp_path / "model.onnx")
    built, total, *modules = python(code, tmp_path / "model.onnx")
    assert built == "0"
    assert float(total) == pytest.approx(
        reference(MODEL, {"x": np.ones((3, 8), np.float32)})[0].sum(), rel=1e-5
    )
    assert not {"onnx", "jinja2", "onnxruntime", "clinfer.child"} & set(modules)


def test_a_thread_can_open_a_session_after_the_main_thread_has_ended(cpu_device, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    code = """import sys, threading, numpy, clinfer
def work():
    threading.main_thread().join()
    session = clinfer.InferenceSession(sys.argv[1], device="cpu")
    print(len(session.run(None, {"x": numpy.ones((3, 8), "float32")})[0]))
threading.Thread(target=work).start()"""
    assert python(code, tmp_path / "model.onnx") == ["3"]


def test_a_large_model_is_not_held_beside_its_packed_weights(cpu_device, own_cache, monkeypatch):
    graph, stored, held, pack = Graph(), [], [], constants._packed
    x = graph.input(normal(2, 64))
    for layer in range(4):
        x = graph.add("Relu", graph.add("MatMul", x, Fixed(normal(64, 64) + layer)))

    def noting_stored(*arguments, read=WeightReader.read):
        stored.append(weakref.ref((array := read(*arguments)).base))
        return array

    def noting_held(item):
        held.append(sum(array() is not None for array in stored))
        return pack(item)

    monkeypatch.setattr(chores, "LARGE", 1)
    monkeypatch.setattr(WeightReader, "read", noting_stored)
    monkeypatch.setattr(constants, "_packed", noting_held)
    InferenceSession(graph.model(), device=cpu_device)
    assert held == [4, 3, 2, 1]


def test_a_model_describes_itself_as_on_onnx_runtime(cpu_device):
    model = dense()
    onnx.helper.set_model_props(model, {"characters": "abc"})
    session = InferenceSession(model.SerializeToString(), device=cpu_device)
    assert [(item.name, item.type, item.shape) for item in session.get_inputs()] == [
        ("x", "tensor(float)", ["n", 8])
    ]
    assert [item.name for item in session.get_outputs()] == ["y"]
    assert session.get_modelmeta().custom_metadata_map == {"characters": "abc"}


def test_new_weights_under_the_same_path_are_not_served_from_the_cache(cpu_device, tmp_path):
    for factor in (1, 2):
        model = dense()
        weights = onnx.numpy_helper.to_array(model.graph.initializer[0]) * factor
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "Weights"))
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(
            model, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0
        )
        outputs = InferenceSession(tmp_path / "model.onnx", device=cpu_device).run(None, {"x": X})
        assert_close(outputs, [EXPECTED[0] * factor])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        pytest.param(lambda x: np.repeat(x, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(lambda x: x[::-1].copy()[::-1], id="reversed"),
        pytest.param(lambda x: x.astype(">f4"), id="big_endian"),
        pytest.param(lambda x: x.tolist(), id="lists"),
        np.asfortranarray,
        read_only,
        unaligned,
    ],
)
def test_arrays_in_any_layout_just_work(session, disguise):
    assert_close(session.run(None, {"x": disguise(X)}), EXPECTED)
    assert np.array_equal(session.to_device(disguise(X)).numpy(), X)


@pytest.mark.parametrize(
    ("names", "feeds", "cause"),
    [
        (None, {"z": X}, r"no input named 'z'.*\['x'\]"),
        (None, {"x": X, "z": X}, "no input named 'z'"),
        (None, {}, "'x' is missing"),
        (None, {"x": None}, "'x' is missing"),
        (None, [X], "as a dict"),
        (None, {"x": X[0]}, "'x' has rank 1"),
        (None, {"x": X[:, :7]}, r"'x' has the shape \[6, 7\]"),
        (None, {"x": X.astype(np.float64)}, "'x' is float64.*float32"),
        (None, {"x": "six"}, "'x' must be an array of numbers"),
        (None, {"x": [[1.0], [1.0, 2.0]]}, "'x' can't be read as an array"),
        (["z"], {"x": X}, r"no output named 'z'.*\['y'\]"),
        ("y", {"x": X}, "list of output names"),
        (np.array(["y"]), {"x": X}, "list of output names"),
    ],
)
def test_a_bad_call_names_its_cause_and_the_session_works_on(session, names, feeds, cause):
    for run in (session.run, session.run_on_device):
        with pytest.raises(ClinferError, match=cause):
            run(names, feeds)
    assert_close(session.run(["y"], {"x": X}), EXPECTED)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "int8"}, "precision is 'int8'"),
        ({"fallback": "never"}, "fallback is 'never'"),
        ({"wait": True}, "wait is True"),
        ({"memory_limit": "1GB"}, "memory_limit"),
        ({"memory_limit": True}, "memory_limit is True"),
        ({"memory_limit": float("nan")}, "memory_limit is nan"),
        ({"device": "abacus"}, "abacus"),
        ({"shapes": (1, 8)}, "Give a dict"),
        ({"shapes": {"z": (1, 8)}}, "names 'z'"),
        ({"shapes": {"x": (1, 9)}}, "the model declares"),
        ({"shapes": {"x": (-1, 8)}}, "whole numbers"),
    ],
)
def test_a_bad_option_names_its_cause(cpu_device, options, cause):
    with pytest.raises(ClinferError, match=cause):
        InferenceSession(MODEL, **{"device": cpu_device} | options)


@pytest.mark.parametrize("names", [None, [], (), ("y",)])
def test_no_names_means_every_output(session, names):
    assert_close(session.run(names, {"x": X}), EXPECTED)


def test_a_session_sent_to_another_process_says_what_to_do(session):
    with pytest.raises(ClinferError, match="Open the model again"):
        pickle.dumps(session)


def with_weights_at(location):
    model = dense()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "model.onnx"),
        (b"", "empty"),
        (MODEL.SerializeToString()[:-60], "cut short|truncated"),
        (b"name,score\nresnet,0.8\n", "ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n", "LFS"),
        (with_weights_at("absent.data"), "absent.data"),
        (with_weights_at("../outside.data"), "outside the model's folder|outside its folder"),
    ],
    ids=["missing", "empty", "truncated", "not_onnx", "lfs_pointer", "missing_weights", "weights_elsewhere"],
)
def test_a_bad_file_names_its_cause(cpu_device, tmp_path, contents, cause):
    (tmp_path / "outside.data").write_bytes(bytes(128))
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(ClinferError) as error:
        InferenceSession(path, device=cpu_device)
    assert re.search(cause, str(error.value).replace(str(tmp_path), ""))


@pytest.mark.parametrize("limit", ["memory_bytes", "max_allocation"])
def test_a_model_too_large_for_the_device_is_refused(cpu_device, limit):
    small = cpu_device.restricted(replace(cpu_device.capabilities, **{limit: 1 << 19}))
    model = parse_model("float[1, 512] x, float[512, 512] Weights", "y = MatMul(x, Weights)")
    with pytest.raises(ClinferError, match="too large"):
        InferenceSession(model, device=small)


def test_a_run_past_the_memory_limit_is_refused_and_the_session_works_on(cpu_device):
    session = InferenceSession(MODEL, device=cpu_device, memory_limit=1e6)
    with pytest.raises(ClinferError, match="memory"):
        session.run(None, {"x": np.ones((1 << 17, 8), np.float32)})
    assert_close(session.run(None, {"x": X}), EXPECTED)


def test_shapes_fixes_what_the_model_leaves_open(cpu_device):
    session = InferenceSession(MODEL, device=cpu_device, shapes={"x": (6, 8)})
    assert_close(session.run(None, {"x": X}), EXPECTED)
    with pytest.raises(ClinferError, match=r"\[6, 8\]"):
        session.run(None, {"x": X[:2]})


def test_an_input_that_is_an_output_too_keeps_its_values_through_later_runs(device):
    text = "g (float[n] x, int32[n] i) => (float[n] x, int32[n] y) { y = Neg(i) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    session = InferenceSession(model.SerializeToString(), device=device)
    feeds = [
        {"x": np.full(length, run, np.float32), "i": np.full(length, run, np.int32)}
        for run, length in enumerate([4, 4, 4, 9, 9, 4, 4, 4])
    ]
    results = [
        (session.run_on_device if run == 6 else session.run)(None, feed) for run, feed in enumerate(feeds)
    ]
    for (x, y), feed in zip(results, feeds, strict=True):
        assert np.array_equal(x, feed["x"]) and np.array_equal(y, -feed["i"])


def test_outputs_belong_to_the_caller_and_inputs_may_be_reused(device):
    session, x = InferenceSession(MODEL, device=device), X.copy()
    on_host, on_device = session.run(None, {"x": x}), session.run_on_device(None, {"x": x})
    for _ in range(4):
        x += 1
        session.run(None, {"x": x})
        session.run_on_device(None, {"x": x})
    assert_close(on_host, EXPECTED)
    assert_close([on_device[0].numpy()], EXPECTED)


def test_a_device_array_passes_between_models_without_a_copy(device):
    first = InferenceSession(MODEL, device=device)
    second = InferenceSession(parse_model("float[n, 4] x", "y = Neg(x)"), device=device)
    (middle,) = first.run_on_device(None, {"x": first.to_device(X)})
    (result,) = second.run_on_device(None, {"x": middle})
    second.synchronize()
    assert first.stats.bytes_from_device == second.stats.bytes_from_device == 0
    assert second.stats.bytes_to_device < middle.nbytes
    assert_close([result.numpy()], [-EXPECTED[0]])
    with pytest.raises(ClinferError, match="numpy"):
        copy.deepcopy(result)


def test_threads_that_share_a_session_each_get_their_own_results(device):
    session, results = InferenceSession(MODEL, device=device), {}

    def work(rows):
        results[rows] = [session.run(None, {"x": X[:rows]}) for _ in range(25)]

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (3, 4, 5, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rows in (3, 4, 5, 6):
        for outputs in results[rows]:
            assert_close(outputs, [EXPECTED[0][:rows]])


def test_a_long_compile_says_so_once(cpu_device, monkeypatch, capsys):
    build = Loader._build

    def after_the_notice(loader, *given, **named):
        (timer,) = (thread for thread in threading.enumerate() if thread.name == "clinfer-notice")
        timer.function()
        return build(loader, *given, **named)

    monkeypatch.setattr(progress, "_has_explained", False)
    monkeypatch.setattr(Loader, "_build", after_the_notice)
    for _ in range(2):
        InferenceSession(dense(), device=cpu_device)
    assert capsys.readouterr().err.count("clinfer: compiling a model") == 1


def test_more_plans_add_no_copy_of_the_weights_to_the_cache(cpu_device, own_cache):
    weights = normal(512, 512)
    model = with_constants("float[n, 512] x", "y = MatMul(x, w)", w=weights)
    for rows in (20, 21, 22):
        InferenceSession(model, device=cpu_device, shapes={"x": (rows, 512)})
    assert weights.nbytes < cache.usage()["kinds"]["plans"]["bytes"] < 2 * weights.nbytes


def test_large_constants_of_one_name_in_two_branches_stay_apart(cpu_device):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (bool first, float[1,1100] x) => (float[1,1100] y) {
            y = If(first) <then_branch = a () => (t) { t = MatMul(x, w) },
                           else_branch = b () => (t) { t = MatMul(x, w) }> }""")
    for factor, branch in enumerate(model.graph.node[0].attribute, 1):
        branch.g.initializer.append(onnx.numpy_helper.from_array(factor * np.eye(1100, dtype="f4"), "w"))
    session, x = InferenceSession(model, device=cpu_device), np.ones((1, 1100), np.float32)
    results = [session.run(None, {"first": np.array(flag), "x": x})[0] for flag in (True, False)]
    assert (results[0] == 1).all() and (results[1] == 2).all()


@pytest.mark.parametrize(("change", "copies"), [(0, 1), (1, 2)])
def test_equal_weights_under_two_names_reach_the_device_once(cpu_device, change, copies):
    first = np.random.default_rng(0).standard_normal((8, 1 << 14), np.float32)
    second = first.copy()
    second[0, 1] += change  # no sample shows it
    model = with_constants(
        "float[2, 8] x", "p = MatMul(x, v) q = Neg(x) r = MatMul(q, w) y = Max(p, r)", v=first, w=second
    )
    session, feeds = InferenceSession(model, device=cpu_device), {"x": np.float32([[-9] * 8, [9] * 8])}
    assert session.stats.bytes_to_device // first.nbytes == copies
    assert_close(session.run(None, feeds), reference(model, feeds))
