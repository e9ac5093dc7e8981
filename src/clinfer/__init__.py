"""Run ONNX models on any OpenCL device. Importing this touches no driver."""

import importlib
from typing import TYPE_CHECKING, Any

from clinfer.collection import collection_paused
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.version import __version__ as __version__

if TYPE_CHECKING:
    from clinfer.compiler.user_kernels import register_kernel
    from clinfer.device.array import DeviceArray
    from clinfer.device.discovery import Device, devices
    from clinfer.engine.session import InferenceSession
    from clinfer.pytorch import from_torch
    from clinfer.tools.bundles import compile_bundle

__all__ = [
    "ClinferError",
    "ClinferWarning",
    "Device",
    "DeviceArray",
    "InferenceSession",
    "compile_bundle",
    "devices",
    "from_torch",
    "register_kernel",
]

_HOMES = {
    "Device": "device.discovery",
    "DeviceArray": "device.array",
    "InferenceSession": "engine.session",
    "compile_bundle": "tools.bundles",
    "devices": "device.discovery",
    "from_torch": "pytorch",
    "register_kernel": "compiler.user_kernels",
}


def __getattr__(name: str) -> Any:
    if name in ("assess", "backend", "generation", "ort", "serving", "vision"):
        return importlib.import_module(f"clinfer.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'clinfer' has no attribute {name!r}")
    with collection_paused():
        found = globals()[name] = getattr(importlib.import_module(f"clinfer.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
