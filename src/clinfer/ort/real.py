"""The real onnxruntime, where it is installed, and the functions that stand in for its own."""

import contextlib
import importlib
from types import ModuleType
from typing import Any

from clinfer.errors import ClinferError

PROVIDER = "OpenCLExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
_IMITATED_VERSION = "1.20.0"  # what programs that compare versions see where there is no real one


_classes: ModuleType | None = None
with contextlib.suppress(ImportError):
    # Under the launcher the package's own names lead back to us. This module's never do.
    _classes = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
IS_INSTALLED = _classes is not None


def attribute(name: str) -> Any:
    if IS_INSTALLED:
        return getattr(importlib.import_module("onnxruntime"), name)
    if name == "__version__":
        return _IMITATED_VERSION
    raise AttributeError(f"clinfer.ort has no {name!r}, and onnxruntime is not installed to provide it.")


def original(name: str, purpose: str = "This") -> Any:
    """One of the real classes that clinfer.ort replaces."""
    if _classes is None:
        raise ClinferError(f"{purpose} needs the real ONNX Runtime. Install it with: pip install onnxruntime")
    return getattr(_classes, name, None) or getattr(_classes.C, name)


_THEIR_ERRORS: Any = (original("InvalidArgument"),) if IS_INSTALLED else ()


class RunError(ClinferError, ValueError, *_THEIR_ERRORS):  # type: ignore[misc]
    """Also of the types that programs catch to answer a bad request."""


def get_available_providers() -> list[str]:
    return [PROVIDER, *(attribute("get_available_providers")() if IS_INSTALLED else [CPU_PROVIDER])]


def get_all_providers() -> list[str]:
    return [PROVIDER, *(attribute("get_all_providers")() if IS_INSTALLED else [CPU_PROVIDER])]


def get_device() -> str:
    """Programs read "GPU" as "CUDA is here", so OpenCL doesn't change the answer."""
    return attribute("get_device")() if IS_INSTALLED else "CPU"


def set_default_logger_severity(level: int) -> None:
    _pass_on("set_default_logger_severity", level)


def set_default_logger_verbosity(level: int) -> None:
    _pass_on("set_default_logger_verbosity", level)


def disable_telemetry_events() -> None:
    _pass_on("disable_telemetry_events")


def _pass_on(name: str, *arguments: Any) -> None:
    if IS_INSTALLED:
        attribute(name)(*arguments)
