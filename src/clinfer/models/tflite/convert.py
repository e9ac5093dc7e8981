"""Converts a model, operator by operator.

A quantised operator becomes one on real numbers, between DequantizeLinear and QuantizeLinear.
"""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from clinfer.errors import ClinferError, UnsupportedError
from clinfer.models.tflite import arithmetic, detection, shapes, windows  # noqa: F401  (they register)
from clinfer.models.tflite.attachments import read_attachments
from clinfer.models.tflite.builder import RULES, Builder, Value
from clinfer.models.tflite.reader import READING_ERRORS, Model, Operator, Reader, Tensor

_OPSET, _IR_VERSION = 21, 10
_FUSED_ACTIVATIONS = ("", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")


def convert(data: bytes, label: str) -> onnx.ModelProto:
    try:
        reader = Reader(data)
        if missing := sorted(reader.operator_names() - RULES.keys()):
            raise UnsupportedError(f"it uses operators that clinfer lacks: {', '.join(missing)}")
        return _convert(reader.model(), read_attachments(data))
    except UnsupportedError as error:
        raise UnsupportedError(
            f"The TensorFlow Lite model '{label}' can't run: {error}. Export the model to ONNX instead."
        ) from None
    except (*READING_ERRORS, ZeroDivisionError, AssertionError) as error:
        raise ClinferError(
            f"'{label}' is not a valid TensorFlow Lite model ({str(error)[:200]}). "
            "Download or export it again."
        ) from error


def _convert(model: Model, metadata: dict[str, str]) -> onnx.ModelProto:
    names: list[str] = []
    for tensor in (*model.inputs, *model.outputs):  # ONNX needs ports' names to differ, and TFLite doesn't
        names.append(tensor.name if tensor.name not in names else f"{tensor.name}_{len(names)}")
    inputs = list(zip(model.inputs, names, strict=False))
    outputs = list(zip(model.outputs, names[len(inputs) :], strict=True))
    graph = Builder(set(names))
    for tensor, name in inputs:
        if tensor.scale is None:
            graph.bind(tensor, Value(graph.cast(name, tensor.dtype)))
        else:
            graph.bind(tensor, Value(graph.node("DequantizeLinear", name, *_grid(tensor))))
    for index, operator in enumerate(model.operators):
        graph.label = f"{operator.name}_{index}"
        _add_operator(graph, operator)
    graph.label = "output"
    for tensor, name in outputs:
        if tensor.scale is None:
            graph.node(
                "Cast", graph.read(tensor), output=name, to=helper.np_dtype_to_tensor_dtype(tensor.dtype)
            )
        else:
            graph.node("QuantizeLinear", graph.read(tensor), *_grid(tensor), output=name)
    taken = [_port(tensor, name, is_input=True) for tensor, name in inputs]
    given = [_port(tensor, name, is_input=False) for tensor, name in outputs]
    converted = helper.make_model(
        helper.make_graph(graph.nodes, "tflite", taken, given, graph.initializers),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="TensorFlow Lite",
    )
    for tensor, name in inputs + outputs:
        if tensor.scale is not None:
            for key, number in zip(("scale", "zero_point"), _grid(tensor), strict=True):
                metadata[f"{name}.{key}"] = repr(number.item())
    helper.set_model_props(converted, metadata)
    return converted


def _add_operator(graph: Builder, operator: Operator) -> None:
    source = operator.inputs[0] and graph.as_stored(operator.inputs[0])
    if operator.name in ("DEQUANTIZE", "DENSIFY") and source and source.stored is not None:
        if operator.name == "DEQUANTIZE" and source.scale is None:
            source = replace(source, stored=source.stored.astype(operator.outputs[0].dtype))
        graph.bind(operator.outputs[0], source)
        return
    results = RULES[operator.name](graph, operator, *operator.inputs)
    activation = _FUSED_ACTIVATIONS[operator.option("FusedActivationFunction")]
    values = [results] if isinstance(results, Value) else results
    for tensor, value in zip(operator.outputs, values, strict=True):
        if activation and not _range_implies(activation, tensor):
            value = arithmetic.activate(graph, operator, activation, value)
        if tensor.scale is not None:
            rounded = graph.node("QuantizeLinear", value.name, *_grid(tensor))
            value = Value(graph.node("DequantizeLinear", rounded, *_grid(tensor)), value.channels_first)
        graph.bind(tensor, value)


def _range_implies(activation: str, result: Tensor) -> bool:
    """Whether rounding to the result's grid saturates wherever the activation would clip."""
    ends = (0, np.inf) if activation == "RELU" else arithmetic.CLIPS.get(activation)
    if ends is None or result.scale is None:
        return False
    (scale, zero_point), limits = _grid(result), np.iinfo(result.dtype)
    low, high = np.rint(np.array(ends, np.float32) / scale) + zero_point
    return bool(low <= limits.min and high >= limits.max)


def _grid(tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    assert tensor.scale is not None and tensor.zero_point is not None
    if tensor.scale.size > 1 or tensor.dtype.itemsize > 2:
        raise UnsupportedError(f"the activation '{tensor.name}' is quantised by channel, or to over 16 bits")
    return np.array(tensor.scale[0], np.float32), np.array(tensor.zero_point[0], tensor.dtype)


def _port(tensor: Tensor, name: str, is_input: bool) -> onnx.ValueInfoProto:
    sizes = [
        f"{name}_axis{axis}" if size is None and is_input else size for axis, size in enumerate(tensor.shape)
    ]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), sizes)
