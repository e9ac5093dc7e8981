"""Quantise a float ONNX file as users do."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.catalog import Feeds

_MICROSOFT = helper.make_opsetid("com.microsoft", 1)
_DIGITS_DEVIATION = 4.8  # of -8 to 7, times scales from 0.5 to 1.5


def statically(source: Path, path: Path, batches: Iterable[Feeds], *, as_operators: bool) -> None:
    """Weights by channel. QDQ pairs get signed activations, and QLinear operators unsigned ones."""
    from onnxruntime import quantization

    remaining = iter(batches)

    class Batches(quantization.CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(remaining, None)

    quantization.quantize_static(
        _private_copy(source, path),
        path,
        Batches(),
        quantization.QuantFormat.QOperator if as_operators else quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8 if as_operators else quantization.QuantType.QInt8,
    )


def dynamically(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(_private_copy(source, path), path, per_channel=True)


def _private_copy(source: Path, path: Path) -> Path:
    """The quantiser writes beside its input, where others may be at work on the same model."""
    model = onnx.load(source)
    del model.graph.value_info[:]  # it transposes weights, and then trips over their declared shapes
    onnx.save(model, path)
    return path


def to_four_bits(source: Path, path: Path, block: int = 32) -> None:
    """Each product with a matrix of weights becomes a symmetric `MatMulNBits`, rounded to nearest."""
    model = onnx.load(source)
    graph = model.graph
    matrices = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in matrices]
    if not products:
        raise RuntimeError(f"{source.name} has no product with stored weights")
    for node in products:
        weights = numpy_helper.to_array(matrices[node.input[1]])
        blocks = weights.T.reshape(weights.shape[1], -1, block)
        peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2)
        scales = np.where(peaks == 0, 1, peaks / -8)
        digits = np.clip(np.rint(blocks / scales) + 8, 0, 15).astype(np.uint8)
        packed = digits[..., ::2] | digits[..., 1::2] << 4
        replacement, constants = four_bit_product(node.input[0], node.output[0], packed, scales)
        node.CopyFrom(replacement)
        graph.initializer.extend(constants)
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    model.opset_import.append(_MICROSOFT)
    onnx.save(model, path)


def four_bit_product(
    left: str, result: str, packed: np.ndarray, scales: np.ndarray
) -> tuple[onnx.NodeProto, list[onnx.TensorProto]]:
    columns, blocks, block_bytes = packed.shape
    constants = [
        numpy_helper.from_array(packed, f"{result}.weights"),
        numpy_helper.from_array(scales.ravel(), f"{result}.scales"),
    ]
    node = helper.make_node(
        "MatMulNBits",
        [left, *(constant.name for constant in constants)],
        [result],
        f"{result}.product",
        domain=_MICROSOFT.domain,
        K=2 * blocks * block_bytes,
        N=columns,
        bits=4,
        block_size=2 * block_bytes,
    )
    return node, constants


def write_products(path: Path, size: int, *, four_bits: bool, count: int = 8, block: int = 128) -> None:
    """Square float16 products in a row, with random weights that keep the values near 1."""
    random = np.random.default_rng(1)
    names = ["x", *(f"rows{index}" for index in range(1, count)), "y"]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, ["rows", size])] for name in "xy"]
    model = helper.make_model(
        helper.make_graph([], "products", *ends),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 17), _MICROSOFT],
    )
    for left, result in itertools.pairwise(names):
        if four_bits:
            packed = np.frombuffer(random.bytes(size * size // 2), np.uint8).reshape(size, -1, block // 2)
            # Digits average -0.5, which scales of one sign would add up to an overflow.
            scales = random.uniform(0.5, 1.5, packed.shape[:2]) * random.choice([-1, 1], packed.shape[:2])
            scales = (scales / (_DIGITS_DEVIATION * size**0.5)).astype(np.float16)
            node, constants = four_bit_product(left, result, packed, scales)
        else:
            levels = (np.linspace(-1, 1, 256) * (3 / size) ** 0.5).astype(np.float16)
            weights = levels[np.frombuffer(random.bytes(size * size), np.uint8)].reshape(size, size)
            constants = [numpy_helper.from_array(weights, f"{result}.weights")]
            node = helper.make_node("MatMul", [left, constants[0].name], [result])
        model.graph.node.append(node)
        model.graph.initializer.extend(constants)
    onnx.save(model, path, save_as_external_data=True, location=path.name + ".data")
