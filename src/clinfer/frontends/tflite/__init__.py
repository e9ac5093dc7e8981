"""TensorFlow Lite models as ONNX graphs, read with the schema package alone."""

from clinfer.frontends.tflite.convert import convert

__all__ = ["convert"]
