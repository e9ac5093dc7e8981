"""Writes small TensorFlow Lite models with LiteRT's own schema, and runs them on LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Network:
    """Tensors are numbers. A result's shape is found by LiteRT, which only needs to be told its type."""

    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.feeds = {}

    def input(self, values, grid=None):
        number = self.tensor(values.shape, values.dtype, grid)
        self.graph.inputs.append(number)
        self.feeds[f"t{number}"] = values
        return number

    def constant(self, values, grid=None):
        values = values if isinstance(values, np.ndarray) else np.array(values, np.int32)
        number = self.tensor(values.shape, values.dtype, grid)
        self.graph.tensors[number].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        return number

    def tensor(self, shape, dtype, grid=None):
        """`grid` is a scale and a zero point, or a scale for each channel and their axis."""
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if grid:
            stored = tensor.quantization = schema.QuantizationParametersT()
            if np.ndim(grid[0]):
                stored.scale, stored.quantizedDimension = list(grid[0]), grid[1]
                stored.zeroPoint = [0] * len(grid[0])
            else:
                stored.scale, stored.zeroPoint = [grid[0]], [grid[1]]
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add(self, name, *inputs, options="", dtype=np.float32, grid=None, outputs=1, run=True, **fields):
        """An input that is a list or an array becomes a constant. A name in mixed case is a custom one."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name if name.isupper() else "CUSTOM")
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if name == "BROADCAST_TO" else 1  # it has no first version
        code.customCode = None if name.isupper() else name
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [each if type(each) is int else self.constant(each) for each in inputs]
        types = dtype if isinstance(dtype, tuple) else [dtype] * outputs
        operator.outputs = self.graph.outputs = [self.tensor((), each, grid) for each in types]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            assert fields.keys() <= vars(operator.builtinOptions).keys()
            vars(operator.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        for number, result in zip(operator.outputs, self.on_litert() if run else (), strict=False):
            self.graph.tensors[number].shape = list(result.shape)
        return operator.outputs[0]

    def data(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def on_litert(self, feeds=None):
        interpreter = Interpreter(
            model_content=self.data(),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        given = list(zip(self.graph.inputs, (feeds or self.feeds).values(), strict=True))
        for number, values in given:
            interpreter.resize_tensor_input(number, values.shape)
        interpreter.allocate_tensors()
        for number, values in given:
            interpreter.set_tensor(number, values)
        interpreter.invoke()
        return [interpreter.get_tensor(number) for number in self.graph.outputs]
