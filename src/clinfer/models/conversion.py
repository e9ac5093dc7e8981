"""Every kind of model file, as ONNX."""

from clinfer.models.sources import ModelSource, is_tflite


def as_onnx(source: ModelSource) -> ModelSource:
    if is_tflite(source):
        from clinfer.models.tflite import convert  # most starts have no use for it

        return ModelSource(source.label, data=convert(source.read(), source.label).SerializeToString())
    return source
