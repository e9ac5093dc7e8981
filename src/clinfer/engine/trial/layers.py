"""The typical layers of the trial, with numpy's results. Each is one kernel, laid out as inside a network."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser

from clinfer.engine.trial.terms import IN_BYTES
from clinfer.models.sources import ModelSource, resolve_source

SIDE, CHANNELS = 20, 128  # of the convolution
TOKENS, WIDTH, HEAD = 128, 384, 64  # of the transformer


@dataclass(frozen=True)
class Example:
    source: ModelSource
    given: np.ndarray  # the one input, `x`
    expected: np.ndarray
    flops: int


_Made = tuple[str, np.ndarray, np.ndarray | None, np.ndarray, int]  # nodes, x, weights, y, terms in each of y


def _normal(*shape: int, terms: int = 1) -> np.ndarray:
    """Values that are halves already, so that an error is the arithmetic's alone."""
    values = np.random.default_rng(shape).standard_normal(shape, np.float32) / terms**0.5
    return values.astype(np.float16).astype(np.float32)


def _convolution(batch: int) -> _Made:
    x = _normal(batch, SIDE, SIDE, CHANNELS)
    filters = _normal(CHANNELS, CHANNELS, 3, 3, terms=9 * CHANNELS)
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    nodes = """
        planes = Transpose<perm = [0, 3, 1, 2]>(x) sums = Conv<pads = [1, 1, 1, 1]>(planes, weights)
        kept = Relu(sums) y = Transpose<perm = [0, 2, 3, 1]>(kept)"""
    return nodes, x, filters, np.tensordot(windows, filters, ((3, 4, 5), (1, 2, 3))).clip(0), 9 * CHANNELS


def _product(batch: int) -> _Made:
    x, weights = _normal(batch * TOKENS, WIDTH), _normal(WIDTH, 2 * WIDTH, terms=WIDTH)
    return "y = MatMul(x, weights)", x, weights, x @ weights, WIDTH


def _attention(batch: int) -> _Made:
    x = _normal(batch, 4, 2 * TOKENS, HEAD, terms=8)
    shares = np.exp(x @ x.swapaxes(2, 3))
    nodes = """
        keys = Transpose<perm = [0, 1, 3, 2]>(x) scores = MatMul(x, keys)
        shares = Softmax(scores) y = MatMul(shares, x)"""
    return nodes, x, None, shares / shares.sum(3, keepdims=True) @ x, 4 * TOKENS


def _product_of_bytes(batch: int) -> _Made:
    random = np.random.default_rng(batch)
    x = random.integers(0, 256, (batch * TOKENS, WIDTH), np.uint8)
    weights = random.integers(-128, 128, (WIDTH, 2 * WIDTH), np.int8)
    return "y = MatMulInteger(x, weights)", x, weights, x.astype(np.float64) @ weights, WIDTH


_MAKERS = {
    "convolution": _convolution,
    "product": _product,
    "attention": _attention,
    IN_BYTES: _product_of_bytes,
}


@functools.cache
def example(name: str, precision: str, batch: int) -> Example:
    nodes, x, weights, y, terms = _MAKERS[name](batch)
    if precision == "fp16":
        x, weights = x.astype(np.float16), None if weights is None else weights.astype(np.float16)
    element = x.dtype.name.removesuffix("32")
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> layer ({element}{[*x.shape]} x) => (y) {{ {nodes} }}'
    )
    if weights is not None:
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    return Example(resolve_source(model), x, y, 2 * y.size * terms)
