"""`inspect --target` and `--save-source`."""

import numpy as np
import onnx
import pytest

from clinfer.device.probe.vendor import build_options
from clinfer.device.records import RECORDS
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.tools.feeds import Given
from clinfer.tools.source_folders import save_sources
from clinfer.tools.targets import AbsentModel, record_of
from tests.cli.program import clinfer, clinfer_json
from tests.small_models import GPU, dense, parse_model, plan

BRANCHES = (
    "float[n, 64] x, bool flag, float[64, 64] Weights",
    """a = MatMul(x, Weights)
    y = If(flag) <then_branch = t () => (b) { b = Erf(a) }, else_branch = e () => (c) { c = Sin(a) }>""",
)


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def texts_in(folder):
    return [path.read_bytes().decode() for path in sorted(folder.glob("*.cl"))]


def test_every_program_is_saved_with_no_driver_in_sight(tmp_path):
    model, hidden = saved(parse_model(*BRANCHES), tmp_path), {"CLINFER_DRIVERS": tmp_path / "absent.so"}
    clinfer("inspect", model, status=1, **hidden)
    options = "--target", "amd-rdna3", "--precision", "fp16", "--save-source", tmp_path / "new" / "folder"
    clinfer("inspect", model, *options, **hidden)
    whole = plan(model, RECORDS["amd-rdna3"], precision="fp16")
    assert texts_in(options[-1]) == [source.text for source in whole.sources]
    assert any("sin(" in text for text in texts_in(options[-1]))
    assert (options[-1] / "options.txt").read_text().strip() == build_options(RECORDS["amd-rdna3"].language)


def test_a_real_devices_programs_are_saved(tmp_path):
    result = clinfer_json("inspect", saved(dense(), tmp_path), "--save-source", tmp_path)
    (loaded,) = engine_of(InferenceSession(dense(), device="cpu")).loader.loaded()
    assert texts_in(tmp_path) == [source.text for source in loaded.sources]
    assert result["programs"] == [*map(str, sorted(tmp_path.glob("*.cl")))]


def test_a_plan_is_shown_without_a_compiler_and_says_so(tmp_path):
    model = saved(dense(), tmp_path)
    result = clinfer_json("inspect", model, "--target", "powervr", "--size", "n=100", "--top", "1")
    (kernel,) = result["kernels"]
    assert (kernel["flops"], kernel["rows"], kernel["compiled"]) == (2 * 100 * 8 * 4, 100, None)
    assert "No compiler for powervr" in result["note"]
    assert (
        "not installed"
        in clinfer("inspect", model, "--target", "intel-xe", PATH="", CLINFER_VENDOR_COMPILERS="").stdout
    )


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
    model = parse_model("float[n, 4] x", "a = Squeeze(x) y = Neg(a)")
    with pytest.raises(ClinferError, match="'n' of input 'x'"):
        AbsentModel(model).plan(GPU, None)
    for fixing in ({"sizes": {"n": 1}}, {"shapes": {"x": (1, 4)}}):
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
