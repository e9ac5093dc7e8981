"""The manual against the product: its examples run, its commands exist and its links lead somewhere."""

import ast
import itertools
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

from clinfer.cli.main import build_app
from tests.models import parse_model
from tests.vision.cameras import moving_square, write_video

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# Elsewhere an example may need a server, a GPU or a download. Imports and options are checked everywhere.
SELF_CONTAINED = ["README", "getting-started", "python", "commands", "file-formats"]
TAKES_MINUTES = ("selftest", "tune model.onnx")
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
