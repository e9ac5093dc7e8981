"""Under precision="fp16", norms, masks and positions stay in float32 between operators."""

import numpy as np

from tests.compiler.ops.models import Fixed, Graph, assert_all_same, normal, on_onnx_runtime, run


def assert_near_float32(graph, device):
    assert_all_same(run(graph, device, precision="fp16"), on_onnx_runtime(graph.model(), graph.feeds), 2e-2)


def mixed(graph, x, width=8):
    return graph.add("MatMul", x, Fixed(normal(width, 8) / width))


def test_a_sum_past_half_s_range_is_averaged(device):
    graph = Graph()
    x = graph.add("Conv", abs(normal(1, 8, 30, 30)) * 200, Fixed(abs(normal(8, 8, 1, 1)) / 4))
    graph.add("Conv", graph.add("GlobalAveragePool", x), Fixed(abs(normal(8, 8, 1, 1)) / 100))
    assert_near_float32(graph, device)


def test_a_norm_survives_an_outlier(device):
    graph = Graph()
    x = graph.add("Add", mixed(graph, normal(3, 8)), [2000.0] + [0] * 7)
    variance = graph.add("ReduceMean", graph.add("Pow", x, 2.0), [-1])
    mixed(graph, graph.add("Div", x, graph.add("Sqrt", graph.add("Add", variance, 1e-12))))
    assert_near_float32(graph, device)


def test_a_fully_masked_row_is_uniform(device):
    graph = Graph()
    hidden = graph.add("Cast", np.array([[0] * 8, [1] * 8, [0, 1] * 4]), to=1)
    mask = graph.add("Mul", hidden, float(np.finfo(np.float32).min))
    mixed(graph, graph.add("Softmax", graph.add("Add", mixed(graph, normal(3, 8)), mask)))
    assert_near_float32(graph, device)


def test_positions_above_4096_stay_distinct(device):
    graph = Graph()
    positions = graph.add("Cast", np.arange(5001, 5009).reshape(8, 1), to=1)
    mixed(graph, graph.add("Sin", graph.add("MatMul", positions, [[1.0, 0.7, 0.3, 0.1] * 2])))
    assert_near_float32(graph, device)


def test_integer_products_stay_exact(device):
    graph = Graph()
    codes = np.arange(200, 248, dtype=np.uint8)
    graph.add("MatMulInteger", codes.reshape(3, 16), Fixed(np.tile(codes, 3).reshape(16, 9)))
    assert_all_same(run(graph, device, precision="fp16"), on_onnx_runtime(graph.model(), graph.feeds))
