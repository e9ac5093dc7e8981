"""Small networks with the structure of real ones, and open sizes."""

import numpy as np

from tests.compiler.ops.models import Fixed, Graph, integers, normal, on_onnx_runtime


def weights(*shape, fan_in, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) / np.sqrt(fan_in)
    return Fixed(values.astype(np.float32))


def perceptron(width=16, hidden=64, seed=0):
    """Two kernels, with a wide tensor between them. Its input is "in0", of any number of rows."""
    graph = Graph()
    x = graph.input(normal(5, width), ["rows", width])
    x = graph.add("Relu", graph.add("MatMul", x, weights(width, hidden, fan_in=width, seed=seed)))
    graph.add("MatMul", x, weights(hidden, width, fan_in=hidden, seed=seed))
    return graph


def mobilenet(side=18, batch=1):
    """MobileNetV2's stem, an inverted residual block, a strided depthwise layer and its head."""
    graph = Graph()

    def layer(x, inputs, outputs, size=1, stride=1, group=1, clip=True):
        kernel = weights(outputs, inputs // group, size, size, fan_in=inputs // group * size * size)
        options = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
        x = graph.add("Conv", x, kernel, weights(outputs, fan_in=4), **options)
        return graph.add("Clip", x, 0.0, 6.0) if clip else x

    stem = layer(graph.input(normal(1, 3, side, side), [batch, 3, side, side]), 3, 16, size=3, stride=2)
    x = layer(layer(stem, 16, 48), 48, 48, size=3, group=48)
    x = graph.add("Add", layer(x, 48, 16, clip=False), stem)
    x = graph.add("GlobalAveragePool", layer(x, 16, 16, size=3, stride=2, group=16))
    graph.add("Gemm", graph.add("Flatten", x), weights(10, 16, fan_in=16), weights(10, fan_in=1), transB=1)
    return graph


def encoder(tokens=11, width=32, heads=2):
    """One transformer layer over token ids, of any length."""
    graph = Graph()
    ids = graph.input(integers(0, 50, 1, tokens), [1, "tokens"])
    x = graph.add("Gather", weights(50, width, fan_in=1), ids)

    def project(x, seed):
        return graph.add("MatMul", x, weights(width, width, fan_in=width, seed=seed))

    def split(seed, order):
        return graph.add("Transpose", graph.add("Reshape", project(x, seed), [0, 0, heads, -1]), perm=order)

    scores = graph.add("Mul", graph.add("MatMul", split(1, [0, 2, 1, 3]), split(2, [0, 2, 3, 1])), 0.25)
    mixed = graph.add("MatMul", graph.add("Softmax", scores, axis=-1), split(3, [0, 2, 1, 3]))
    mixed = graph.add("Reshape", graph.add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
    x = graph.add("Add", x, graph.add("Gelu", project(mixed, 4)))
    graph.add("LayerNormalization", x, weights(width, fan_in=1), weights(width, fan_in=4))
    return graph


def assorted():
    """What the networks lack, on sizes that fill no tile, with arguments that overflow a naive tanh."""
    graph = Graph()
    image, rows = graph.input(normal(1, 5, 9, 7)), graph.input(normal(3, 301))
    counts = graph.input(integers(-9, 9, 3, 70))
    outputs = [
        graph.add("MaxPool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        graph.add("Resize", image, None, [1.0, 1.0, 2.0, 1.5], mode="linear"),
        graph.add("ConvTranspose", image, weights(5, 3, 2, 2, fan_in=5), strides=[2, 2]),
        graph.add("Softmax", rows, axis=-1),
        graph.add("Tanh", graph.add("Mul", rows, 200.0)),
        graph.add("ArgMax", rows, axis=1),
        graph.add("TopK", rows, [4], outputs=2)[1],
        graph.add("CumSum", counts, 1),
        *graph.add("TopK", counts, [3], outputs=2),
        graph.add(
            "ScatterElements", counts, integers(0, 70, 3, 4), integers(-5, 5, 3, 4), axis=1, reduction="add"
        ),
        graph.add("NonZero", counts),
    ]
    return graph, outputs


def assert_close(actual, expected, tolerance=1e-4):
    """The largest error, against the largest output."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        allowed = tolerance * np.abs(theirs).max() if theirs.dtype.kind == "f" else 0
        assert np.abs(ours - theirs).max() <= allowed


def assert_right(session, graph, tolerance=1e-4, feeds=None):
    feeds = feeds or graph.feeds
    assert_close(session.run(None, feeds), on_onnx_runtime(graph.model(), feeds), tolerance)
