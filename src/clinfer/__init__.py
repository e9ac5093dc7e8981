"""Run ONNX models on any OpenCL device."""

from clinfer.errors import ClinferError, ClinferWarning

__version__ = "0.1.0"
__all__ = ["ClinferError", "ClinferWarning"]
