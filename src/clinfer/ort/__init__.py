"""ONNX Runtime's Python interface on clinfer: `import clinfer.ort as onnxruntime`.

A name that isn't defined here is the real onnxruntime's. Everything is imported on first use, because
`python -m clinfer.ort` passes through here on its way to another program.
"""

import importlib
from typing import Any

_HOMES = {
    "InferenceSession": "session",
    "IOBinding": "binding",
    "OrtValue": "values",
    "SessionOptions": "options",
    "RunOptions": "options",
    "GraphOptimizationLevel": "options",
    "ExecutionMode": "options",
    "ExecutionOrder": "options",
    "NodeArg": "session",
    "ModelMetadata": "session",
    "get_available_providers": "real",
    "get_all_providers": "real",
    "get_device": "real",
    "set_default_logger_severity": "real",
    "set_default_logger_verbosity": "real",
    "disable_telemetry_events": "real",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.real").attribute(name)
