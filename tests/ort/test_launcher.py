import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("model")

PROGRAM = """
import numpy as np
from onnxruntime import *
import onnxruntime

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = InferenceSession("layer.onnx", options, providers=onnxruntime.get_available_providers())

def answer():
    return session.run(["y"], {"x": np.ones((1, 3), np.float32)})[0].tolist(), session.get_providers()[0]
"""
ANSWER = [[0.0, 0.0, 3.0, 6.0]], "OpenCLExecutionProvider"


def test_a_program_and_its_children_run_on_opencl(launch, cpu_device):
    parent = """
import subprocess, sys
if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "import program; print(program.answer())"])
    sys.exit(7)
"""
    result = launch(PROGRAM + parent)
    assert (result.returncode, result.stdout) == (7, f"{ANSWER}\n"), result.stderr
    assert result.stderr.count(f"clinfer.ort: layer.onnx: {cpu_device.name}") == 2


def test_a_program_runs_where_onnxruntime_is_not_installed(launch, tmp_path):
    # Another sitecustomize, which the launcher's own must go on to run, hides the package.
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "from importlib.machinery import PathFinder\n"
        "find = PathFinder.find_spec\n"
        "PathFinder.find_spec = lambda name, *rest: None if name == 'onnxruntime' else find(name, *rest)\n"
    )
    search = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    result = launch(PROGRAM + "print(answer(), hasattr(onnxruntime, 'SparseTensor'))", PYTHONPATH=search)
    assert result.stdout == f"{ANSWER} False\n", result.stderr


def test_each_model_has_its_own_settings(launch, model):
    for name in ("det.onnx", "rec.onnx"):
        shutil.copy(model, model.with_name(name))
    program = """
import json, onnxruntime
sessions = [onnxruntime.InferenceSession(f"./{name}.onnx") for name in ("det", "rec", "layer")]
print(json.dumps([session.get_provider_options() for session in sessions]))
"""
    result = launch(
        program, "--precision", "det*=fp32", "--precision", "fp16", "--engine", "rec.onnx=onnxruntime"
    )
    placed = [
        options.get("OpenCLExecutionProvider", {}).get("precision") for options in json.loads(result.stdout)
    ]
    assert placed == ["fp32", None, "fp16"]


def test_the_race_between_engines_is_logged(launch):
    result = launch(PROGRAM + "print(answer()[0])", "--engine", "fastest")
    assert result.stdout == f"{ANSWER[0]}\n" and "ms; keeping" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--precision", "fp8"], "fp32, fp16"),
        (["--device", "abacus"], "abacus"),
        (["no-such-program"], "no program"),
    ],
)
def test_a_mistake_is_one_message(launch, options, cause):
    result = launch("print('started')", *options)
    assert result.returncode == 1 and not result.stdout
    assert cause in result.stderr and "Traceback" not in result.stderr


APPLICATION = """
import json, os

def app(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps([answer(), os.getpid()]).encode()]
"""


@pytest.mark.parametrize(
    ("options", "at_import", "uses_helper"),
    [([], "", False), (["--preload"], "", False), (["--preload"], "answer()", True)],
    ids=["plain", "preload", "preload and warm up"],
)
def test_gunicorn_serves_from_opencl(tmp_path, options, at_import, uses_helper):
    (tmp_path / "served.py").write_text(PROGRAM + APPLICATION + at_import)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # A worker is replaced after each request, so every answer comes from a new fork.
        command = [
            "gunicorn",
            "--bind",
            f"fd://{listener.fileno()}",
            "--max-requests",
            "1",
            "--timeout",
            "300",
            "--graceful-timeout",
            "5",
        ]
        server = subprocess.Popen(
            [sys.executable, "-m", "clinfer.ort", *command, *options, "served:app"],
            cwd=tmp_path,
            env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)},  # for its control socket
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        port = listener.getsockname()[1]
    try:
        replies = []
        for _ in range(2):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
            connection.request("GET", "/")
            replies.append(json.load(connection.getresponse()))
    finally:
        server.send_signal(signal.SIGTERM)
        log = server.communicate(timeout=300)[1]
        print(log)
    assert [tuple(answer) for answer, _ in replies] == [ANSWER] * 2
    assert replies[0][1] != replies[1][1]
    assert ("helper process" in log) == uses_helper
    # The last worker may still be starting when it is told to stop, and gunicorn then kills it.
    assert server.returncode == 0 and "[ERROR]" not in log.partition("Handling signal: term")[0]
