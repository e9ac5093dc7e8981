import json
import subprocess
import sys
import warnings
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest

import clinfer
from clinfer import ClinferError, ClinferWarning
from clinfer.compiler.tuning import results
from clinfer.device import binaries
from clinfer.engine import plans
from clinfer.models.sources import BUNDLE_MANIFEST
from clinfer.tools.bundles import compile_bundle
from tests.compiler.ops.models import Graph, normal
from tests.device.rig import environment, run_python
from tests.networks import assert_right, perceptron

GRAPH = perceptron()


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Moves to a machine that has never seen the model."""

    def move():
        monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path / "elsewhere"))
        monkeypatch.setattr(binaries, "_imported", {})

    return move


@pytest.fixture
def bundle(cpu_device, tmp_path):
    """Of a model with external weights, which is then deleted."""
    model, path = tmp_path / "model.onnx", tmp_path / "model.clinfer"
    onnx.save(GRAPH.model(), model, save_as_external_data=True, location="weights.bin", size_threshold=0)
    compile_bundle(model, path, device=cpu_device)
    model.unlink()
    (tmp_path / "weights.bin").unlink()
    return path


def opens_at_once(bundle, device, **options):
    with warnings.catch_warnings(action="error", category=ClinferWarning):
        session = clinfer.InferenceSession(bundle, device=device, **options)
    assert session.stats.kernels_built == 0
    return session


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[BUNDLE_MANIFEST] = json.dumps(change(json.loads(members[BUNDLE_MANIFEST])))
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_a_bundle_starts_without_compiling(device, tmp_path, elsewhere):
    compile_bundle(GRAPH.model(), tmp_path / "model.clinfer", device=device)
    elsewhere()
    for given in (tmp_path / "model.clinfer", (tmp_path / "model.clinfer").read_bytes()):
        session = opens_at_once(given, device)
        assert_right(session, GRAPH, feeds={"in0": normal(37, 16)})
        assert session.stats.kernels_built == 0


def test_the_command_writes_one_that_a_new_process_opens_without_the_compiler(tmp_path):
    onnx.save(GRAPH.model(), tmp_path / "model.onnx")
    command = [
        sys.executable,
        "-m",
        "clinfer",
        "compile",
        "model.onnx",
        "-o",
        "out",
        "--device",
        "cpu",
        "--json",
    ]
    search = {"PYTHONPATH": clinfer.__path__[0] + "/.."}
    made = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment() | search))
    assert made["bytes"] == (tmp_path / "out").stat().st_size
    code = f"""
        import sys, clinfer
        session = clinfer.InferenceSession({str(tmp_path / "out")!r}, device="cpu")
        print(session.stats.kernels_built, "onnx" in sys.modules, session.get_inputs()[0].shape)
    """
    assert run_python(code, CLINFER_CACHE_DIR=tmp_path / "out" / "unwritable") == "0 False ['rows', 16]"


def test_a_like_machine_may_differ_in_memory_and_cores(bundle, cpu_device, elsewhere):
    elsewhere()
    smaller = replace(cpu_device.capabilities, memory_bytes=1 << 30, compute_units=1)
    assert_right(opens_at_once(bundle, cpu_device.restricted(smaller)), GRAPH)


def test_precision_and_shapes_travel_with_it(cpu_device, tmp_path, elsewhere):
    path = tmp_path / "half.clinfer"
    compile_bundle(GRAPH.model(), path, device=cpu_device, precision="fp16", shapes={"in0": (5, 16)})
    elsewhere()
    session = opens_at_once(path, cpu_device)
    assert session.get_inputs()[0].shape == [5, 16]
    assert_right(session, GRAPH, tolerance=1e-2)
    with pytest.warns(ClinferWarning, match="no plan for this precision and these sizes"):
        other = clinfer.InferenceSession(path, device=cpu_device, shapes={"in0": (2, 16)})
    assert_right(other, GRAPH, tolerance=1e-2, feeds={"in0": normal(2, 16)})


def test_on_another_device_it_is_built_again_with_a_notice_and_can_be_compiled_again(
    bundle, gpu_family_device
):
    with pytest.warns(ClinferWarning, match="another device or driver"):
        assert_right(clinfer.InferenceSession(bundle, device=gpu_family_device), GRAPH)
        compile_bundle(bundle, again := bundle.with_name("again"), device=gpu_family_device)
    assert_right(opens_at_once(again, gpu_family_device), GRAPH)
    with pytest.raises(ClinferError, match="is an input"):
        compile_bundle(bundle, bundle, device=gpu_family_device)
    compile_bundle(again, bundle, device=gpu_family_device)
    assert_right(opens_at_once(bundle, gpu_family_device), GRAPH)


def test_another_driver_gets_none_of_its_binaries(bundle, cpu_device, elsewhere):
    rewrite(bundle, lambda manifest: manifest | {"device": manifest["device"] | {"identity": "older"}})
    elsewhere()
    with pytest.warns(ClinferWarning, match="another device or driver"):
        session = clinfer.InferenceSession(bundle, device=cpu_device)
    assert session.stats.kernels_built > 0


@pytest.mark.parametrize("change", [{"compiler": "of another release"}, {"version": 2, "device": None}])
def test_one_from_another_release_is_built_again_with_a_notice(bundle, cpu_device, change):
    rewrite(bundle, lambda manifest: manifest | change)
    with pytest.warns(ClinferWarning, match="another build of clinfer"):
        assert_right(clinfer.InferenceSession(bundle, device=cpu_device), GRAPH)


def test_its_tuning_results_serve_a_rebuild_on_the_same_device(cpu_device, tmp_path, monkeypatch, elsewhere):
    tuned = {"some product": {"64": "some tile"}}
    with monkeypatch.context() as patch:
        patch.setattr(results, "load", lambda device: tuned)
        compile_bundle(GRAPH.model(), tmp_path / "tuned", device=cpu_device)
    monkeypatch.setattr(plans, "compiler_digest", lambda: "of a later release")
    with pytest.warns(ClinferWarning):
        session = clinfer.InferenceSession(tmp_path / "tuned", device=cpu_device)
    assert tuned.items() <= session._engine.plans.tuned.items()


@pytest.mark.parametrize("part", ["plans/", "programs/", "description"])
def test_a_damaged_compiled_part_is_built_again(bundle, cpu_device, part):
    with zipfile.ZipFile(bundle) as archive:
        member = next(member for member in archive.infolist() if member.filename.startswith(part))
    data = bytearray(bundle.read_bytes())
    data[member.header_offset + 200] ^= 1
    bundle.write_bytes(data)
    with pytest.warns(ClinferWarning, match="damaged"):
        assert_right(clinfer.InferenceSession(bundle, device=cpu_device), GRAPH)


def test_a_truncated_bundle_is_refused_and_a_running_model_does_not_notice(bundle, cpu_device):
    session = opens_at_once(bundle, cpu_device)
    bundle.write_bytes(bundle.read_bytes()[:5000])
    assert_right(session, GRAPH)
    with pytest.raises(ClinferError, match="truncated or damaged"):
        clinfer.InferenceSession(bundle, device=cpu_device)


@pytest.mark.filterwarnings("ignore::clinfer.ClinferWarning")
@pytest.mark.parametrize(
    "change",
    [
        {"model": "absent"},
        {"shapes": 3},
        {"weights": []},
        {"version": 2, "weights": {"../out": "description"}},
    ],
)
def test_a_malformed_manifest_is_refused(bundle, cpu_device, change):
    rewrite(bundle, lambda manifest: manifest | change)
    with pytest.raises(ClinferError, match="damaged"):
        clinfer.InferenceSession(bundle, device=cpu_device)


def test_the_model_is_never_overwritten_by_its_bundle(cpu_device, tmp_path):
    onnx.save(GRAPH.model(), tmp_path / "model.onnx")
    for output in (tmp_path / "model.onnx", tmp_path, tmp_path / "absent" / "out"):
        with pytest.raises(ClinferError, match=r"is an input|is a folder|no folder"):
            compile_bundle(tmp_path / "model.onnx", output, device=cpu_device)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_plan_that_depends_on_an_inputs_value_is_bundled_from_examples(cpu_device, tmp_path, elsewhere):
    graph = Graph()
    graph.add("ReduceSum", normal(3, 4), np.array([1]), keepdims=0)
    with pytest.warns(ClinferWarning, match="will compile at its first run"):
        compile_bundle(graph.model(), tmp_path / "out", device=cpu_device)
    compile_bundle(graph.model(), tmp_path / "out", device=cpu_device, examples=[graph.feeds])
    elsewhere()
    session = opens_at_once(tmp_path / "out", cpu_device)
    assert_right(session, graph)
    assert session.stats.kernels_built == 0
