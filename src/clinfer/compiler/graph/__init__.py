"""Load an ONNX model, check it and simplify it. Nothing here knows of OpenCL."""

from clinfer.compiler.graph.function_operators import expand_function
from clinfer.compiler.graph.load import external_files, load_model
from clinfer.compiler.graph.value_types import value_info

__all__ = ["expand_function", "external_files", "load_model", "value_info"]
