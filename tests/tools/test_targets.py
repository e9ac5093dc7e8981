"""`inspect --target` and `--save-source`."""

import json
import re

import numpy as np
import onnx
import pytest
import typer

from clinfer.cli.main import build_app
from clinfer.device.probe.vendor import build_options
from clinfer.device.records import RECORDS
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.tools.feeds import Given
from clinfer.tools.source_folders import save_sources
from clinfer.tools.targets import AbsentModel, record_of
from clinfer.tools.vendor_compilers import compile_for
from tests.cli.program import clinfer
from tests.small_models import GPU, dense, parse_model, plan
from tests.tools.test_vendor_compilers import installed

BRANCHES = (
    "float[n, 64] x, float[64, 64] Weights",
    """a = MatMul(x, Weights) most = ReduceMax<keepdims = 0>(a) flag = Cast<to = 9>(most)
    y = If(flag) <then_branch = t () => (b) { b = Erf(a) }, else_branch = e () => (c) { c = Sin(a) }>""",
)


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def texts_in(folder):
    return [path.read_bytes().decode() for path in sorted(folder.glob("*.cl"))]


@pytest.fixture
def inspect(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("clinfer.progress.show_without_terminal", False)  # the command turns it on

    def printed(*options):
        arguments = ["inspect", str(saved(dense(), tmp_path)), *options]
        typer.main.get_command(build_app()).main(arguments, standalone_mode=False)
        return capsys.readouterr().out

    return printed


def test_every_program_is_saved_with_no_driver_in_sight(tmp_path):
    model, hidden = saved(parse_model(*BRANCHES), tmp_path), {"CLINFER_DRIVERS": tmp_path / "absent.so"}
    assert "No working OpenCL device" in clinfer("inspect", model, status=1, **hidden).stderr
    options = "--target", "amd-rdna3", "--precision", "fp16", "--save-source", tmp_path / "new" / "folder"
    clinfer("inspect", model, *options, **hidden)
    whole = plan(model, RECORDS["amd-rdna3"], precision="fp16")
    assert texts_in(options[-1]) == [source.text for source in whole.sources]
    assert any("sin(" in text for text in texts_in(options[-1]))
    assert (options[-1] / "options.txt").read_text().strip() == build_options(RECORDS["amd-rdna3"].language)


def test_a_real_devices_programs_are_saved(inspect, tmp_path):
    result = json.loads(inspect("--device", "cpu", "--save-source", str(tmp_path), "--json"))
    (loaded,) = engine_of(InferenceSession(dense(), device="cpu")).loader.loaded()
    assert texts_in(tmp_path) == [source.text for source in loaded.sources]
    assert result["programs"] == [*map(str, sorted(tmp_path.glob("*.cl")))]


def test_a_plan_is_shown_without_a_compiler_and_says_so(inspect, monkeypatch):
    result = json.loads(inspect("--target", "powervr", "--size", "n=100", "--top", "1", "--json"))
    (kernel,) = result["kernels"]
    assert (kernel["flops"], kernel["rows"], kernel["compiled"]) == (2 * 100 * 8 * 4, 100, None)
    assert "No compiler for powervr" in result["note"]
    assert inspect("--target", "powervr", "--source", "1").startswith("// Kernel 1: ")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CLINFER_VENDOR_COMPILERS", "")
    assert "intel-xe is not installed" in inspect("--target", "intel-xe")


def test_a_plan_shows_what_the_vendors_compiler_reports(inspect):
    options = "--target", installed("amd-rdna"), "--shape", "x=1x8"
    (kernel,) = json.loads(inspect(*options, "--source", "all", "--json"))["kernels"]
    report = compile_for("amd-rdna", kernel["source"])
    assert kernel["compiled"] == vars(report) and report.registers
    assert re.search(rf" {report.registers} +{report.spilled_bytes} +32 +{report.waves} ", inspect(*options))


def test_earlier_programs_go_and_other_files_stay(tmp_path):
    (tmp_path / "mine.cl").write_text("mine")
    save_sources(tmp_path, ["first", "second"], "CL2.0")
    (path,) = save_sources(tmp_path, ["__kernel void third() {}"], "CL1.2")
    assert path.name.startswith("001-third-")
    assert texts_in(tmp_path) == ["__kernel void third() {}", "mine"]


@pytest.mark.parametrize("name", ["options.txt", "001-*.cl"])
def test_an_edited_file_stops_all_saving(tmp_path, name):
    save_sources(tmp_path, ["first", "second"], "CL1.2")
    (edited,) = tmp_path.glob(name)
    edited.write_text(edited.read_text() + " -DMINE")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    with pytest.raises(ClinferError, match=edited.name):
        save_sources(tmp_path, ["third"], "CL1.2")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ClinferError, match="Can't save programs"):
        save_sources(tmp_path / "file", ["first"], "CL1.2")


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ClinferError, match="amd-rdna3, amd-rdna4"):
        record_of("radeon")


def test_a_plan_that_needs_a_size_says_which():
    model = parse_model("int64[5, n] x, float[3, 4] Table", "y = GatherND(Table, x)")
    with pytest.raises(ClinferError, match="'n' of input 'x'"):
        AbsentModel(model).plan(GPU, None)
    for fixing in ({"sizes": {"n": 2}}, {"shapes": {"x": (5, 2)}}):
        assert len(AbsentModel(model, **fixing).plan(GPU, None).plan.outputs[0].shape) == 1


def test_a_plan_that_needs_a_value_says_which(tmp_path):
    model = parse_model("float[3, 4] x, int64[1] axes", "y = ReduceSum<keepdims = 0>(x, axes)")
    with pytest.raises(ClinferError, match="values of 'axes'"):
        AbsentModel(model).plan(GPU, None)
    assert AbsentModel(model, [Given(tmp_path, "axes", np.array([1]))]).plan(GPU, None).sources


def test_arithmetic_is_unknown_where_data_decides_it():
    model = AbsentModel(parse_model("float[9] x", "a = NonZero(x) b = Cast<to = 1>(a) y = Sin(b)"))
    first, *_, last = model.kernels(model.plan(GPU, None))
    assert first.work_items and last.flops is None
