"""Convolutions, pooling and resampling: the operators that take images channels-first."""

import struct

from clinfer.errors import UnsupportedError
from clinfer.frontends.tflite.builder import Builder, Value, converts, ints
from clinfer.frontends.tflite.reader import Operator, Tensor

_PADDINGS = ("SAME_UPPER", "VALID")


def _pair(operator: Operator, pattern: str, default: int = 1) -> list[int]:
    return [operator.option(pattern.format(axis), default) for axis in "HW"]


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
        strides=_pair(operator, "Stride{}"),
        dilations=_pair(operator, "Dilation{}Factor"),
        auto_pad=_PADDINGS[operator.option("Padding")],
    )
    return Value(result, True)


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
    return _transposed(graph, image, weights, bias, _pair(operator, "Stride{}"), same, list(wanted[1:3]))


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
        strides=_pair(operator, "Stride{}"),
        auto_pad=_PADDINGS[operator.option("Padding")],
    )
    return Value(graph.node("Sqrt", result) if of_squares else result, True)


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(graph: Builder, operator: Operator, image: Tensor, size: Tensor) -> Value:
    corners, centres = operator.option("AlignCorners"), operator.option("HalfPixelCenters")
    pixels = graph.read(image, True)
    sizes = graph.node("Concat", graph.node("Shape", pixels, end=2), graph.indices(size), axis=0)
    result = graph.node(
        "Resize",
        pixels,
        "",
        "",
        sizes,
        mode="linear" if operator.name == "RESIZE_BILINEAR" else "nearest",
        coordinate_transformation_mode="align_corners"
        if corners
        else "half_pixel"
        if centres
        else "asymmetric",
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )
    return Value(result, True)


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def shuffle_blocks(graph: Builder, operator: Operator, image: Tensor) -> Value:
    kind = "DepthToSpace" if operator.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return Value(graph.node(kind, graph.read(image, True), blocksize=operator.option("BlockSize")), True)


@converts("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def shuffle_batch(graph: Builder, operator: Operator, image: Tensor, block: Tensor, edges: Tensor) -> Value:
    """Older converters wrap a dilated convolution in these."""
    high, wide = graph.constant(block).tolist() if image.rank == 4 else (0, 0)
    _, height, width, channels = image.shape if high else (None,) * 4
    if height is None or width is None or channels is None:
        raise UnsupportedError(f"{graph.label} needs an image of fixed size")
    (top, bottom), (left, right) = graph.constant(edges).tolist()
    values = graph.read(image)
    if operator.name == "SPACE_TO_BATCH_ND":
        height, width = (top + height + bottom) // high, (left + width + right) // wide
        values = graph.node("Pad", values, ints(0, top, left, 0, 0, bottom, right, 0))
        values = graph.node("Reshape", values, ints(-1, height, high, width, wide, channels))
        values = graph.node("Transpose", values, perm=(2, 4, 0, 1, 3, 5))
        return Value(graph.node("Reshape", values, ints(-1, height, width, channels)))
    values = graph.node("Reshape", values, ints(high, wide, -1, height, width, channels))
    values = graph.node("Transpose", values, perm=(2, 3, 0, 4, 1, 5))
    values = graph.node("Reshape", values, ints(-1, height * high, width * wide, channels))
    ends = ints(height * high - bottom, width * wide - right)
    return Value(graph.node("Slice", values, ints(top, left), ends, ints(1, 2)))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response(graph: Builder, operator: Operator, image: Tensor) -> Value:
    size = 2 * operator.option("Radius") + 1
    alpha, beta, bias = (float(operator.option(name)) for name in ("Alpha", "Beta", "Bias"))
    pixels = graph.read(image, True)
    return Value(graph.node("LRN", pixels, size=size, alpha=alpha * size, beta=beta, bias=bias), True)
