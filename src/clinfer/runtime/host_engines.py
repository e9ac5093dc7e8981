"""The engines that run what the device can't, best first. Each is imported only when it is opened."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from clinfer.runtime.saturation import unsaturated

Engine = Callable[[Sequence[Any]], list[Any]]


def open_onnx_runtime(model: bytes) -> Any:
    # The inner module, since `clinfer.ort` may have taken the place of the package's own session.
    sessions = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    settings = importlib.import_module("onnxruntime.capi._pybind_state").SessionOptions()
    settings.log_severity_level = 4  # its complaints come back as exceptions
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the device may need the cores
    return sessions.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def _onnx_runtime(model: bytes) -> Engine:
    session = open_onnx_runtime(unsaturated(model))
    names = [item.name for item in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _reference_evaluator(model: bytes) -> Engine:
    import onnx.reference

    evaluator = onnx.reference.ReferenceEvaluator(onnx.ModelProto.FromString(model))
    return lambda inputs: list(evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True))))


ENGINES = {"ONNX Runtime": _onnx_runtime, "ONNX's reference evaluator": _reference_evaluator}
