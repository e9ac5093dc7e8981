"""TensorFlow Lite models as ONNX graphs, read with the schema package alone."""

from clinfer.models.tflite.convert import convert

__all__ = ["convert"]
