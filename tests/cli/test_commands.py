import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.cli.program import clinfer, clinfer_json
from tests.compiler.kernels.test_source import ODD_NAME, model_named
from tests.small_models import assert_close, dense, make_feeds, parse_model, reference


@pytest.fixture
def save(tmp_path):
    def saved(model):
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return saved


def test_help_imports_nothing_heavy():
    code = "import sys; from clinfer.cli.main import build_app; build_app(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pyopencl", "onnx", "jinja2"} & set(modules.split())


def test_run_reads_inputs_and_saves_outputs(save, tmp_path):
    feeds = make_feeds(dense(), {"n": 3})
    np.savez(tmp_path / "in.npz", **feeds)
    result = clinfer_json("run", save(dense()), tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    expected = reference(dense(), feeds)
    assert_close([np.load(tmp_path / "out.npz")["y"]], expected)
    assert result["inputs"] == [{"name": "x", "dtype": "float32", "shape": [3, 8], "made_up": False}]
    assert result["outputs"][0]["max"] == pytest.approx(expected[0].max(), rel=1e-5)
    assert result["launches"] == 1


def test_run_says_that_it_made_inputs_up_and_counts_nans(save):
    model = save(parse_model("float[n, 4] x", "a = Neg(x) y = Log(a)"))
    finished = clinfer("run", model, "--size", "n=5")
    assert "Made up x [5, 4]" in finished.stderr
    assert "20 NaNs or infinities" in finished.stdout
    assert clinfer_json("run", model)["outputs"][0]["first"] == ["nan"] * 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "absent.onnx"], "absent.onnx"),
        (["run", "model.onnx", "doubles.npy"], "float64"),
        (["run", "model.onnx", "--size", "n"], "NAME=8"),
        (["run", "model.onnx", "-o", "absent/y.npy"], "no folder"),
        (["inspect", "model.onnx", "--source", "9"], "from 1 to 1"),
        (["tune"], "Give a model"),
        (["tune", "--import", "doubles.npy"], "not valid JSON"),
        (["selftest", "--report", "absent/report.json"], "absent/report.json"),
    ],
)
def test_a_mistake_is_one_message(save, tmp_path, arguments, cause):
    save(dense())
    np.save(tmp_path / "doubles.npy", np.ones((2, 8)))
    finished = clinfer(*arguments, "--json", status=1, cwd=tmp_path)
    assert not finished.stdout
    assert finished.stderr.splitlines()[-1].startswith("error: ") and cause in finished.stderr


def test_inspect_gives_each_kernel_its_nodes_and_rates(save):
    (kernel,) = clinfer_json("inspect", save(dense()), "--size", "n=100")["kernels"]
    assert (kernel["nodes"], kernel["flops"], kernel["source"]) == (["a", "y"], 2 * 100 * 8 * 4, None)
    assert kernel["bytes"] >= 4 * (800 + 32 + 400)
    assert kernel["flops_per_second"] == pytest.approx(kernel["flops"] / kernel["seconds"])


def test_inspect_lists_crossings_to_the_host(save):
    printed = clinfer("inspect", save(parse_model("float[9] x", "found = NonZero(x) y = Neg(found)"))).stdout
    assert "Crossings to the host: 1" in printed and "found" in printed.partition("on the host")[2]


def test_printed_source_names_its_nodes_only_in_comments(save):
    printed = clinfer("inspect", save(model_named(ODD_NAME)), "--source", "all").stdout
    named = [line for line in printed.splitlines() if "marker" in line]
    assert printed.count("__kernel") >= 3 and len(named) >= 4
    assert all(line.startswith("//   '") and line.endswith("'") and line.isascii() for line in named)


def test_verify_passes_a_sound_model_and_names_a_node_that_diverges(save):
    assert clinfer_json("verify", save(dense()))["agrees"]
    noisy = parse_model("float[64] x", "a = Abs(x) noise = RandomUniformLike(a) y = Add(a, noise)")
    printed = clinfer("verify", save(noisy), status=1).stdout
    assert "first node that diverges is 'noise' (RandomUniformLike)" in printed


@pytest.mark.parametrize(
    "line",
    [
        "bench model.onnx --trace kept -o kept",
        "bench kept --html kept",
        "bench model.onnx -o kept --html kept",
        "compare other kept --html kept",
        "advise kept --html kept",
        "profile -o kept kept",
        "scan kept -o kept",
        "tune kept --export kept",
        "run model.onnx x=kept -o kept",
        "serve model.onnx --port 0 --record kept",
    ],
)
def test_no_command_writes_over_its_input(save, tmp_path, line):
    save(parse_model("float[2] x", "y = Relu(x)"))
    (tmp_path / "kept").write_text("precious")
    said = clinfer(*line.split(), status=1, cwd=tmp_path).stderr
    assert any(cause in said for cause in ("would overwrite", "the same file", "no recorded trace"))
    assert (tmp_path / "kept").read_text() == "precious"
