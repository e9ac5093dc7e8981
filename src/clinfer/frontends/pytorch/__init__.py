"""PyTorch modules, through PyTorch's own ONNX exporter. Importing this needs PyTorch."""

from clinfer.errors import import_extra

import_extra("torch", "torch")
import_extra("onnxscript", "torch")

from clinfer.frontends.pytorch.backend import compile_graph  # noqa: E402
from clinfer.frontends.pytorch.session import TorchSession, from_torch  # noqa: E402

__all__ = ["TorchSession", "compile_graph", "from_torch"]
