"""Small models at awkward sizes, each of which exercises one kind of kernel."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import ml_dtypes
import numpy as np
import onnx
import onnx.parser

Kind = Literal["loops", "product", "attention", "chain"]


@dataclass(frozen=True)
class Case:
    """In ONNX's text form, with the output `y`. An input whose name is capitalised is a weight."""

    name: str
    kind: Kind
    inputs: str
    nodes: str
    sizes: tuple[Mapping[str, int], ...] = field(default=({},))  # the open sizes of each run

    def model(self, *, half: bool = False) -> onnx.ModelProto:
        """With `half` its input and output are float16, so that kernels read and write halves."""
        model = parse_model(self.inputs, self.nodes)
        if half:
            _store_in_half(model.graph)
        return model


def parse_model(inputs: str, nodes: str, outputs: str = "y") -> onnx.ModelProto:
    """Weights get random values, and each node takes the name of its result."""
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} case ({inputs}) => ({outputs}) {{ {nodes} }}")
    graph = model.graph
    for declared in [item for item in graph.input if item.name[0].isupper()]:
        values = _random(declared, {})
        # At this scale a product's results are about as large as its inputs.
        terms = values.shape[0] if values.ndim == 2 else math.prod(values.shape[1:])
        scaled = (values / math.sqrt(terms)).astype(values.dtype) if values.dtype.kind == "f" else values
        graph.initializer.append(onnx.numpy_helper.from_array(scaled, declared.name))
        graph.input.remove(declared)
    for node in graph.node:
        node.name = node.output[0]
    return model


def make_feeds(model: onnx.ModelProto, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    return {declared.name: _random(declared, sizes) for declared in model.graph.input}


def _random(declared: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> np.ndarray:
    tensor = declared.type.tensor_type
    shape = [sizes[size.dim_param] if size.dim_param else size.dim_value for size in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    random = np.random.default_rng([zlib.crc32(declared.name.encode()), *shape])
    if dtype.kind == "b":  # a mask, whose first row hides everything
        mask = np.asarray(random.random(shape) < 0.7)
        mask.reshape(-1)[: mask.shape[-1] if mask.ndim > 1 else 0] = False
        return mask
    if dtype.itemsize == 1 and "int" in dtype.name:
        limits = ml_dtypes.iinfo(dtype)
        return random.integers(int(limits.min), int(limits.max) + 1, shape).astype(dtype)
    return (random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 7, shape)).astype(
        dtype
    )


def _store_in_half(graph: onnx.GraphProto) -> None:
    single, half = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    for declared in graph.input:
        if declared.type.tensor_type.elem_type == single:
            name, declared.name = declared.name, f"{declared.name}_half"
            declared.type.tensor_type.elem_type = half
            graph.node.insert(0, onnx.helper.make_node("Cast", [declared.name], [name], to=single))
    graph.node.append(onnx.helper.make_node("Cast", ["y"], ["y_half"], to=half))
    graph.output[0].name = "y_half"


def _attention(
    scale: float, masking: str = "masked = Identity(scores)", after: str = "Identity(shares)"
) -> str:
    return f"""
        turned = Transpose<perm = [0, 1, 3, 2]>(k)
        dots = MatMul(q, turned)
        scale = Constant<value_float = {scale}>()
        scores = Mul(dots, scale)
        {masking}
        shares = Softmax(masked)
        weights = {after}
        y = MatMul(weights, v)"""


def _channels_last(operation: str) -> str:
    """As between two convolutions."""
    return f"planes = Transpose<perm = [0, 3, 1, 2]>(x) a = {operation} y = Transpose<perm = [0, 2, 3, 1]>(a)"


_LOWEST_MASK = """
    zero = Constant<value_float = 0.0>() lowest = Constant<value_float = -3.4e38>()
    bias = Where(mask, zero, lowest) masked = Add(scores, bias)"""
_INFINITE_MASK = """
    zero = Constant<value_float = 0.0>() never = Constant<value_float = -inf>()
    masked = Where(mask, scores, never)"""
_NAN_TO_ZERO = "Identity(shares) lost = IsNaN(weights) kept = Where(lost, zero, weights)"
_SCALED_SUMS = "real = Cast<to = 1>(sums) step = Constant<value_float = 1e-5>() y = Mul(real, step)"

CASES = (
    Case(
        "elementwise",
        "loops",
        "float[3, 37, 24] x, float[37, 1] shift, float[24] Scale",
        "a = Mul(x, Scale) b = Add(a, shift) c = Gelu(b) d = Tanh(x) y = Sub(c, d)",
    ),
    Case(
        "open transposition",
        "loops",
        "float[n, m] x, float[m, n] z",
        "a = Transpose(x) b = Sigmoid(a) y = Add(b, z)",
        ({"n": 1, "m": 1}, {"n": 35, "m": 67}),
    ),
    Case(
        "lookup",
        "loops",
        "int64[2, 19] ids, float[7, 40] Table, float[19, 40] x",
        "a = Gather(Table, ids) y = Add(a, x)",
    ),
    Case(
        "layer norm",
        "loops",
        "float[n, 200] x, float[200] Scale, float[200] Bias",
        "y = LayerNormalization(x, Scale, Bias)",
        ({"n": 1}, {"n": 13}),
    ),
    Case("open softmax", "loops", "float[5, n] x", "y = Softmax(x)", ({"n": 1}, {"n": 37}, {"n": 1031})),
    Case(
        "sum down columns",
        "loops",
        "float[2, 131, 20] x",
        "axes = Constant<value_ints = [1]>() y = ReduceSum(x, axes)",
    ),
    Case(
        "depthwise convolution",
        "loops",
        "float[1, 24, 9, n] x, float[24, 1, 3, 3] Filters, float[24] Bias",
        "a = Conv<group = 24, pads = [1, 1, 1, 1]>(x, Filters, Bias) y = HardSwish(a)",
        ({"n": 2}, {"n": 11}),
    ),
    Case(
        "depthwise convolution, channels last",
        "loops",
        "float[2, 6, 29, 20] x, float[20, 1, 5, 5] Filters",
        _channels_last("Conv<group = 20, pads = [2, 2, 2, 2]>(planes, Filters)"),
    ),
    Case(
        "open pooling, channels last",
        "loops",
        "float[1, 7, n, 24] x",
        _channels_last("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(planes)"),
        ({"n": 1}, {"n": 27}),
    ),
    Case(
        "max pooling",
        "loops",
        "float[2, 8, 15, 7] x",
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
    ),
    Case(
        "odd product",
        "product",
        "float[37, 67] x, float[67, 51] Weights, float[51] Bias",
        "a = Gemm(x, Weights, Bias) y = Relu(a)",
    ),
    Case(
        "deep product",
        "product",
        "float[35, 1160] x, float[1160, 136] Weights, float[35, 136] rest",
        "a = MatMul(x, Weights) y = Add(a, rest)",
    ),
    Case(
        "whole tiles",
        "product",
        "float[256, 384] x, float[384, 256] Weights",
        "a = MatMul(x, Weights) y = Gelu(a)",
    ),
    Case(
        "shallow product",
        "product",
        "float[1000, 24] x, float[24, 192] Weights, float[1000, 192] rest",
        "a = MatMul(x, Weights) b = Add(a, rest) y = Relu(b)",
    ),
    Case(
        "product after a ReLU",
        "product",
        "float[101, 1120] x, float[1120, 250] Weights",
        "a = Relu(x) y = MatMul(a, Weights)",
    ),
    Case(
        "open rows",
        "product",
        "float[n, m, 200] x, float[200, 296] Weights",
        "a = MatMul(x, Weights) y = Transpose<perm = [0, 2, 1]>(a)",
        ({"n": 1, "m": 1}, {"n": 3, "m": 91}),
    ),
    Case(
        "open batched product",
        "product",
        "float[3, n, k] x, float[3, k, m] z",
        "y = MatMul(x, z)",
        ({"n": 2, "k": 3, "m": 5}, {"n": 45, "k": 133, "m": 71}),
    ),
    Case(
        "strided stem",
        "product",
        "float[2, 3, 23, 19] x, float[20, 3, 7, 7] Filters, float[20] Bias",
        "y = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, Filters, Bias)",
    ),
    Case(
        "grouped dilated convolution",
        "product",
        "float[1, 30, 13, 11] x, float[27, 10, 3, 2] Filters",
        "y = Conv<group = 3, dilations = [2, 3], strides = [1, 2], pads = [2, 0, 1, 3]>(x, Filters)",
    ),
    Case(
        "open convolution",
        "product",
        "float[n, 64, h, w] x, float[64, 64, 3, 3] Filters, float[64] Bias",
        "a = Conv<pads = [1, 1, 1, 1]>(x, Filters, Bias) b = Add(a, x) y = Relu(b)",
        ({"n": 1, "h": 1, "w": 2}, {"n": 2, "h": 9, "w": 13}),
    ),
    Case(
        "convolution of images in strips",
        "product",
        "float[n, 128, 11, 24] x, float[72, 128, 3, 3] Filters, float[72] Bias",
        "y = Conv<pads = [1, 1, 1, 1]>(x, Filters, Bias)",
        ({"n": 1}, {"n": 3}),
    ),
    Case(
        "strided convolution, channels last",
        "product",
        "float[2, 13, 11, 48] x, float[80, 48, 3, 3] Filters, float[80] Bias",
        _channels_last("Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(planes, Filters, Bias)"),
    ),
    *(
        Case(
            f"attention with heads of {head}",
            "attention",
            f"float[1, 2, {rows}, {head}] q, float[1, 2, {keys}, {head}] k, float[1, 2, {keys}, {head}] v",
            _attention(head**-0.5),
        )
        for head, rows, keys in [(16, 50, 77), (30, 21, 40), (32, 64, 64), (80, 19, 35), (136, 70, 90)]
    ),
    Case(
        "depthwise convolution inside a product",
        "product",
        "float[2, 24, 19, 30] x, float[72, 24, 1, 1] Mixing, float[72, 1, 3, 3] Filters",
        "a = Conv(x, Mixing) b = Relu(a) y = Conv<group = 72, pads = [1, 1, 1, 1]>(b, Filters)",
    ),
    Case(
        "integer convolution",
        "product",
        "uint8[n, 48, 9, 7] x, int8[40, 48, 3, 3] Filters",
        f"sums = ConvInteger<pads = [1, 1, 1, 1]>(x, Filters) {_SCALED_SUMS}",
        ({"n": 1}, {"n": 3}),
    ),
    Case(
        "deep integer product",
        "product",
        "int8[21, 1170] x, uint8[1170, 75] Weights, int8[1] zero, uint8[75] Zeros",
        f"sums = MatMulInteger(x, Weights, zero, Zeros) {_SCALED_SUMS}",
    ),
    Case(
        "few rows of 4-bit weights",
        "product",
        "float[3, 1184] x, uint4[1184, 72] Codes, float[37, 72] Scales, uint4[37, 72] Zeros",
        "weights = DequantizeLinear<axis = 0, block_size = 32>(Codes, Scales, Zeros) y = MatMul(x, weights)",
    ),
    Case(
        "8-bit weights",
        "product",
        "float[n, 200] x, int8[136, 200] Codes, float[136, 13] Scales",
        "weights = DequantizeLinear<block_size = 16>(Codes, Scales) y = Gemm<transB = 1>(x, weights)",
        ({"n": 1}, {"n": 75}),
    ),
    Case(
        "a norm and a product of few rows",
        "product",
        "float[3, 264] x, float[264] Scale, float[264, 280] Weights",
        "a = LayerNormalization(x, Scale) y = MatMul(a, Weights)",
    ),
    Case(
        "few queries",
        "attention",
        "float[n, 2, 7, 48] q, float[n, 2, 64, 48] k, float[n, 2, 64, 32] v, bool[n, 1, 1, 64] mask",
        _attention(0.14, _LOWEST_MASK),
        ({"n": 1}, {"n": 3}),
    ),
    Case(
        "attention with many heads",
        "attention",
        "float[36, 8, 70, 64] q, float[36, 8, 19, 64] k, float[36, 8, 19, 64] v",
        _attention(0.125),
    ),
    Case(
        "odd attention",
        "attention",
        "float[1, 3, 37, 20] q, float[1, 3, 45, 20] k, float[1, 3, 45, 12] v",
        _attention(0.22),
    ),
    Case(
        "open attention, with one sequence all padding",
        "attention",
        "float[b, 2, n, 64] q, float[b, 2, n, 64] k, float[b, 2, n, 64] v, bool[b, 1, 1, n] mask",
        _attention(0.125, _LOWEST_MASK),
        ({"b": 1, "n": 1}, {"b": 2, "n": 139}),
    ),
    Case(
        "attention with a row that sees no key",
        "attention",
        "float[2, 2, 21, 40] q, float[2, 2, 70, 40] k, float[2, 2, 70, 24] v, bool[21, 70] mask",
        _attention(0.16, _INFINITE_MASK, _NAN_TO_ZERO).replace("MatMul(weights", "MatMul(kept"),
    ),
    Case(
        "causal attention",
        "attention",
        "float[1, 2, 83, 32] q, float[1, 2, 83, 32] k, float[1, 2, 83, 32] v, bool[83, 83] some",
        _attention(0.18, "mask = Trilu<upper = 0>(some)" + _LOWEST_MASK),
    ),
    Case(
        "short layers in a row",
        "chain",
        # So many side by side that a large GPU's tracks each take several work-groups.
        ", ".join(f"float[370, 64] x{n}" for n in range(6))
        + ", float[64, 64] First, float[64, 64] Second, float[64] Scale",
        " ".join(
            f"a{n} = MatMul(x{n}, First) b{n} = LayerNormalization(a{n}, Scale) c{n} = MatMul(b{n}, Second)"
            for n in range(6)
        )
        + " all = Concat<axis = 0>(c0, c1, c2, c3, c4, c5) y = Softmax(all)",
    ),
)

# Those that are most like a network's layers, and go first.
TYPICAL = (
    "layer norm",
    "depthwise convolution, channels last",
    "whole tiles",
    "open convolution",
    "convolution of images in strips",
    "open attention, with one sequence all padding",
    "integer convolution",
)
