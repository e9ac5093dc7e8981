import numpy as np
import onnxruntime
import pytest

from clinfer.compiler.graph import expand_function
from tests.compiler.graph.models import load, operators, parse


def expand(model):
    loaded = load(model)
    (node,) = loaded.graph.nodes
    types = [None if value is None else value.type for value in node.inputs]
    return node, expand_function(node, loaded.opsets, types)


@pytest.mark.parametrize(
    ("call", "opset"),
    [
        ("y = HardSwish(x)", 14),
        ("y = Selu(x)", 18),  # both attributes come from the schema's defaults
        ("y = Selu<gamma = 3.0>(x)", 18),
        ("y = Softmax<axis = 0>(x)", 13),  # the axes are an attribute in this body
        ("y = Softmax<axis = 0>(x)", 20),  # and an input in this one
        ('y = Gelu<approximate = "tanh">(x)', 20),
        ("y = LayerNormalization(x, scale)", 17),
        ('y, "", spread = LayerNormalization(x, scale, scale)', 18),
        ('y = Clip(x, "", top)', 13),
        ("y = ReduceL1<keepdims = 0>(x)", 18),
    ],
)
def test_a_body_computes_what_its_operator_does(call, opset):
    results = "float[] y, float[] spread" if "spread" in call else "float[] y"
    model = parse(f"g (float[3,4] x, float[4] scale, float top) => ({results}) {{ {call} }}", f'"": {opset}')
    random = np.random.default_rng(0)
    feeds = {
        "x": random.standard_normal((3, 4), np.float32),
        "scale": random.standard_normal(4, np.float32),
        "top": np.array(0.3, np.float32),
    }
    node, expanded = expand(model)
    body = expanded.graph
    assert not {node.op_type, "Constant"} & set(operators(body))
    assert all(inner.name.startswith(node.name + "/") for inner in body.nodes)

    inner_feeds = {}
    for placeholder, value in zip(list(body.inputs), node.inputs, strict=True):
        if value is None:
            body.inputs.remove(placeholder)
        else:
            placeholder.declared = value.type
            inner_feeds[placeholder.name] = feeds[value.name]
    actual = onnxruntime.InferenceSession(expanded.to_proto().SerializeToString()).run(None, inner_feeds)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("call", ["y = Abs(x)", "y = NoSuchOperator(x)", "y = local.Unknown(x)"])
def test_an_operator_without_a_body_gives_none(call):
    assert expand(parse(f"g (float[2] x) => (y) {{ {call} }}"))[1] is None
