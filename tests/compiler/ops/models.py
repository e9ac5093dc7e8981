"""Small models for tests, and three ways to run them: ONNX Runtime, numpy over the primitives, a device."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime

import clinfer
from benchmarks.conformance import assert_same, open_all_sizes
from clinfer.assess.selftest.checks import TOLERANCES
from clinfer.compiler.graph import load_model
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.tensor import Attention, Contract, in_order
from clinfer.compiler.ops import InputSpec, lower_model
from clinfer.models.sources import resolve_source

MICROSOFT = "com.microsoft"


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([7, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([7, *shape]).integers(low, high, shape).astype(dtype)


def floats(*numbers):
    return np.array(numbers, np.float32)


@dataclass(frozen=True)
class Fixed:
    """An array that is stored in the model. Lists and numbers are stored too, and other arrays are inputs."""

    array: np.ndarray


@dataclass
class Graph:
    opset: int = 21
    prefix: str = ""
    nodes: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    feeds: dict = field(default_factory=dict)

    def input(self, array, shape=None):
        """`shape` may name open sizes."""
        name = f"{self.prefix}in{len(self.inputs)}"
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(
            onnx.helper.make_tensor_value_info(name, code, array.shape if shape is None else shape)
        )
        self.feeds[name] = array
        return name

    def _name_of(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, np.ndarray):
            return self.input(operand)
        array = operand.array if isinstance(operand, Fixed) else np.asarray(operand)
        array = (
            array.astype(np.float32)
            if array.dtype == np.float64 and not isinstance(operand, Fixed)
            else array
        )
        self.weights.append(onnx.numpy_helper.from_array(array, f"{self.prefix}weight{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, op, *operands, outputs=1, domain="", **attributes):
        name = f"{self.prefix}{op}_{len(self.nodes)}"
        results = [f"{name}:{number}" for number in range(outputs)]
        inputs = [self._name_of(operand) for operand in operands]
        self.nodes.append(onnx.helper.make_node(op, inputs, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def graph(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) if isinstance(name, str) else name for name in outputs]
        return onnx.helper.make_graph(self.nodes, self.prefix or "test", self.inputs, results, self.weights)

    def model(self, *outputs):
        """By default its outputs are the last node's."""
        domains = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        opsets = [onnx.helper.make_opsetid(*item) for item in domains.items()]
        graph = self.graph(*(outputs or self.nodes[-1].output))
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def single(op, *operands, opset=21, **attributes):
    graph = Graph(opset)
    graph.add(op, *operands, **attributes)
    return graph


def open_onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def on_onnx_runtime(model, feeds):
    return open_onnx_runtime(model).run(None, feeds)


def lowered(model, *, fallback=False):
    loaded = load_model(resolve_source(model))
    specs = [
        InputSpec(
            value.name, onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), value.shape
        )
        for value in loaded.graph.inputs
    ]
    return lower_model(loaded, specs, fallback=fallback)


class HalfResults(list):
    """Outputs of a graph whose products may have run in half precision."""


@dataclass(frozen=True)
class Engine:
    device: clinfer.Device
    opens_sizes: bool
    precision: str

    def run(self, graph):
        model = graph.model()
        if self.opens_sizes:
            open_all_sizes(model.graph)
        session = clinfer.InferenceSession(
            model, device=self.device, precision=self.precision, fallback="error"
        )
        results = session.run(None, graph.feeds)
        return HalfResults(results) if self.precision == "fp16" and _has_products(graph) else results


def _has_products(graph):
    tensors = in_order(lowered(graph.model()).outputs)
    return any(isinstance(tensor.definition, Contract | Attention) for tensor in tensors)


def run(graph, device=None, **options):
    """On a device or an `Engine`, or without one by numpy over the primitives, which builds no kernel."""
    if isinstance(device, Engine):
        return device.run(graph)
    if device is not None:
        session = clinfer.InferenceSession(graph.model(), device=device, **{"fallback": "error"} | options)
        return session.run(None, graph.feeds)
    program = lowered(graph.model())
    given = dict(zip(program.inputs, graph.feeds.values(), strict=True))
    return [evaluate(output, given) for output in program.outputs]


def assert_all_same(actual, expected, tolerance=1e-5):
    """Floats among `HalfResults` are held to the self-test's bound for fp16. Integers must be equal."""
    for ours, theirs in zip(actual, expected, strict=True):
        rounding = TOLERANCES["fp16"] * abs(theirs).max(initial=0) if isinstance(actual, HalfResults) else 0
        assert_same(ours, theirs, tolerance, max(tolerance, rounding))


def assert_like_onnx_runtime(graph, device=None, tolerance=1e-5):
    assert_all_same(run(graph, device), on_onnx_runtime(graph.model(), graph.feeds), tolerance)


def assert_like_onnx_runtime_with_one_plan(model, all_feeds, device, tolerance=1e-5):
    session = clinfer.InferenceSession(model, device=device, fallback="error")
    built = []
    for feeds in all_feeds:
        assert_all_same(session.run(None, feeds), on_onnx_runtime(model, feeds), tolerance)
        built.append(session.stats.kernels_built)
    assert built[0] == built[-1]
    return session
