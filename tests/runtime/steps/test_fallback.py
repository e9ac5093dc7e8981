import sys

import numpy as np
import onnx
import pytest

import clinfer
from clinfer.compiler.ir.tensor import Result, in_order
from clinfer.errors import UnsupportedError
from tests.compiler.ops.models import Graph, assert_all_same, lowered, normal, on_onnx_runtime, run, single

ML = "ai.onnx.ml"


def mixed():
    """Three branches, each with nodes for the host, and work for the device before, between and after."""
    graph = Graph()
    x = graph.add("Relu", graph.input(normal(2, 3), ["batch", 3]))
    first = graph.add("Binarizer", x, threshold=0.3, domain=ML)
    text = graph.add("Cast", graph.add("Ceil", x), to=onnx.TensorProto.STRING)
    second = graph.add("Cast", text, to=onnx.TensorProto.FLOAT)
    third = graph.add("Binarizer", graph.add("Neg", x), threshold=-0.1, domain=ML)
    graph.add("Sum", first, second, third)
    return graph


def test_host_nodes_cross_in_one_piece():
    tensors = in_order(lowered(mixed().model(), fallback=True).outputs)
    (call,) = {tensor.definition.call for tensor in tensors if isinstance(tensor.definition, Result)}
    assert len(call.options["nodes"]) == 4


@pytest.mark.parametrize("installed", [True, False], ids=["onnxruntime", "reference"])
def test_fallback_is_announced_and_right(cpu_device, monkeypatch, installed):
    model, feeds = mixed().model(), [{"in0": normal(batch, 3)} for batch in (2, 5)]
    expected = [on_onnx_runtime(model, item) for item in feeds]
    if not installed:
        monkeypatch.setitem(sys.modules, "onnxruntime.capi.onnxruntime_inference_collection", None)
    with pytest.warns(clinfer.ClinferWarning, match="Binarizer_1.*no kernel"):
        session = clinfer.InferenceSession(model, device=cpu_device)
        actual = [session.run(None, item) for item in feeds]
    for pair in zip(actual, expected, strict=True):
        assert_all_same(*pair)
    assert set(session.stats.fallback_nodes) == {"Binarizer_1", "Cast_3", "Cast_4", "Binarizer_6"}


def test_without_fallback_the_nodes_are_named():
    with pytest.raises(UnsupportedError, match=r"Binarizer_1.*Binarizer_6.*no kernel.*Cast_3.*string"):
        lowered(mixed().model())


def test_strings_go_in_and_come_out(cpu_device):
    graph = single("StringConcat", np.array(["ab", "ü"], object), np.array(["c", "d"], object))
    assert run(graph, cpu_device, fallback="allow")[0].tolist() == ["abc", "üd"]


def test_a_classifier_s_maps_come_out(cpu_device):
    graph = Graph()
    graph.add("ZipMap", graph.add("Softmax", normal(2, 2)), classlabels_strings=["no", "yes"], domain=ML)
    (rows,), (expected,) = (
        run(graph, cpu_device, fallback="allow"),
        on_onnx_runtime(graph.model(), graph.feeds),
    )
    assert rows == [pytest.approx(row) for row in expected]


def test_an_operator_that_nothing_knows_is_refused_by_name(cpu_device):
    with pytest.raises(UnsupportedError, match=r"com\.example\.Mystery.*register_kernel"):
        run(single("Mystery", normal(2), domain="com.example"), cpu_device, fallback="allow")


def test_the_device_takes_over_again_after_an_undeclared_result(cpu_device):
    graph = Graph()
    graph.add("Relu", graph.add("Inverse", normal(2, 2), domain="com.microsoft"))
    session = clinfer.InferenceSession(graph.model(), device=cpu_device, fallback="allow")
    assert_all_same(session.run(None, graph.feeds), on_onnx_runtime(graph.model(), graph.feeds))
    assert session.stats.fallback_nodes == ("Inverse_0",)


def test_a_result_that_belies_its_declaration_never_reaches_a_kernel(cpu_device, monkeypatch):
    monkeypatch.setattr("clinfer.compiler.ops.fallback._ask_onnx_runtime", lambda *_: {})
    graph = Graph()
    inverse = graph.add("Inverse", normal(2, 2), domain="com.microsoft")
    model = graph.model(graph.add("Relu", inverse))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(inverse, 1, [9, 9, 9]))
    with pytest.raises(clinfer.ClinferError, match="Inverse_0"):
        clinfer.InferenceSession(model, device=cpu_device, fallback="allow").run(None, graph.feeds)
