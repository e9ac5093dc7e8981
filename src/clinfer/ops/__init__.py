"""ONNX operators, each written once in terms of the primitives."""
