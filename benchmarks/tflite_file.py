"""Write a QDQ MobileNet as TensorFlow Lite's converter lays out an int8 one, without TensorFlow.

Padding becomes SAME, as in Keras's MobileNets, so the outputs are not quite those of the ONNX file.
"""

from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper

Grid = list[np.ndarray]  # scales and zero points


class _Graph:
    def __init__(self) -> None:
        self.buffers = [schema.BufferT()]
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.codes: list[Any] = []

    def tensor(self, name: str, shape: Any, dtype: Any, grid: Grid | None = None, axis: int = 0) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name, list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if grid:
            stored = tensor.quantization = schema.QuantizationParametersT()
            stored.scale, stored.zeroPoint = (part.ravel().tolist() for part in grid)
            stored.quantizedDimension = axis
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, values: np.ndarray, grid: Grid | None = None, axis: int = 0) -> int:
        number = self.tensor(f"constant_{len(self.buffers)}", values.shape, values.dtype, grid, axis)
        self.tensors[number].buffer = len(self.buffers)
        self.buffers.append(schema.BufferT())
        self.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        return number

    def operator(self, name: str, inputs: list[int], output: int, options: str, **fields: int) -> None:
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.codes), inputs, [output]
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
        vars(operator.builtinOptions).update(fields)
        self.codes.append(code)
        self.operators.append(operator)

    def save(self, path: Path) -> None:
        """The first tensor is the input, and the last the output."""
        model, graph = schema.ModelT(), schema.SubGraphT()
        graph.tensors, graph.operators = self.tensors, self.operators
        graph.inputs, graph.outputs = [0], [len(self.tensors) - 1]
        model.version, model.subgraphs = 3, [graph]
        model.buffers, model.operatorCodes = self.buffers, self.codes
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())


def write_tflite(source: Path, path: Path) -> None:
    original, graph = onnx.load(source).graph, _Graph()
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in original.initializer}
    (port,) = original.input
    batch, colours, *sides = (size.dim_value for size in port.type.tensor_type.shape.dim)
    real: dict[str, Any] = {}  # the node that computes each value which is yet to be rounded
    rounded: dict[str, int] = {}
    stored: dict[str, list[np.ndarray]] = {}  # integers, scales and zero points
    for node in original.node:
        first, result = node.input[0] if node.input else "", node.output[0]
        if node.op_type == "DequantizeLinear" and first in arrays:
            stored[result] = [arrays[name] for name in node.input]
        elif node.op_type == "DequantizeLinear":
            rounded[result] = rounded[first]
        elif node.op_type == "QuantizeLinear":
            grid = [arrays[name] for name in node.input[1:]]
            if first == port.name:
                rounded[result] = graph.tensor(first, (batch, *sides, colours), np.int8, grid)
            else:
                rounded[result] = _layer(graph, real[first], rounded, stored, grid)
        else:  # the only reshape drops the axes that a mean has kept
            real[result] = real[first] if node.op_type in ("Reshape", "Flatten") and first in real else node
    last = rounded[original.output[0].name]
    logits = graph.tensor(original.output[0].name, graph.tensors[last].shape, np.float32)
    graph.operator("DEQUANTIZE", [last], logits, "Dequantize")
    graph.save(path)


def _layer(
    graph: _Graph, node: Any, rounded: dict[str, int], stored: dict[str, list[np.ndarray]], grid: Grid
) -> int:
    inputs = [rounded[name] for name in node.input if name in rounded]
    shape, fields = list(graph.tensors[inputs[0]].shape), {}
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type in ("Conv", "Gemm"):
        (weights, *weight_grid), (bias, *bias_grid) = (stored[name] for name in node.input[1:])
        shape[-1], axis, kind = len(weights), 0, ("FULLY_CONNECTED", "FullyConnected")
        if node.op_type == "Conv":
            stride = attributes["strides"][0]
            shape[1:3] = (-(-side // stride) for side in shape[1:3])
            fields = {"strideH": stride, "strideW": stride}
            if grid[1] == -128:  # the quantiser has left the activation to the range
                fields["fusedActivationFunction"] = schema.ActivationFunctionType.RELU6
            if attributes["group"] > 1:
                fields["depthMultiplier"] = 1
                weights, axis = weights.transpose(1, 2, 3, 0), 3
                kind = "DEPTHWISE_CONV_2D", "DepthwiseConv2D"
            else:
                weights, kind = weights.transpose(0, 2, 3, 1), ("CONV_2D", "Conv2D")
        inputs += [graph.constant(weights, weight_grid, axis), graph.constant(bias, bias_grid)]
    elif node.op_type in ("ReduceMean", "GlobalAveragePool"):
        inputs.append(graph.constant(np.array([1, 2], np.int32)))
        shape, kind = [shape[0], shape[-1]], ("MEAN", "Reducer")
    elif node.op_type == "Add":
        kind = "ADD", "Add"
    else:
        raise RuntimeError(f"A MobileNet has no {node.op_type}")
    result = graph.tensor(node.output[0], shape, np.int8, grid)
    graph.operator(kind[0], inputs, result, kind[1], **fields)
    return result
