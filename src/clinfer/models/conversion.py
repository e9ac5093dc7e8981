"""Every kind of model file, as ONNX."""

from clinfer.models.sources import ModelSource, is_tflite
from clinfer.models.tflite import convert


def as_onnx(source: ModelSource) -> ModelSource:
    if is_tflite(source):
        return ModelSource(source.label, data=convert(source.read(), source.label).SerializeToString())
    return source
