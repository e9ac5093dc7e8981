"""The kernels under other hardware's limits, on other compilers, and in a simulator."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest

import clinfer
from clinfer.device import api
from clinfer.device.drivers import find_library
from clinfer.device.quirks import Quirk
from clinfer.device.records import RECORDS
from clinfer.engine.plans import Plans, Recipe
from clinfer.models.sources import resolve_source
from clinfer.runtime import executor, signature
from clinfer.runtime.precautions import NONE
from clinfer.tools.inspection import inspect_session
from tests.compiler.ops.models import Graph, assert_like_onnx_runtime, normal, on_onnx_runtime, single
from tests.device.rig import run_python
from tests.networks import assert_close, assorted, encoder, mobilenet, weights
from tests.small_models import make_feeds, parse_model


def whole_mobilenet():
    """MobileNetV2 at its real size, with random weights."""
    graph = Graph()

    def layer(x, inputs, outputs, size=1, stride=1, group=1, clip=True):
        kernel = weights(
            outputs, inputs // group, size, size, fan_in=inputs // group * size * size / (1 + clip)
        )
        x = graph.add("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=group)
        return graph.add("Clip", x, 0.0, 6.0) if clip else x

    x, width = layer(normal(1, 3, 224, 224), 3, 32, size=3, stride=2), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, repeats, stride in stages:
        for repeat in range(repeats):
            wide = width if outputs == 16 else 6 * width
            y = x if wide == width else layer(x, width, wide)
            y = layer(layer(y, wide, wide, 3, 1 if repeat else stride, wide), wide, outputs, clip=False)
            x, width = graph.add("Add", x, y) if repeat else y, outputs
    x = graph.add("Flatten", graph.add("GlobalAveragePool", layer(x, width, 1280)))
    graph.add("Gemm", x, weights(1280, 1000, fan_in=1280))
    return graph


def case(name):
    plain = {"mobilenet": mobilenet, "whole mobilenet": whole_mobilenet, "encoder": encoder}
    graph, outputs = assorted() if name == "assorted" else (plain[name](), ())
    return graph.model(*outputs), graph.feeds


def some_slow(first, second, fast):
    """Every pair. Those not in `fast` are slow, since each compiles a dozen kernels."""
    pairs = [(one, other) for one in first for other in second]
    return [pytest.param(*pair, marks=() if pair in fast else pytest.mark.slow) for pair in pairs]


SAMPLES = ("mobilenet", "encoder", "assorted")
ONE_OF_EACH_KIND = ("generic-gpu", "amd-rdna3", "intel-xe", "mali-g610", "adreno-6xx", "powervr")
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def check(sample, device, precision="fp32"):
    model, feeds = case(sample)
    session = clinfer.InferenceSession(model, device=device, precision=precision, fallback="error")
    assert_close(session.run(None, feeds), on_onnx_runtime(model, feeds), TOLERANCES[precision])


def plan_of(sample, device, record, precision):
    """For the record as it stands, with features that this machine may lack. Nothing is built."""
    plans = Plans(
        resolve_source(case(sample)[0]),
        replace(device, capabilities=record),
        Recipe(precision, fallback=False),
    )
    return plans.get(signature.general(plans.description.inputs), NONE)


@pytest.mark.parametrize(
    ("record", "sample"),
    some_slow(
        RECORDS,
        SAMPLES,
        {*((record, "mobilenet") for record in RECORDS), *(("powervr", name) for name in SAMPLES)},
    ),
)
def test_each_record_gives_right_answers(cpu_device, record, sample):
    check(sample, cpu_device.restricted(RECORDS[record]))


@pytest.mark.parametrize(("record", "sample"), some_slow(RECORDS, SAMPLES[:2], {("mali-g610", "mobilenet")}))
def test_each_record_gives_right_answers_in_half_precision(cpu_device, record, sample):
    check(sample, cpu_device.restricted(RECORDS[record]), "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("record", RECORDS)
def test_each_record_runs_the_whole_of_mobilenet_v2(cpu_device, record):
    check("whole mobilenet", cpu_device.restricted(RECORDS[record]))


@pytest.mark.parametrize(("record", "sample"), some_slow(["", "generic-gpu"], SAMPLES, {("", "mobilenet")}))
def test_pocl_gives_right_answers(pocl_device, record, sample):
    check(sample, pocl_device.restricted(RECORDS[record]) if record else pocl_device)


def test_a_table_made_in_doubles_needs_none_on_the_device(cpu_device):
    graph = single("DFT", normal(2, 12, 2))
    assert_like_onnx_runtime(graph, cpu_device.restricted(RECORDS["mali-g610"]), 1e-4)


def test_a_kernels_own_work_group_limit_is_respected(cpu_device, monkeypatch):
    """As on Mali, where a kernel with many registers gets less than the device promises."""
    monkeypatch.setattr(api.BareKernel, "largest_group", lambda *_: 32)
    model, feeds = case("mobilenet")
    session = clinfer.InferenceSession(model, device=cpu_device.restricted(RECORDS["intel-gen9"]))
    assert_close(session.run(None, feeds), on_onnx_runtime(model, feeds))
    assert max(kernel.work_group for kernel in inspect_session(session, feeds, repeats=1).kernels) == 32


def test_the_queue_is_flushed_as_often_as_a_record_asks(cpu_device, monkeypatch):
    model, feeds = case("mobilenet")
    device = cpu_device.restricted(replace(RECORDS["powervr"], flush_every=2))
    session, flushes, flush = clinfer.InferenceSession(model, device=device), [], api.flush
    monkeypatch.setattr(api, "flush", lambda queue: flushes.append(flush(queue)))
    session.run(None, feeds)
    assert len(flushes) == (session.stats.launches - 1) // 2 > 1


@pytest.mark.parametrize(
    "name",
    [name if name in ONE_OF_EACH_KIND else pytest.param(name, marks=pytest.mark.slow) for name in RECORDS],
)
def test_kernels_keep_to_a_records_limits_and_to_its_language(cpu_device, tmp_path, name):
    """Vendors' instructions are left to their own compilers."""
    record, texts = replace(RECORDS[name], twins=True), set()
    for compiled in (
        plan_of(sample, cpu_device, record, precision) for sample in SAMPLES for precision in ("fp32", "fp16")
    ):
        launches = [launch for segment in compiled.plan.segments for launch in segment.launches]
        assert max(launch.work_group for launch in launches) <= record.max_work_group
        assert max(launch.local_memory for launch in launches) <= record.local_memory
        texts |= {source.text for source in compiled.sources}
    code = re.sub(r"//.*", "", "\n".join(texts))
    assert record.has_int64 or not re.search(r"\bu?long\d*\b|\b\d+[uU]?[lL]\b", code)
    assert record.has_double or not re.search(r"\bdouble\d*\b", code)
    assert record.has_subgroups or "sub_group" not in code

    clang = next(
        filter(shutil.which, ["clang", *(f"clang-{version}" for version in range(22, 12, -1))]), None
    )
    if clang is None:
        pytest.skip("needs clang")
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.cl").write_text(text)
    offered = {
        "cl_khr_fp16": record.has_half,
        "cl_khr_fp64": record.has_double,
        "cl_intel_subgroups": record.has_subgroups and record.language == "CL1.2",
        "cl_khr_subgroups": record.has_subgroups and record.language != "CL1.2",
    }
    extensions = ",".join(f"{'+' if present else '-'}{extension}" for extension, present in offered.items())
    command = [
        clang,
        "-fsyntax-only",
        f"-cl-std={record.language}",
        "-target",
        "spir",
        "-Xclang",
        f"-cl-ext={extensions}",
    ]
    done = subprocess.run([*command, "-pedantic-errors", *tmp_path.iterdir()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]


def check_in_another_process(folder, sample, record, **options):
    model, feeds = case(sample)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "feeds.npz", **feeds)
    platform = run_python(
        f"""
        import numpy, clinfer
        from clinfer.device.records import RECORDS
        (device,) = clinfer.devices()
        device = device.restricted(RECORDS.get({record!r}, device.capabilities))
        session = clinfer.InferenceSession("{folder}/model.onnx", device=device, fallback="error")
        numpy.savez("{folder}/outputs.npz", *session.run(None, dict(numpy.load("{folder}/feeds.npz"))))
        print(device.platform)
        """,
        **options,
    )
    assert_close(
        np.load(folder / "outputs.npz").values(),
        on_onnx_runtime(model, feeds),
    )
    return platform


@pytest.mark.parametrize(
    ("record", "sample"),
    some_slow(
        ["", *RECORDS], SAMPLES, {("", "mobilenet"), ("generic-gpu", "encoder"), ("mali-g610", "mobilenet")}
    ),
)
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds(tmp_path, record, sample):
    if not shutil.which("oclgrind"):
        pytest.skip("needs Oclgrind")
    log = tmp_path / "log"
    under = ["oclgrind", "--data-races", "--uniform-writes", "--max-errors", "5", "--log", str(log)]
    if sample == "assorted":  # in optimised code, Oclgrind 21.10 widens a vector's true to 255 and not to 1
        under += ["--build-options", "-cl-opt-disable"]
    assert check_in_another_process(tmp_path, sample, record, under=under) == "Oclgrind"
    assert log.read_text() == ""


@pytest.mark.parametrize("sample", [*SAMPLES[:2], pytest.param(SAMPLES[2], marks=pytest.mark.slow)])
def test_rusticl_gives_right_answers(tmp_path, sample):
    library = find_library("libRusticlOpenCL.so.1") or pytest.skip("needs rusticl")
    options = {"CLINFER_DRIVERS": library, "RUSTICL_ENABLE": "llvmpipe"}
    assert check_in_another_process(tmp_path, sample, "", **options) == "rusticl"


def test_a_limit_that_a_driver_gives_every_kernel_is_passed_over(cpu_device, monkeypatch, uncached_plans):
    monkeypatch.setattr(api.BareKernel, "largest_group", lambda *_: 32)
    monkeypatch.setattr(executor, "quirks_of", lambda _: [Quirk("", "", usual_kernel_limit=32)])
    model = parse_model("float[997] x", "y = Relu(x)")
    session = clinfer.InferenceSession(model, device=cpu_device.restricted(RECORDS["generic-gpu"]))
    assert inspect_session(session, make_feeds(model, {}), repeats=1).kernels[0].work_group > 32
