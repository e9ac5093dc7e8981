"""The manual against the product: its examples run, its commands exist and its links lead somewhere."""

import ast
import itertools
import json
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

import clinfer
from clinfer.cli.main import build_app
from clinfer.compiler import user_kernels
from tests.generation.models import save_chat_model
from tests.small_models import parse_model
from tests.vision.cameras import moving_square, write_video

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# Elsewhere an example may need a server, a GPU or a download. Imports and options are checked everywhere.
SELF_CONTAINED = ["README", "getting-started", "python", "commands"]
TAKES_MINUTES = "tune model.onnx"
PROGRAM = typer.main.get_command(build_app())
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return [textwrap.dedent(text) for kind, text in FENCED.findall(page.read_text()) if kind == language]


def command_lines(page):
    """The arguments of each `clinfer` in the page's shell examples."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^|\| +)clinfer +(.*?)(?: +[|&>].*)?$", line):
            yield shlex.split(found[1], comments=True)


def page_named(name):
    return next(page for page in PAGES if page.stem == name)


def run_python_of(name, **names):
    """Runs a page's examples in turn, but for those that need a GPU. Returns what they defined."""
    for script in blocks(page_named(name), "python"):
        if '"gpu"' not in script:
            exec(compile(script, name, "exec"), names)
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def options_of(command):
    return {name for item in command.params for name in (*item.opts, *item.secondary_opts)} | {"--help"}


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    nodes = "a = Conv<strides = [8, 8]>(x, Filters) b = Relu(a) c = GlobalAveragePool(b) scores = Flatten(c)"
    inputs = "float[batch, 3, 224, 224] x, float[10, 3, 3, 3] Filters"
    onnx.save(parse_model(inputs, nodes, "float[batch, 10] scores"), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.ones((1, 3, 224, 224), np.float32))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    monkeypatch.setattr("clinfer.progress.show_without_terminal", False)  # the commands turn it on


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_examples_run(readers_folder, name):
    lines = list(command_lines(page_named(name)))
    assert run_python_of(name) or lines
    for arguments in lines:
        if not " ".join(arguments).startswith(TAKES_MINUTES):
            assert not PROGRAM.main(arguments, standalone_mode=False), arguments


@pytest.mark.parametrize("name", ["devices", "porting"])
def test_python_examples_run(readers_folder, name):
    assert run_python_of(name)


def test_the_camera_examples_run(readers_folder):
    nodes = """a = Conv<strides = [32, 32]>(images, Filters) b = Sigmoid(a)
    shape = Constant<value_ints = [1, 6, 400]>() output0 = Reshape(b, shape)"""
    inputs = "float[1, 3, 640, 640] images, float[6, 3, 1, 1] Filters"
    detector = parse_model(inputs, nodes, "float[1, 6, 400] output0")
    onnx.helper.set_model_props(detector, {"task": "detect", "names": "{0: 'person', 1: 'bicycle'}"})
    onnx.save(detector, "yolo11n.onnx")
    for name in ("front.mp4", "back.mp4"):
        write_video(Path(name), moving_square(2))
    names = run_python_of("edge", array=np.zeros((90, 80), np.uint8))
    assert names["pipeline"].report().frames == 4


def test_the_onnx_runtime_examples_run(readers_folder):
    inputs, outputs = "float[2] x, float[2] state", "float[2] y, float[2] next_state"
    onnx.save(parse_model(inputs, "y = Neg(x) next_state = Add(state, x)", outputs), "recurrent.onnx")
    names = run_python_of(
        "onnxruntime", array=np.ones((1, 3, 224, 224), np.float32), chunks=[np.ones(2, np.float32)] * 3
    )
    assert names["outputs"][0].shape == (1, 10)
    assert (names["state"].device_name(), names["state"].numpy().tolist()) == ("opencl", [3, 3])


def test_the_launchers_examples_run(readers_folder):
    program = "import onnxruntime\nprint(onnxruntime.InferenceSession('model.onnx').get_providers()[0])"
    lines = "".join(blocks(page_named("onnxruntime"), "sh")).splitlines()
    scripts = [shlex.split(line) for line in lines if "gpu" not in line]
    assert len(scripts) == 2
    for _, *arguments in scripts:
        Path(next(word for word in arguments if word.endswith(".py"))).write_text(program)
        assert subprocess.check_output([sys.executable, *arguments]) == b"OpenCLExecutionProvider\n"


def test_the_language_models_examples_run(readers_folder, capsys):
    """That of OpenAI's client runs in serving/test_openai.py."""
    save_chat_model(Path("smollm2"), context=99)
    page = page_named("language-models")
    exec(blocks(page, "python")[0], names := {})
    from_python = capsys.readouterr().out
    PROGRAM.main([*next(command_lines(page)), "--json"], standalone_mode=False)
    assert from_python and json.loads(capsys.readouterr().out)["text"] == from_python
    assert names["text"]


def test_the_examples_of_ones_own_model_run(readers_folder, request):
    request.addfinalizer(user_kernels.REGISTERED.clear)
    run_python_of("models")
    model = parse_model("float[2, 3] x", "y = com.example.Difference<lag = 2>(x)", "float[2, 1] y")
    model.opset_import.add(domain="com.example", version=1)
    squares = np.arange(6, dtype=np.float32).reshape(2, 3) ** 2
    session = clinfer.InferenceSession(model, fallback="error")
    assert session.run(None, {"x": squares})[0].tolist() == [[4], [16]]


@pytest.mark.slow
def test_the_pytorch_examples_run(readers_folder):
    pytest.importorskip("torch")
    assert run_python_of("frameworks")["scores"].shape == (5, 4)


@each_page
def test_examples_import_names_that_exist(page):
    for script in blocks(page, "python"):
        for statement in ast.walk(ast.parse(script)):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                text = ast.unparse(statement)
                if text.split()[1].partition(".")[0] == "clinfer":
                    exec(text, {})


@each_page
def test_examples_use_commands_and_options_that_exist(page):
    for name, *arguments in command_lines(page):
        if name in options_of(PROGRAM):
            continue
        own = itertools.takewhile(lambda argument: not argument.endswith(".py"), arguments)
        used = {argument.partition("=")[0] for argument in own if argument.startswith("--")}
        assert used <= options_of(PROGRAM.commands[name]), (name, arguments)


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_every_command_and_extra_is_described():
    commands, start = ((ROOT / "docs" / f"{name}.md").read_text() for name in ("commands", "getting-started"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert not [name for name in PROGRAM.commands if f"`{name}`" not in commands]
    assert not [name for name in extras if f"`{name}`" not in start]


def test_shared_options_are_listed_with_the_commands_that_take_them():
    rows = re.findall(r"^\| `(--\w+)[^|]*\| (.*) \|$", page_named("commands").read_text(), re.MULTILINE)
    assert len(rows) == 4
    so_far = set()
    for option, cell in rows:
        listed = set(re.findall(r"`(\w+)`", cell)) | (so_far if cell.startswith("all of those") else set())
        assert listed == {name for name, command in PROGRAM.commands.items() if option in options_of(command)}
        so_far |= listed


def test_every_format_is_listed():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    formats = set(re.findall(r'(?:FORMAT\b.*=|"format":|Format\() *"(clinfer-[\w-]+)"', source))
    page = page_named("file-formats").read_text()
    assert formats and not [name for name in formats if f"`{name}`" not in page]


def test_the_architecture_names_every_folder():
    page = page_named("architecture").read_text()
    packages = [*ROOT.glob("src/clinfer/*/__init__.py"), *ROOT.glob("src/clinfer/compiler/*/__init__.py")]
    assert not [path.parent.name for path in packages if f"`{path.parent.name}/`" not in page]
