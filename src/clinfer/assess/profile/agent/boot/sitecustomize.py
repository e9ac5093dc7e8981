"""Starts the profiler's agent in every Python process that finds this folder on its PYTHONPATH."""

import atexit
import importlib.machinery
import importlib.util
import os
import sys

BOOT = os.path.dirname(os.path.abspath(__file__))


def start_agent() -> None:
    folder = os.environ.get("CLINFER_PROFILE_FOLDER", "")
    if not os.path.isdir(folder) or sys.version_info[:2] < (3, 11):
        return
    spec = importlib.util.spec_from_file_location(
        "_clinfer_agent", os.path.join(os.path.dirname(BOOT), "__init__.py")
    )
    assert spec and spec.loader
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    agent = package.Agent(
        folder, float(os.environ[package.RATE_VARIABLE]), int(os.environ[package.TRACER_VARIABLE])
    )
    agent.note_boot()
    atexit.register(agent.stop)


def run_hidden_sitecustomize() -> None:
    """This file hides any other of its name, which the program may rely on."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != BOOT]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    start_agent()
    run_hidden_sitecustomize()
