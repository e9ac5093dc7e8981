"""The engine under the faults of production: bad disks, threads, forks, signals, little memory, long life."""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import clinfer
from benchmarks import soak
from clinfer import ClinferError
from clinfer.device import cache
from tests.compiler.ops.models import Graph, integers, normal, on_onnx_runtime
from tests.device.rig import environment, forwarding_library, output_of, run_python, start_python
from tests.networks import assert_close, assert_right, encoder, perceptron, weights

GRAPH = perceptron()

# Opens the model in FOLDER and checks its answer, with neither onnx nor the tests imported.
PRELUDE = """
import os, signal, sys, numpy, clinfer
signal.signal(signal.SIGINT, signal.default_int_handler)
folder = os.environ["FOLDER"]
case = dict(numpy.load(folder + "/case.npz"))
def opened(device="cpu"):
    return clinfer.InferenceSession(folder + "/model.onnx", device=device)
def is_right(session):
    return numpy.allclose(session.run(None, {"in0": case["given"]})[0], case["expected"], atol=1e-4)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    onnx.save(GRAPH.model(), tmp_path / "model.onnx")
    (expected,) = on_onnx_runtime(GRAPH.model(), GRAPH.feeds)
    np.savez(tmp_path / "case.npz", given=GRAPH.feeds["in0"], expected=expected)
    monkeypatch.setenv("FOLDER", str(tmp_path))
    return tmp_path


@pytest.fixture
def empty_cache(cpu_device, tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CLINFER_DRIVERS", cpu_device.library)
    monkeypatch.setattr("clinfer.device.binaries._imported", {})
    return tmp_path / "cache"


def test_a_cache_of_truncated_entries_is_made_again(folder, empty_cache):
    clinfer.InferenceSession(folder / "model.onnx", device="cpu")
    for entry in empty_cache.glob("*/*"):
        os.truncate(entry, entry.stat().st_size // 2)
    for rebuilds in (True, False):
        session = clinfer.InferenceSession(folder / "model.onnx", device="cpu")
        assert_right(session, GRAPH)
        assert (session.stats.kernels_built > 0) == rebuilds


def test_a_pickle_in_the_cache_is_never_run(folder, empty_cache):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    clinfer.InferenceSession(folder / "model.onnx", device="cpu")
    entries = list(empty_cache.glob("plans/*"))
    for entry in entries:
        cache.write("plans", entry.stem, [pickle.dumps(Trap())])  # with a valid checksum
    assert_right(clinfer.InferenceSession(folder / "model.onnx", device="cpu"), GRAPH)
    assert entries and not (folder / "ran").exists()


def test_a_changed_driver_builds_its_own_kernels(folder, empty_cache, cpu_device):
    code = PRELUDE + "session = opened(); print(is_right(session), session.stats.kernels_built > 0)"
    clinfer.InferenceSession(folder / "model.onnx", device="cpu")
    assert run_python(code) == "True False"
    assert (
        run_python(code, CLINFER_DRIVERS=forwarding_library(folder / "libnew.so", cpu_device)) == "True True"
    )


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_of_the_same_size_and_date_at_the_same_path_are_used(cpu_device, tmp_path, external):
    for graph in (GRAPH, perceptron(seed=1)):
        (tmp_path / "weights").unlink(missing_ok=True)
        options = {"save_as_external_data": external, "location": "weights", "size_threshold": 0}
        onnx.save(graph.model(), tmp_path / "model.onnx", **options)
        for file in tmp_path.iterdir():
            os.utime(file, (0, 0))
        assert_right(clinfer.InferenceSession(tmp_path / "model.onnx", device=cpu_device), graph)


def test_a_cache_that_cannot_be_written_only_costs_time(folder, empty_cache):
    empty_cache.write_text("a file, so that even root can't make the folder")
    assert_right(clinfer.InferenceSession(folder / "model.onnx", device="cpu"), GRAPH)


def test_a_full_disk_only_costs_time(folder, empty_cache):
    fill = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
    assert run_python(PRELUDE + fill + "print(is_right(opened()))") == "True"
    assert not list(empty_cache.glob("*/*.partial"))


def test_a_process_killed_while_it_writes_a_plan_harms_no_later_one(folder, empty_cache):
    victim = start_python(
        PRELUDE
        + """
from clinfer.runtime import plan, serialisation
whole = serialisation.encode
def interrupted(item):
    yield next(chunks := whole(item))
    if isinstance(item, plan.Compiled):
        os.kill(os.getpid(), signal.SIGKILL)
    yield from chunks
serialisation.encode = interrupted
opened()
"""
    )
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL and list(empty_cache.glob("plans/*.partial"))
    assert_right(clinfer.InferenceSession(folder / "model.onnx", device="cpu"), GRAPH)


@pytest.mark.slow
def test_eight_cold_starts_at_once_all_give_the_right_answer(folder, empty_cache):
    starts = [start_python(PRELUDE + "print(is_right(opened()))") for _ in range(8)]
    assert [output_of(start) for start in starts] == ["True"] * 8


def in_eight_threads(work):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_eight_threads_with_their_own_shapes_share_one_model(device):
    session = clinfer.InferenceSession(GRAPH.model(), device=device)
    cases = [{"in0": normal(1 + 190 * number, 16)} for number in range(8)]
    expected = [on_onnx_runtime(GRAPH.model(), feeds) for feeds in cases]

    def work(number):
        for _ in range(15):
            assert_close(session.run(None, cases[number]), expected[number])
            assert_close([session.run_on_device(None, cases[number])[0].numpy()], expected[number])

    in_eight_threads(work)


def test_several_models_open_and_run_at_once(device):
    graphs = [perceptron(seed=number) for number in range(8)]
    expected = [on_onnx_runtime(graph.model(), graph.feeds) for graph in graphs]

    def work(number):
        session = clinfer.InferenceSession(graphs[number].model(), device=device)
        for _ in range(30):
            assert_close(session.run(None, graphs[number].feeds), expected[number])

    in_eight_threads(work)


def test_a_bad_index_fails_only_the_thread_that_gave_it(cpu_device):
    graph = Graph()
    graph.add("Gather", weights(9, 4, fan_in=1), integers(0, 9, 3))
    session = clinfer.InferenceSession(graph.model(), device=cpu_device)

    def work(number):
        for _ in range(100):
            if number % 2:
                session.run(None, graph.feeds)
            else:
                with pytest.raises(ClinferError, match="out of range"):
                    session.run(None, {"in0": np.array([0, 9, 0])})

    in_eight_threads(work)


FORK = """
import gc
session = opened(os.environ["DEVICE"])
many_rows = session.to_device(numpy.resize(case["given"], (200_000, 16)))
for _ in range(8):  # the device is still at work when the process forks
    (on_device,) = session.run_on_device(None, {"in0": many_rows})
if (child := os.fork()) == 0:
    signal.alarm(30)
    uses = [lambda: is_right(session), lambda: session.to_device([1]), on_device.numpy, session.synchronize]
    for use in [*uses, opened]:
        try:
            use()
        except clinfer.ClinferError as error:
            print("spawn" in str(error), end=" ")
    del session, many_rows, on_device, uses
    gc.collect()
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), is_right(session))
"""


@pytest.mark.parametrize("runtime", ["cpu", "pocl", pytest.param("nvidia", marks=pytest.mark.nvidia)])
def test_a_forked_child_gets_clear_errors_and_exits_and_its_parent_goes_on(request, folder, runtime):
    request.getfixturevalue(f"{runtime}_device")
    assert run_python(PRELUDE + FORK, DEVICE=runtime) == "True " * 5 + "7 True"


def test_a_child_lives_though_a_thread_was_loading_a_library_at_the_fork(tmp_path):
    """As PoCL's threads do for each kernel. Such a child finds the C library's loader half way, or locked."""
    (tmp_path / "empty.c").write_text("int nothing;")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "empty.so", tmp_path / "empty.c"], check=True)
    code = """
import ctypes, os, signal, threading
os.register_at_fork(after_in_child=lambda: signal.alarm(10))
from clinfer.device import loading
loading.note_driver_in_use()
libc, done = ctypes.CDLL(None), threading.Event()
libc.dlopen.restype, libc.dlclose.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
def load():
    while not done.is_set():
        libc.dlclose(libc.dlopen(os.fsencode(os.environ["LIBRARY"]), os.RTLD_NOW))
threading.Thread(target=load, daemon=True).start()
print(any(os.waitpid(os.fork() or os._exit(0), 0)[1] for _ in range(300)))
done.set()
"""
    assert run_python(code, LIBRARY=str(tmp_path / "empty.so")) == "False"


def test_a_child_forked_before_the_model_is_opened_works(folder):
    code = """
clinfer.devices(), clinfer.InferenceSession
print(is_right(opened()) if os.fork() == 0 else os.wait()[1])
"""
    assert run_python(PRELUDE + code) == "True\n0"


INTERRUPTED_RUN = """
import threading, time
from clinfer.device.context import open_context
import pyopencl
session = opened()
context = open_context(session.device)
def stall():
    # Stands in for a kernel that runs for as long as we like.
    gate = pyopencl.UserEvent(context.cl)
    pyopencl.enqueue_barrier(context.queue, wait_for=[gate])
    return gate
history, gates = os.environ["HISTORY"], []
if history == "long runs, then short ones":
    threading.Timer(0.4, stall().set_status, (0,)).start()
    is_right(session)
    for _ in range(3):
        session.run(None, {"in0": case["given"][:1]})
if history == "short runs only":
    for _ in range(3):
        session.run(None, {"in0": case["given"][:1]})
if history == "many runs in the queue":
    is_right(session), is_right(session)
    on_device = {"in0": session.to_device(case["given"])}
    gates.append(stall())
    for _ in range(20):
        session.run_on_device(None, on_device)
def launch_a_long_run(*arguments):
    del session._engine._launch
    launched = session._engine._launch(*arguments)
    gates.append(stall())
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    return launched
session._engine._launch = launch_a_long_run
signal.alarm(60)
try:
    is_right(session)
except KeyboardInterrupt:
    for gate in gates:
        gate.set_status(pyopencl.command_execution_status.COMPLETE)
    print("stopped", is_right(session))
"""


@pytest.mark.parametrize(
    "history", ["none", "short runs only", "long runs, then short ones", "many runs in the queue"]
)
def test_ctrl_c_stops_the_wait_for_a_run_and_the_next_run_is_right(folder, history):
    assert run_python(PRELUDE + INTERRUPTED_RUN, HISTORY=history) == "stopped True"


def test_ctrl_c_stops_a_compile_and_the_next_start_is_right(folder, empty_cache):
    graph = encoder()
    onnx.save(graph.model(), folder / "model.onnx")
    code = """
import contextlib, clinfer.engine.loading
def interrupt(done, total):
    if done < total:
        os.kill(os.getpid(), signal.SIGINT)
clinfer.engine.loading.build_progress = lambda: contextlib.nullcontext(interrupt)
try:
    opened()
except KeyboardInterrupt:
    print("stopped")
"""
    assert run_python(PRELUDE + code) == "stopped"
    session = clinfer.InferenceSession(folder / "model.onnx", device="cpu")
    assert session.stats.kernels_built > 0
    assert_right(session, graph)


@pytest.mark.parametrize("rows", [6_000, 12_000, 100_000], ids=["scratch", "output", "input"])
def test_a_run_past_the_memory_limit_is_refused_and_a_smaller_one_works(device, rows):
    limit = 2_000_000
    session = clinfer.InferenceSession(GRAPH.model(), device=device, memory_limit=limit)
    for fitting in (5, 2_000, 5):
        with pytest.raises(ClinferError, match=r"needs .* memory_limit is 2\.0 MB"):
            session.run(None, {"in0": normal(rows, 16)})
        assert_right(session, GRAPH, feeds={"in0": normal(fitting, 16)})
        assert session.stats.device_bytes <= limit


def test_weights_past_the_memory_limit_are_refused_at_opening(cpu_device):
    with pytest.raises(ClinferError, match="model is too large"):
        clinfer.InferenceSession(GRAPH.model(), device=cpu_device, memory_limit=4096)


def test_a_run_larger_than_the_device_is_refused_and_a_smaller_one_works(device):
    graph = Graph()
    graph.add("Add", graph.input(normal(3, 1), ["rows", 1]), graph.input(normal(1, 4), [1, "columns"]))
    board = device.restricted(replace(device.capabilities, memory_bytes=1 << 30, max_allocation=1 << 28))
    for chosen, side in [(board, 10_000), (device, 1_000_000)]:
        session = clinfer.InferenceSession(graph.model(), device=chosen)
        with pytest.raises(ClinferError, match=r"[MG]B|elements"):
            session.run(None, {"in0": normal(side, 1), "in1": normal(1, side)})
        assert_right(session, graph)


DROPPED = """
x = numpy.tile(case["given"], (512, 1))
for _ in range(4):
    session = opened()
    given = {"in0": session.to_device(x)}
    (expected,) = session.run(None, given)
    results = [session.run_on_device(None, given)[0] for _ in range(4)]
    del session
    print(all(numpy.array_equal(result.numpy(), expected) for result in results), end=" ")
"""


def test_queued_runs_outlive_their_model(folder):
    graph = Graph()
    graph.add("MatMul", graph.input(normal(1, 1024), ["rows", 1024]), weights(1024, 1024, fan_in=1024))
    onnx.save(graph.model(), folder / "model.onnx")
    np.savez(folder / "case.npz", given=graph.feeds["in0"])
    assert run_python(PRELUDE + DROPPED).split() == ["True"] * 4


@pytest.mark.parametrize(("condition", "limit"), [("going", "1,000,000"), ("computed", "20 ")])
def test_an_endless_loop_is_refused_and_a_counted_one_works(cpu_device, monkeypatch, condition, limit):
    monkeypatch.setattr("clinfer.runtime.steps.control_flow.MAX_UNCOUNTED_ITERATIONS", 20)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        counting (int64 trips, float x) => (float y) <bool yes = {{1}}> {{
            y = Loop(trips, yes, x) <body = step (int64 i, bool going, float old) => (bool on, float new) {{
                one = Constant<value = float {{1}}>()
                new = Add(old, one)
                computed = Greater(new, old)
                on = Identity({condition})
            }}>
        }}""")
    session, zero = clinfer.InferenceSession(model, device=cpu_device), np.zeros((), np.float32)
    with pytest.raises(ClinferError, match=f"limit of {limit}"):
        session.run(None, {"trips": np.array(2**62), "x": zero})
    assert session.run(None, {"trips": np.array(30), "x": zero}) == [30]


def test_dropping_a_model_frees_its_memory_without_the_garbage_collector(device):
    clinfer.InferenceSession(GRAPH.model(), device=device)
    gc.disable()
    try:
        session = clinfer.InferenceSession(GRAPH.model(), device=device)
        session.run(None, GRAPH.feeds)
        memory = weakref.ref(session._link.memory)
        del session
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("scale", [0.1, pytest.param(1, marks=pytest.mark.slow)])
def test_memory_stays_flat_over_runs_shapes_and_openings(scale):
    command = [sys.executable, "-m", "benchmarks.soak", "--scale", str(scale)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["runs"]["repeats"] == 100_000 * scale


@pytest.mark.slow
def test_the_soak_notices_a_leak():
    kept = []
    assert not soak.growth_over(lambda _: kept.append(np.ones(1 << 16)), 100, lambda: 0).is_flat
    assert not soak.growth_over(lambda _: kept.append([]), 1000, lambda: 0).is_flat
