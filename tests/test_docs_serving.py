"""The examples of the pages on serving, benchmarks and production. They run on small models, and briefly."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from clinfer.assess.bench import workload
from tests.serving.running import running_server, save_model
from tests.small_models import parse_model
from tests.test_docs import PROGRAM, ROOT, blocks, command_lines, page_named


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    for name in ("model", "minilm"):
        save_model(tmp_path, name, "(float[n, length] x) => (float[n, length] y) { y = Neg(x) }")
    nodes = "pooled = GlobalAveragePool(pixel_values) logits = Flatten(pooled)"
    classifier = parse_model("float[n, 3, 8, 8] pixel_values", nodes, "float[n, 3] logits")
    onnx.save(classifier, tmp_path / "resnet50.onnx")
    (tmp_path / "samples").mkdir()
    np.save(tmp_path / "samples" / "one.npy", np.ones((1, 5), np.float32))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    monkeypatch.setattr("clinfer.progress.show_without_terminal", False)  # the commands turn it on


def lines_of(page, command):
    return [arguments for name, *arguments in command_lines(page_named(page)) if name == command]


def run(*arguments):
    assert not PROGRAM.main([*arguments], standalone_mode=False)


def test_tritonclient_asks_the_server():
    """The example on Ray runs in serving/test_cluster.py."""
    script = blocks(page_named("serving"), "python")[0]
    with running_server(*lines_of("serving", "serve")[0], "--port=0") as server:
        names = {"images": np.full((2, 3, 8, 8), 7, np.float32)}
        exec(script.replace("127.0.0.1:8000", server.http), names)
        names["client"].close()
    np.testing.assert_allclose(names["logits"], np.full((2, 3), 7))


def test_a_bundle_is_compiled_and_served():
    run("compile", *lines_of("production", "compile")[0])
    Path("model.onnx").unlink()
    with running_server(*lines_of("production", "serve")[0]) as server:
        status, body = server.infer("model", [[1.0, 2.0]])
    assert (status, body["outputs"][0]["data"]) == (200, [-1, -2])


def test_a_benchmark_is_priced_and_compared():
    run("bench", *lines_of("bench", "bench")[0], "--seconds=0.2", "--slo-ms=10000", "--no-causes")
    record = json.loads(Path("here.json").read_text())
    assert [side["name"] for side in record["line_item"]["sides"]] == ["clinfer", "onnxruntime"]
    Path("there.json").write_text(json.dumps(record))
    run("compare", *lines_of("bench", "compare")[0])
    assert "Benchmark of minilm" in Path("here.html").read_text()
    assert "there: onnxruntime" in Path("both.html").read_text()


@pytest.mark.filterwarnings("ignore:The model leaves sizes open")
def test_a_benchmark_runs_from_python_and_replays_the_trace(monkeypatch):
    monkeypatch.setattr(workload, "DEFAULT_SECONDS", 0.2)
    monkeypatch.setattr("clinfer.assess.bench.run._find_causes", lambda *_: [])  # the doctor takes seconds
    (script,), (trace,) = (blocks(page_named("bench"), language) for language in ("python", "csv"))
    exec(script, names := {})
    assert [side["load"]["requests"] for side in names["record"]["sides"]] == [8, 8]
    Path("trace.csv").write_text(trace)
    replayed = workload.make_workload(names["model"], trace="trace.csv")
    assert [sample["x"].shape for sample in replayed.samples] == [(1, 12), (4, 64)]


@pytest.mark.parametrize("page", ["performance", "performance-cpu", "production"])
def test_the_measuring_scripts_have_the_options_shown(page):
    commands = [line.split() for line in "".join(blocks(page_named(page), "sh")).splitlines()]
    scripts = [words[2:] for words in commands if words[:2] == ["python", "-m"]]
    assert scripts
    for module, *arguments in scripts:
        source = ROOT / (
            "benchmarks/__main__.py" if module == "benchmarks" else f"{module.replace('.', '/')}.py"
        )
        text = source.read_text()  # not its --help, since some of them import PyTorch
        assert not [word for word in arguments if word.startswith("--") and f'"{word}"' not in text]
