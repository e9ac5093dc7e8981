"""The first results come from rough or general kernels, and faster ones take over between runs."""

import os
import re
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest

from clinfer import ClinferError, InferenceSession, ort
from clinfer.child import Child
from clinfer.device import background, binaries, early
from clinfer.device.compilers import Compilers
from clinfer.device.probe.vendor import DriverError
from clinfer.engine.session import engine_of
from clinfer.tools.workbench import launched_choices
from tests.compiler.ops.models import Graph, integers, normal, single
from tests.device.rig import run_python
from tests.networks import assert_right, assorted, encoder, mobilenet, weights


@pytest.fixture(autouse=True)
def _answers_early(own_cache, monkeypatch):
    """Nothing is built behind a session until `release`, or `warm_up`."""
    monkeypatch.setattr(InferenceSession, "_answers_early", True)
    monkeypatch.setattr(early, "FEWEST_SOURCES", 1)
    monkeypatch.setattr(background, "_HEAD_START", 60)
    monkeypatch.setattr(background, "_RUNS_ALONE", 1 << 30)
    monkeypatch.setattr(background, "_builders", {})
    yield
    background._close_builders()


def release():
    for builder in background._builders.values():
        builder.is_awaited.set()


def states(session):
    (loaded,) = engine_of(session).loader.loaded()
    return {"absent" if not item else "rough" if item.is_rough else "fast" for item in loaded.shared.programs}


def normalised(rows=3):
    """A GPU has several kernels for each of its layers, by the number of rows."""
    graph = Graph()
    x = graph.add("MatMul", graph.input(normal(rows, 512), ["rows", 512]), weights(512, 64, fan_in=512))
    graph.add("Softmax", x, axis=-1)
    return graph


def windows_and_strides(width):
    """Windows over rows of this `width`, Winograd's tiles, and products whose depth is not dense."""
    graph = Graph()
    image, rows = graph.input(normal(1, 32, 21, 21), [1, 32, 21, width]), graph.input(normal(24, 13))
    mixed = graph.add("Conv", image, weights(32, 32, 3, 3, fan_in=288), pads=[1] * 4)
    outputs = [
        graph.add("Conv", mixed, weights(32, 1, 5, 5, fan_in=25), pads=[2] * 4, strides=[1, 2], group=32),
        graph.add("MaxPool", mixed, kernel_shape=[3, 3], pads=[1] * 4),
        graph.add("Gemm", rows, weights(24, 64, fan_in=24), transA=1),
    ]
    return graph, outputs


@pytest.mark.parametrize(
    "make",
    [
        lambda: (mobilenet(), ()),
        lambda: (encoder(), ()),
        assorted,
        lambda: windows_and_strides(21),
        lambda: windows_and_strides("width"),
    ],
)
def test_rough_kernels_give_the_bits_that_optimised_ones_do(cpu_device, make):
    graph, outputs = make()
    session = InferenceSession(graph.model(*outputs), device=cpu_device)
    first, built = session.run(None, graph.feeds), session.stats.kernels_built
    assert "rough" in states(session) and "fast" not in states(session)
    session.warm_up()
    assert states(session) == {"fast"} and session.stats.kernels_built == built > 0
    for before, after in zip(first, session.run(None, graph.feeds), strict=True):
        np.testing.assert_array_equal(before, after)
    later = InferenceSession(graph.model(*outputs), device=cpu_device)
    assert (states(later), later.stats.kernels_built) == ({"fast"}, 0)


@pytest.fixture
def rough_programs(monkeypatch):
    """The source of each, as its compiler sees it."""
    seen, compile_apart = [], Compilers.compile

    def noting(compilers, text, options, *rest):
        if "-DROUGH" in options:
            rough = re.sub(r"(?s)(#ifdef ROUGH(?:(?!#endif).)*?)#else.*?#endif", r"\1", text)
            seen.append(re.sub(r"(?s)#ifndef ROUGH.*?#endif", "", rough))
        return compile_apart(compilers, text, options, *rest)

    monkeypatch.setattr(Compilers, "compile", noting)
    return seen


@pytest.mark.parametrize("make", [mobilenet, encoder, lambda: windows_and_strides("width")[0]])
def test_a_rough_build_gets_loops_where_an_optimised_one_gets_long_code(cpu_device, rough_programs, make):
    InferenceSession(make().model(), device=cpu_device)
    kernels = re.findall(r"(?ms)^void (product|window|reduce|attention)\((.*?)^}", "".join(rough_programs))
    assert kernels and not any("prefetch" in body or "round0_0" in body for _, body in kernels)
    for name, body in kernels:
        if name != "attention":
            assert len(re.findall(r"\*\)\(in\d|vload\d+\(0, in\d", body)) <= 8


def test_tiles_of_every_height_share_a_rough_inner_loop(cpu_device, rough_programs, monkeypatch):
    monkeypatch.setattr(early, "FEWEST_SOURCES", 3)
    graph = Graph()
    products = [
        graph.add("MatMul", graph.input(normal(rows, 32)), weights(32, 16, fan_in=32)) for rows in (2, 3, 5)
    ]
    InferenceSession(graph.model(*products), device=cpu_device)
    (text,) = rough_programs
    assert (text.count("void add_steps("), text.count("void add_steps_roughly(")) == (3, 1)


def test_an_idle_compiler_starts_on_the_first_few_kernels(cpu_device, rough_programs, monkeypatch):
    monkeypatch.setattr(early, "FEWEST_SOURCES", 2)
    InferenceSession(mobilenet().model(), device=cpu_device)
    assert 2 in [text.count("__kernel") for text in rough_programs]


def test_general_kernels_serve_every_size_until_the_others_take_over(portable_device):
    session, choices = InferenceSession(normalised().model(), device=portable_device), []
    built = session.stats.kernels_built
    assert states(session) == {"fast", "absent"}
    for rows in (1, 700):
        assert_right(session, normalised(rows))
        choices.append(launched_choices(engine_of(session)))
    assert choices[0] == choices[1]
    release()
    deadline = time.monotonic() + 120
    while "absent" in states(session) and time.monotonic() < deadline:
        assert_right(session, normalised(1))
    assert launched_choices(engine_of(session)) != choices[0]
    assert session.stats.kernels_built == built


def test_the_fastest_kernels_are_begun_once_the_first_run_is_over(cpu_device, monkeypatch):
    monkeypatch.setattr(background, "_RUNS_ALONE", 1)
    graph, begun = normalised(), []
    session = InferenceSession(graph.model(), device=cpu_device)
    (builder,) = background._builders.values()
    for _ in range(2):
        session.run(None, graph.feeds)
        begun.append(builder.is_awaited.is_set())
    assert begun == [False, True]


def test_a_session_for_onnx_runtime_programs_can_be_warmed_up(cpu_device):
    session = ort.InferenceSession(
        mobilenet().model().SerializeToString(), providers=[("OpenCLExecutionProvider", {"device": "cpu"})]
    )
    session.warm_up()
    assert states(session._engine._session) == {"fast"}


def test_a_report_names_its_node_before_and_after_the_handover(cpu_device):
    graph = Graph()
    first, second = graph.input(integers(0, 9, 5)), graph.input(integers(0, 9, 70))
    outputs = [graph.add("Gather", weights(9, 4, fan_in=1), ids) for ids in (first, second)]
    model = graph.model(*outputs)
    model.graph.node[-1].name = "second"
    session = InferenceSession(model, device=cpu_device)
    for _ in range(2):
        with pytest.raises(ClinferError, match="'second'"):
            session.run(None, graph.feeds | {"in1": np.full(70, 9)})
        session.warm_up()


@pytest.mark.refuses_kernels
def test_a_failed_build_in_the_background_is_logged_and_leaves_the_session_right(
    cpu_device, monkeypatch, caplog
):
    compile_apart = Compilers.compile

    def crashing(compilers, text, *rest):
        if "void attention(" in text and compilers._niceness:
            raise DriverError("its compiler crashed")
        return compile_apart(compilers, text, *rest)

    monkeypatch.setattr(Compilers, "compile", crashing)
    session = InferenceSession(encoder().model(), device=cpu_device)
    session.warm_up()
    assert {"rough", "fast"} <= states(session) and "its compiler crashed" in caplog.text
    assert_right(session, encoder())


@pytest.mark.slow
@pytest.mark.refuses_kernels
def test_a_later_kernel_whose_work_groups_prove_too_large_is_not_used(portable_device):
    session = InferenceSession(normalised().model(), device=portable_device)
    (loaded,) = engine_of(session).loader.loaded()
    (segment,) = loaded.executor.plan.segments
    launches = [
        replace(item, work_group=1 << 20) if item.early_items is None else item for item in segment.launches
    ]
    loaded.executor.plan = replace(
        loaded.executor.plan, segments=(replace(segment, launches=tuple(launches)),)
    )
    loaded.upgrade.wait()
    assert_right(session, normalised())
    assert "absent" in states(session)


@pytest.mark.refuses_kernels
def test_warming_up_builds_here_what_no_child_could(cpu_device, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    session = InferenceSession(encoder().model(), device=cpu_device)
    assert "rough" in states(session)
    session.warm_up()
    assert states(session) == {"fast"}
    assert_right(session, encoder())


@pytest.fixture
def children(cpu_device, monkeypatch):
    started, start = [], Child.__init__

    def noting(child, *arguments, **options):
        start(child, *arguments, **options)
        started.append(child)

    monkeypatch.setattr(Child, "__init__", noting)
    monkeypatch.setenv("CLINFER_DRIVERS", cpu_device.library)
    return started


def test_on_two_cores_one_process_probes_and_then_builds_all(children, monkeypatch):
    monkeypatch.setattr(background, "usable_cores", lambda: 2)
    monkeypatch.setattr(binaries, "compile_here", lambda *_, **__: pytest.fail("built in this process"))
    session = InferenceSession(encoder().model(), device="cpu")
    session.warm_up()
    assert states(session) == {"fast"} and len(children) == 1


def test_a_probing_process_ends_if_nothing_is_built(children):
    with pytest.raises(ClinferError, match="missing"):
        InferenceSession(encoder().model(), device="cpu", shapes={"missing": (1,)})
    for thread in threading.enumerate():
        if thread.name == "clinfer-probe":
            thread.join()
    assert [child.status is not None for child in children] == [True]


def test_no_session_of_a_pool_waits_for_the_fastest_kernels(cpu_device):
    sessions = [InferenceSession(encoder().model(), device=cpu_device) for _ in range(4)]
    assert [session.stats.kernels_built > 0 for session in sessions] == [True, False, False, False]


def test_short_programs_leave_no_child_and_reach_full_speed_at_their_third_start(cpu_device, tmp_path):
    onnx.save(mobilenet().model(), tmp_path / "model.onnx")
    code = f"""
        import queue, time, numpy, clinfer
        from clinfer.device.compilers import Compilers
        children, compile_apart = queue.SimpleQueue(), Compilers.compile

        def slow_in_the_background(compilers, *source):
            if not compilers._niceness:
                return compile_apart(compilers, *source)
            children.put(child := compilers._take_child())
            child.call(time.sleep, 600)

        Compilers.compile = slow_in_the_background
        session = clinfer.InferenceSession({str(tmp_path / "model.onnx")!r}, device="cpu")
        session.run(None, {{"in0": numpy.ones((1, 3, 18, 18), "float32")}})
        (loaded,) = session._engine.loader.loaded()
        print(children.get(timeout=60).pid if loaded.upgrade else "fast")
    """
    starts = [run_python(code, CLINFER_DRIVERS=cpu_device.library) for _ in range(4)]
    assert starts[2:] == ["fast", "fast"]
    for child in starts[:2]:
        with pytest.raises(ProcessLookupError):
            os.kill(int(child), 0)
    assert not [*tmp_path.rglob("*.partial")]


def test_a_warm_start_takes_the_programs_that_were_loaded_ahead(cpu_device, tmp_path):
    """The last model has the first one's path, so the guess is wrong."""
    code = f"""
        import numpy, clinfer
        from clinfer.device import preloading
        taken, take = [], preloading.take_program

        def once_loaded(*place):
            for job in preloading._started.values():
                job.result()
            taken.append(take(*place))
            return taken[-1]

        preloading.take_program = once_loaded
        session = clinfer.InferenceSession({str(tmp_path / "model.onnx")!r}, device="cpu")
        print(any(taken), round(float(session.run(None, {{"in0": numpy.float32([-2])}})[0][0])))
    """
    starts = []
    for operator in ("Abs", "Abs", "Relu"):
        onnx.save(single(operator, normal(1)).model(), tmp_path / "model.onnx")
        starts.append(run_python(code, CLINFER_DRIVERS=cpu_device.library))
    assert starts == ["False 2", "True 2", "False 0"]


def test_a_kernel_with_much_to_do_is_optimised_from_the_start(cpu_device, monkeypatch):
    graph, compile_apart, optimised = Graph(), Compilers.compile, {}

    def noting(compilers, text, options, *rest):
        optimised["void product(" in text] = "-cl-opt-disable" not in options
        return compile_apart(compilers, text, options, *rest)

    x = graph.add("MatMul", graph.input(normal(1100, 1024)), weights(1024, 1024, fan_in=1024))
    graph.add("Softmax", x, axis=-1)
    monkeypatch.setattr(Compilers, "compile", noting)
    assert_right(InferenceSession(graph.model(), device=cpu_device), graph)
    assert optimised == {True: True, False: False}
