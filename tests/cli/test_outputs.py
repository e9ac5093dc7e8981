"""No command destroys a user's file, and each can be run again with the same names."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

from clinfer import ClinferError
from clinfer.cli.main import build_app
from clinfer.tools.running import save_outputs
from tests.small_models import parse_model

PROGRAM = typer.main.get_command(build_app())


def run(line):
    return PROGRAM.main(line.split(), standalone_mode=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    monkeypatch.setattr("clinfer.progress.show_without_terminal", False)  # the commands turn it on
    onnx.save(parse_model("float[2] x, float[2] mask", "y = Mul(x, mask)"), "model.onnx")
    for name in ("x", "mask", "mine"):
        np.save(name, np.array([2, 3], np.float32))
    np.savez("mine.npz", y=np.array([2, 3], np.float32))
    Path("mine.json").write_text('{"format": "mine"}')
    Path("mine.html").write_text("<title>Should you port?</title>")
    Path("mine.toml").write_text("hourly_rate = 80")
    Path("samples.txt").write_text("main (app.py:1) 100")


@pytest.mark.parametrize(
    "line",
    [
        "selftest --report model.onnx",
        "selftest --report mine.json",
        "compile model.onnx -o mine.npz",
        "run model.onnx x.npy mask.npy -o mine.npy",
        "run model.onnx x.npy mask.npy -o mine.npz",
        "tune --export mine.json",
        "scan . -o mine.json",
        "profile -o mine.json samples.txt",
        "profile --html mine.html samples.txt",
        "bench model.onnx -o mine.json",
        "bench model.onnx --html mine.html",
        "bench model.onnx --save-workload mine.npz",
        "compare a.json b.json --html mine.html",
        "advise profile.json --html mine.html",
        "advise --init mine.toml",
    ],
)
def test_a_file_that_the_command_did_not_write_is_kept(line):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(ClinferError, match=r"is not .* would overwrite it"):
        run(line)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "lines",
    [
        ["compile model.onnx -o out"],
        ["run model.onnx x.npy mask.npy -o out.npy"],
        ["run model.onnx x.npy mask.npy -o out.npz"],
        ["tune --export out"],
        ["scan . -o out"],
        ["profile -o out --html page samples.txt", "advise out --html advice"],
        ["advise --init"],
    ],
    ids=lambda lines: lines[-1],
)
def test_an_earlier_output_of_the_same_kind_is_replaced(lines):
    def written():
        present = set(Path().iterdir())
        for line in lines:
            run(line)
        return set(Path().iterdir()) - present

    first = {path: path.stat().st_ino for path in written()}
    assert first and not written()
    assert all(path.stat().st_ino != inode for path, inode in first.items())


def test_one_report_does_not_replace_another_kind():
    run("profile -o profile.json --html profile.html samples.txt")
    for line in ("scan . -o profile.json", "advise profile.json --html profile.html"):
        with pytest.raises(ClinferError, match="would overwrite"):
            run(line)


def test_an_earlier_output_that_is_now_an_input_is_kept():
    run("run model.onnx x.npy mask.npy -o a=b.npy")
    with pytest.raises(ClinferError, match="is an input"):
        run("run model.onnx x=a=b.npy mask.npy -o a=b.npy")
    assert np.load("a=b.npy").tolist() == [4, 9]


@pytest.mark.parametrize("line", ["tune --import t.json --export t.json", "tune --export t.json"])
def test_another_devices_tuning_results_are_kept(line):
    theirs = {"format": "clinfer-tuning", "version": 1, "identity": "other", "results": {"a": {"1": "b"}}}
    Path("t.json").write_text(json.dumps(theirs))
    with pytest.raises(ClinferError, match="would overwrite"):
        run(line)
    assert json.loads(Path("t.json").read_text()) == theirs


def test_outputs_of_partly_made_up_inputs_are_not_saved(capsys):
    with pytest.raises(ClinferError, match="No file gives 'mask'"):
        run("run model.onnx x.npy -o out.npy")
    assert not Path("out.npy").exists()
    run("run model.onnx x.npy")
    assert "Made up mask" in capsys.readouterr().err


@pytest.mark.parametrize(
    "array", [np.array(True), np.arange(6.0).reshape(2, 3).T, np.zeros((0, 3), "i8"), np.array(["né", ""])]
)
def test_numpy_reads_a_saved_output_as_it_was(array):
    save_outputs({"y": array}, Path("out.npy"))
    np.testing.assert_array_equal(np.load("out.npy"), array, strict=True)
