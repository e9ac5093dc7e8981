"""Times the program's ONNX Runtime calls, and saves real inputs so that clinfer can run the same work."""

import functools
import importlib.util
import itertools
import os
import sys
import time
import weakref
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .log import Log

MOST_SHAPES = 4  # input shapes saved for each model
MOST_BYTES = 256 << 20  # of inputs and outputs, for each shape
_REPORT_SECONDS = 0.05
_DETAILED_CALLS = 200


class ModelCapture:
    """Also an import hook, since the program imports ONNX Runtime later, or never."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        self._sessions: weakref.WeakKeyDictionary[Any, _Session] = weakref.WeakKeyDictionary()
        self._patched: Any = None
        self._log: Log

    def report_to(self, log: Log) -> None:
        self._log = log
        self._sessions.clear()

    def install(self) -> None:
        if "onnxruntime" in sys.modules:
            self._patch(sys.modules["onnxruntime"])
        else:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if self._patched is not None:
            self._patched.run = self._patched.run.__wrapped__
            self._patched = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

    def _patch(self, runtime: ModuleType) -> None:
        if self._patched is not None or not hasattr(runtime, "InferenceSession"):
            return
        self._patched = runtime.InferenceSession
        plain_run = self._patched.run

        @functools.wraps(plain_run)
        def run(session: Any, output_names: Any, input_feed: Any, *others: Any, **named: Any) -> Any:
            began = time.perf_counter()
            outputs = plain_run(session, output_names, input_feed, *others, **named)
            seconds = time.perf_counter() - began
            if session not in self._sessions:
                name = os.path.join(self._folder, f"{os.getpid()}-{next(self._numbers)}")
                self._sessions[session] = _Session(session, name, self._log)
            self._sessions[session].note_call(session, output_names, input_feed, outputs, seconds)
            return outputs

        self._patched.run = run


class _Session:
    def __init__(self, session: Any, name: str, log: Log) -> None:
        self._name, self._log = name, log
        self._shapes: dict[tuple[object, ...], int] = {}
        self._unreported: dict[int, list[float]] = {}
        self._calls = 0
        self._report_due = 0.0
        path = getattr(session, "_model_path", None)
        content = getattr(session, "_model_bytes", None)
        if not path and content:
            try:
                with open(name + ".onnx", "wb") as file:
                    file.write(content)
            except OSError:
                return
        options = session.get_session_options()
        log.add(
            model=name,
            path=os.path.abspath(path) if path else None,
            provider=next(iter(session.get_providers()), ""),
            engine={
                "version": sys.modules["onnxruntime"].__version__,
                "threads": options.intra_op_num_threads,
                "optimisation": int(options.graph_optimization_level),
            },
        )

    def note_call(self, session: Any, names: Any, feed: Any, outputs: Any, seconds: float) -> None:
        shapes = tuple([getattr(value, "shape", None) for value in feed.values()])
        number = self._shapes.get(shapes, -1)
        if number < 0 and len(self._shapes) < MOST_SHAPES:
            number = self._shapes[shapes] = len(self._shapes)
            self._save(number, names or [output.name for output in session.get_outputs()], feed, outputs)
        self._unreported.setdefault(number, []).append(seconds)
        self._calls += 1
        if self._calls < _DETAILED_CALLS or time.monotonic() > self._report_due:
            self._report_due = time.monotonic() + _REPORT_SECONDS
            unreported, self._unreported = self._unreported, {}
            for shape, times in list(unreported.items()):
                self._log.add(ran=self._name, shape=shape, calls=len(times), seconds=sum(times))

    def _save(self, number: int, names: list[str], feed: Any, outputs: Any) -> None:
        numpy = sys.modules["numpy"]
        arrays = {f"input:{name}": value for name, value in feed.items()}
        if not all(isinstance(value, numpy.ndarray) and value.dtype != object for value in arrays.values()):
            return
        for name, value in zip(names, outputs, strict=False):
            if isinstance(value, numpy.ndarray) and value.dtype != object:
                arrays[f"output:{name}"] = value
        if sum(value.nbytes for value in arrays.values()) > MOST_BYTES:
            return
        try:
            numpy.savez(f"{self._name}-{number}.npz", **arrays)
        except OSError:  # a full disk must not stop the program
            return
        self._log.add(saved=self._name, shape=number, file=f"{self._name}-{number}.npz")
