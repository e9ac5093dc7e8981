"""What both versions share: a network with random weights, and the work around it."""

import time

import numpy
from onnx import TensorProto, helper, numpy_helper

FRAMES, SIDE = 300, 224
LAYERS = [(3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)]


def build_model():
    random = numpy.random.default_rng(0)
    nodes, weights, last = [], [], "frame"
    for index, (channels, filters, stride) in enumerate(LAYERS):
        values = random.standard_normal((filters, channels, 3, 3)) * (2 / (9 * channels)) ** 0.5
        weights.append(numpy_helper.from_array(values.astype(numpy.float32), f"weights{index}"))
        inputs = [last, f"weights{index}"]
        nodes.append(helper.make_node("Conv", inputs, [f"sum{index}"], pads=[1] * 4, strides=[stride] * 2))
        nodes.append(helper.make_node("Relu", [f"sum{index}"], [last := f"layer{index}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [last], ["features"]))
    frame = helper.make_tensor_value_info("frame", TensorProto.FLOAT, [1, 3, SIDE, SIDE])
    features = helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, LAYERS[-1][1], 1, 1])
    graph = helper.make_graph(nodes, "features", [frame], [features], weights)
    return helper.make_model(
        graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]
    ).SerializeToString()


# Made on import, so that the profile counts them as start-up, as the timer below does.
MODEL = build_model()
CLIP = numpy.random.default_rng(1).integers(0, 256, (4, 1, 3, SIDE, SIDE), dtype=numpy.uint8)


def process_frames(session):
    session.run(None, {"frame": CLIP[0].astype(numpy.float32)})  # a first run sets things up
    began = time.perf_counter()
    total = 0.0
    for index in range(FRAMES):
        (features,) = session.run(None, {"frame": CLIP[index % 4] * numpy.float32(1 / 255)})
        ranking = sorted(enumerate(features.ravel().tolist()), key=lambda pair: -pair[1])
        total += sum(value for _, value in ranking[:5])
    print(time.perf_counter() - began, total)
