"""Small models and pictures for the vision tests."""

import numpy as np
import onnx

import clinfer


def model_from(text, metadata=None, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> tiny {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
    )
    onnx.helper.set_model_props(model, metadata or {})
    return model


def taking(device, declared="float[1,3,h,w]", metadata=None):
    """A session whose input is declared so."""
    return clinfer.InferenceSession(
        model_from(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}", metadata), device=device
    )


def colour_classifier():
    """Says whether a picture is red, green or blue."""
    return model_from(
        "(float[1,3,16,16] x) => (float[1,3] y) "
        "{ m = ReduceMean<axes=[2,3], keepdims=0>(x) y = Mul(m, gain) }",
        {"names": "{0: 'red', 1: 'green', 2: 'blue'}"},
        gain=np.array(10, np.float32),
    )


def cell_detector():
    """YOLOv8's layout: each 8×8 cell of a 64×64 input is a box, scored by how pure each colour is."""
    rows, columns = np.mgrid[:8, :8].reshape(2, -1) * 8 + 4
    return model_from(
        """(float[1,3,64,64] images) => (float[1,7,64] y) {
            cells = AveragePool<kernel_shape=[8,8], strides=[8,8]>(images)
            flat = Reshape(cells, shape)
            scores = MatMul(purity, flat)
            y = Concat<axis=1>(boxes, scores) }""",
        {"names": "{0: 'red', 1: 'green', 2: 'blue'}", "task": "detect"},
        shape=np.array([1, 3, 64]),
        purity=(2 * np.eye(3) - 1).astype(np.float32),
        boxes=np.array([[columns, rows, [8] * 64, [8] * 64]], np.float32),
    )


def detector_blind_in_the_dark():
    """A `cell_detector` that gives NaN for a picture with no bright pixel."""
    model = cell_detector()
    model.graph.node[-1].output[0] = "table"
    model.graph.node.extend(
        map(
            onnx.parser.parse_node,
            (
                "brightest = ReduceMax<keepdims=0>(images)",
                "lit = Round(brightest)",
                "one = Div(lit, lit)",
                "y = Mul(table, one)",
            ),
        )
    )
    return model


def scene(column=2, colour=0):
    """256×128 pixels, black but for the square that `cell_detector` sees as one cell."""
    pixels = np.zeros((128, 256, 3), np.uint8)
    pixels[32:64, 32 * column : 32 * column + 32, colour] = 255
    return pixels


def noise(*shape, seed=0):
    """The hardest picture for a filter: any shift or wrong weight shows."""
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def column_of(result):
    """Where a pipeline of `cell_detector` saw the one square of a `scene`."""
    ((left, top, right, bottom),) = result.decision.boxes.tolist()
    assert (top, bottom, right - left) == (32, 64, 32)
    return left / 32
