"""Load, check and simplify ONNX."""
