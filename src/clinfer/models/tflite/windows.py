"""Convolutions, pooling and resampling: the operators that take images channels-first."""

import math
import struct
from typing import Any

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.models.tflite.builder import Builder, Value, converts, ints
from clinfer.models.tflite.reader import Operator, Tensor

_PADDINGS = ("SAME_UPPER", "VALID")


def _by_axis(operator: Operator, pattern: str, axes: str = "HW") -> list[int]:
    return [operator.option(pattern.format(axis), 1) for axis in axes]


@converts("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(
    graph: Builder, operator: Operator, image: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Value:
    is_depthwise = operator.name == "DEPTHWISE_CONV_2D"
    group_channels = 1 if is_depthwise else weights.shape[3]
    if image.shape[3] is None or not group_channels:
        raise UnsupportedError(f"{graph.label} has an open number of channels")
    result = graph.node(
        "Conv",
        graph.read(image, True),
        graph.permuted(weights, (3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2)),
        *([graph.read(bias)] if bias else []),
        group=image.shape[3] // group_channels,
        strides=_by_axis(operator, "Stride{}"),
        dilations=_by_axis(operator, "Dilation{}Factor"),
        auto_pad=_PADDINGS[operator.option("Padding")],
    )
    return Value(result, True)


@converts("CONV_3D")
def convolution_3d(
    graph: Builder, operator: Operator, clip: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Value:
    result = graph.node(
        "Conv",
        graph.permuted(clip, (0, 4, 1, 2, 3)),
        graph.permuted(weights, (4, 3, 0, 1, 2)),
        *([graph.read(bias)] if bias else []),
        strides=_by_axis(operator, "Stride{}", "DHW"),
        dilations=_by_axis(operator, "Dilation{}Factor", "DHW"),
        auto_pad=_PADDINGS[operator.option("Padding")],
    )
    return Value(graph.node("Transpose", result, perm=(0, 2, 3, 4, 1)))


@converts("TRANSPOSE_CONV")
def transposed_convolution(
    graph: Builder,
    operator: Operator,
    shape: Tensor,
    weights: Tensor,
    image: Tensor,
    bias: Tensor | None = None,
) -> Value:
    known = graph.known(shape)
    wanted = operator.outputs[0].shape if known is None else known.tolist()
    same = operator.option("Padding") == 0
    return _transposed(graph, image, weights, bias, _by_axis(operator, "Stride{}"), same, list(wanted[1:3]))


@converts("Convolution2DTransposeBias")
def mediapipe_transposed_convolution(
    graph: Builder, operator: Operator, image: Tensor, weights: Tensor, bias: Tensor
) -> Value:
    """MediaPipe's own operator, from before the built-in one had a bias. Its options are a C struct."""
    padding, stride_width, stride_height = struct.unpack_from("<3i", operator.custom_options)
    wanted = list(operator.outputs[0].shape[1:3])
    return _transposed(graph, image, weights, bias, [stride_height, stride_width], padding == 1, wanted)


def _transposed(
    graph: Builder,
    image: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: list[int],
    same: bool,
    wanted: list[int | None],
) -> Value:
    excesses = []  # of the full result over the wanted one
    for size, kernel, stride, out in zip(image.shape[1:3], weights.shape[1:3], strides, wanted, strict=True):
        assert kernel is not None
        if size is None or out is None:
            excesses.append(kernel - stride if same else min(kernel - stride, 0))
        else:
            excesses.append((size - 1) * stride + kernel - out)
    crops = [max(excess, 0) for excess in excesses]
    result = graph.node(
        "ConvTranspose",
        graph.read(image, True),
        graph.permuted(weights, (3, 0, 1, 2)),
        *([graph.read(bias)] if bias else []),
        strides=strides,
        pads=[crop // 2 for crop in crops] + [crop - crop // 2 for crop in crops],
        output_padding=[max(-excess, 0) for excess in excesses],
    )
    return Value(result, True)


@converts("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(graph: Builder, operator: Operator, image: Tensor) -> Value:
    pixels, of_squares = graph.read(image, True), operator.name == "L2_POOL_2D"
    result = graph.node(
        "MaxPool" if operator.name == "MAX_POOL_2D" else "AveragePool",
        graph.node("Mul", pixels, pixels) if of_squares else pixels,
        kernel_shape=[operator.option("FilterHeight"), operator.option("FilterWidth")],
        strides=_by_axis(operator, "Stride{}"),
        auto_pad=_PADDINGS[operator.option("Padding")],
    )
    return Value(graph.node("Sqrt", result) if of_squares else result, True)


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(graph: Builder, operator: Operator, image: Tensor, size: Tensor) -> Value:
    corners, centres = operator.option("AlignCorners"), operator.option("HalfPixelCenters")
    places = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    pixels = graph.read(image, True)
    sizes = graph.node("Concat", graph.node("Shape", pixels, end=2), graph.indices(size), axis=0)
    result = graph.node(
        "Resize",
        pixels,
        "",
        "",
        sizes,
        mode="linear" if operator.name == "RESIZE_BILINEAR" else "nearest",
        coordinate_transformation_mode=places,
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )
    return Value(result, True)


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def shuffle_blocks(graph: Builder, operator: Operator, image: Tensor) -> Value:
    kind = "DepthToSpace" if operator.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return Value(graph.node(kind, graph.read(image, True), blocksize=operator.option("BlockSize")), True)


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(graph: Builder, operator: Operator, image: Tensor, block: Tensor, edges: Tensor) -> Value:
    """Converters wrap a dilated convolution in this and its inverse."""
    steps = graph.constant(block).tolist()
    axes = range(1, len(steps) + 1)
    values = graph.node("Pad", graph.read(image), graph.margins(edges, range(len(steps))), "", ints(*axes))
    batch, *sides, rest = _sizes(graph, values, axes)
    sides = [graph.node("Div", side, ints(step)) for side, step in zip(sides, steps, strict=True)]
    pairs: list[Any] = [size for side, step in zip(sides, steps, strict=True) for size in (side, ints(step))]
    apart = _reshaped(graph, values, batch, *pairs, rest)
    order = [*(2 * axis for axis in axes), 0, *(2 * axis - 1 for axis in axes)]
    phases = graph.node("Transpose", apart, perm=[*order, *range(len(order), len(steps) + image.rank)])
    return Value(_reshaped(graph, phases, graph.node("Mul", batch, ints(math.prod(steps))), *sides, rest))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(graph: Builder, operator: Operator, image: Tensor, block: Tensor, edges: Tensor) -> Value:
    values, steps = graph.read(image), graph.constant(block).tolist()
    axes = range(1, len(steps) + 1)
    phases, *sides, rest = _sizes(graph, values, axes)
    batch = graph.node("Div", phases, ints(math.prod(steps)))
    apart = _reshaped(graph, values, ints(*steps), batch, *sides, rest)
    order = [len(steps), *(at for axis in axes for at in (len(steps) + axis, axis - 1))]
    woven = graph.node("Transpose", apart, perm=[*order, *range(len(order), len(steps) + image.rank)])
    whole = _reshaped(graph, woven, batch, graph.node("Mul", graph.joined(sides), ints(*steps)), rest)
    # A Slice would clamp its ends, and open sizes would become formulas too long to work with.
    crops = graph.node("Neg", graph.margins(edges, range(len(steps))))
    return Value(graph.node("Pad", whole, crops, "", ints(*axes)))


def _sizes(graph: Builder, values: str, axes: range) -> list[str]:
    """The batch's, each axis's, and those of the rest together."""
    leading = [graph.node("Shape", values, start=axis, end=axis + 1) for axis in (0, *axes)]
    return [*leading, graph.node("Shape", values, start=axes.stop)]


def _reshaped(graph: Builder, values: str, *sizes: str | np.ndarray) -> str:
    return graph.node("Reshape", values, graph.joined(sizes), allowzero=1)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response(graph: Builder, operator: Operator, image: Tensor) -> Value:
    size = 2 * operator.option("Radius") + 1
    alpha, beta, bias = (float(operator.option(name)) for name in ("Alpha", "Beta", "Bias"))
    pixels = graph.read(image, True)
    return Value(graph.node("LRN", pixels, size=size, alpha=alpha * size, beta=beta, bias=bias), True)
