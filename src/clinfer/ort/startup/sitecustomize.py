"""Send onnxruntime's sessions to clinfer. `python -m clinfer.ort` puts this folder on PYTHONPATH.

Every Python that the program starts runs this, so it imports nothing until onnxruntime is asked for.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

_REPLACED = ("InferenceSession", "IOBinding", "OrtValue", "SessionOptions", "RunOptions")
_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _ours(name: str) -> object:
    return getattr(importlib.import_module("clinfer.ort"), name)


class _Loader:
    """Runs the real package, if there is one, and then has the replaced names looked up in clinfer.ort."""

    def __init__(self, spec: importlib.machinery.ModuleSpec) -> None:
        self._spec = spec
        self._real = spec.loader

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        if self._real is None:
            names["__getattr__"] = _ours
            return
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        names.setdefault("__all__", [name for name in names if not name.startswith("_")])
        earlier = names.get("__getattr__")

        # Late, since clinfer.ort itself imports onnxruntime.
        def look_up(name: str) -> object:
            if name in _REPLACED:
                return _ours(name)
            if earlier is None:
                raise AttributeError(f"module 'onnxruntime' has no attribute {name!r}")
            return earlier(name)

        for name in _REPLACED:
            names.pop(name, None)
        names["__getattr__"] = look_up
        names.setdefault("__dir__", lambda: [*names, *_REPLACED])


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "onnxruntime":
            return None
        if importlib.util.find_spec("clinfer") is None:
            print(f"clinfer.ort: {sys.executable} has no clinfer, so it uses ONNX Runtime", file=sys.stderr)
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, found), None) or importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


def _run_the_sitecustomize_that_this_hides() -> None:
    # One that is ahead of us on the path has started this one, and must not be started again.
    places = [os.path.abspath(entry) for entry in sys.path]
    start = places.index(_FOLDER) if _FOLDER in places else len(places)
    behind = [entry for entry in places[start:] if entry != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", behind)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_the_sitecustomize_that_this_hides()
