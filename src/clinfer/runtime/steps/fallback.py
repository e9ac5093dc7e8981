"""Runs a piece of a model on ONNX Runtime if that is installed and takes it, else on ONNX's evaluator."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.errors import ClinferError, UnsupportedError
from clinfer.runtime.steps.host import Host, Step, on_host

Engine = Callable[[Sequence[Any]], list[Any]]


def _onnx_runtime(model: bytes) -> Engine:
    # The inner module, since `clinfer.ort` may have taken the place of the package's own session.
    sessions = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    settings = importlib.import_module("onnxruntime.capi._pybind_state").SessionOptions()
    settings.log_severity_level = 4  # its complaints come back as exceptions
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the device may need the cores
    session = sessions.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    names = [item.name for item in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _reference_evaluator(model: bytes) -> Engine:
    import onnx.reference

    evaluator = onnx.reference.ReferenceEvaluator(onnx.ModelProto.FromString(model))
    return lambda inputs: list(evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True))))


_ENGINES = {"ONNX Runtime": _onnx_runtime, "ONNX's reference evaluator": _reference_evaluator}


def _complaint(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _engines(model: bytes, complaints: list[str]) -> Iterator[tuple[str, Engine]]:
    for name, opener in _ENGINES.items():
        try:
            yield name, opener(model)
        except Exception as error:  # each engine has errors of its own
            complaints.append(f"{name}: {_complaint(error)}")


def open_fallback(options: Mapping[str, Any]) -> Step:
    complaints: list[str] = []
    name, engine = next(_engines(options["model"], complaints), ("", None))
    if engine is None:
        raise UnsupportedError(
            f"Neither the device nor the host can run {options['reason']}. {'. '.join(complaints)}. "
            "Install onnxruntime if it is missing, or add a kernel with clinfer.register_kernel."
        )
    nodes = ", ".join(map(repr, options["nodes"][:4]))

    def step(inputs: list[Any], host: Host) -> list[Any]:
        arrays = [on_host(item, host) for item in inputs]
        try:
            results = engine(arrays)
        except Exception as error:
            raise ClinferError(f"The nodes {nodes} failed on {name}: {_complaint(error)}") from error
        return [
            result if dtype == "object" else host.upload(_as_declared(result, shape, dtype, nodes))
            for result, (shape, dtype) in zip(results, options["results"], strict=True)
        ]

    return step


def _as_declared(result: Any, shape: Sequence[int | None], dtype: str, nodes: str) -> np.ndarray:
    """Kernels were built for this shape and type, and would read past the end of anything smaller."""
    array = np.asarray(result)
    sizes_fit = all(size in (None, actual) for size, actual in zip(shape, array.shape, strict=False))
    if array.ndim != len(shape) or not sizes_fit or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ClinferError(
            f"The nodes {nodes} gave {array.dtype} {list(array.shape)} where the model says "
            f"{dtype} {list(shape)}. Mend the types that the model declares."
        )
    return array.astype(dtype, copy=False)
