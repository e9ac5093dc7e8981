"""Load an ONNX model, check it and simplify it. Nothing here knows of OpenCL."""

from clinfer.compiler.graph.function_operators import expand_function
from clinfer.compiler.graph.load import load_model

__all__ = ["expand_function", "load_model"]
