import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from clinfer import ClinferError
from clinfer.compiler.graph import limits
from tests.compiler.graph.models import dense_layer, load, operators, parse

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def test_a_model_cut_anywhere_is_called_truncated():
    data = dense_layer()[0].SerializeToString()
    for length in [*range(1, 80), 8000, len(data) - 1]:
        with pytest.raises(ClinferError, match="truncated"):
            load(data[:length])


@pytest.mark.parametrize("data", [b"hello, world\n", bytes(100), np.random.default_rng(0).bytes(9000)])
def test_other_bytes_are_not_a_model(data):
    with pytest.raises(ClinferError, match="not an ONNX model"):
        load(data)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, ghost)", "reads 'ghost'"),
        ("z = Relu(x)", "nothing produces the output 'y'"),
        ("y = Relu(x) y = Abs(x)", "'y' is defined twice"),
        ("[first] a = Add(x, y) [second] y = Relu(a)", "cycle through .*'first'"),
        ("y = If(x) <then_branch = b () => (t) { t = Relu(y) }>", "cycle"),
        ("y = If(x) <then_branch = b () => (t) { t = Relu(ghost) }>", "reads 'ghost'"),
        ("y = Constant()", "needs one value"),
    ],
)
def test_a_broken_graph_is_refused_with_its_cause(body, cause):
    with pytest.raises(ClinferError, match=cause):
        load(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_names_in_another_encoding_are_mended():
    model = parse("g (float[2] x) => (float[2] y) { [name] name = Relu(x) y = Abs(name) }")
    first, second = load(model.SerializeToString().replace(b"name", b"n\xe4me")).graph.nodes
    assert first.name == "n\\xe4me" and second.inputs[0].producer is first


def test_an_absurd_hint_about_an_inner_value_is_ignored():
    model = parse("g (float[2] x) => (y) { a = Relu(x) y = Abs(a) }")
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [(1 << 63) - 1]))
    assert load(model).graph.nodes[0].outputs[0].shape is None


def nested_branches(depth):
    model = parse("g (bool c) => (y) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level}")
    graph.node.add(op_type="Not", input=["c"], output=[graph.output[0].name])
    return model


def doubling_functions(depth):
    functions = [
        f"{LOCAL} F{n} (x) => (y) {{ a = local.F{n + 1}(x) y = local.F{n + 1}(a) }}" for n in range(depth)
    ]
    last = f"{LOCAL} F{depth} (x) => (y) {{ y = Relu(x) }}"
    return parse("g (float[2] x) => (y) { y = local.F0(x) }" + " ".join([*functions, last]))


def many_nodes():
    nodes = b"\x0a\x00" * (limits.MAX_NODES + 1)
    return (
        b"\x08\x0a\x3a"
        + bytes([len(nodes) & 127 | 128, len(nodes) >> 7 & 127 | 128, len(nodes) >> 14])
        + nodes
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nested_branches(limits.MAX_NESTING + 1), "nesting"),
        (lambda: nested_branches(200), "nesting"),
        (lambda: doubling_functions(20), "number of nodes"),
        (lambda: doubling_functions(14), "function calls"),
        (lambda: doubling_functions(2000), "nesting"),
        (many_nodes, "number of nodes"),
        (lambda: parse("g (float[4000000,4000000] x) => (y) { y = Relu(x) }"), "element count of 'x'"),
        (lambda: parse(f"g (float{[1] * 33} x) => (y) {{ y = Relu(x) }}"), "rank 33"),
    ],
)
def test_a_model_past_a_limit_is_refused(make, cause):
    with pytest.raises(ClinferError, match=f"{cause}.*limit of"):
        load(make())


def test_a_model_at_the_nesting_limit_loads():
    assert len([*load(nested_branches(limits.MAX_NESTING)).graph.nested()]) == limits.MAX_NESTING + 1


def test_a_recursive_function_is_refused():
    with pytest.raises(ClinferError, match="'F' calls itself"):
        load(parse(f"g (float x) => (y) {{ y = local.F(x) }} {LOCAL} F (x) => (y) {{ y = local.F(x) }}"))


def test_inlined_functions_compute_the_same():
    model = parse(f"""
        g (float[3] x) => (float[3] y, float[3] z) {{
            a = local.Leaky<slope = 0.5>(x)
            y = local.Both(a)
            b, z = local.Both(y)
        }}
        {LOCAL} Both (x) => (y, z) {{ y = local.Leaky(x) z = Neg(x) }}
        <domain: "local", opset_import: ["": 17]>
        Leaky <slope: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
    """)
    loaded = load(model)
    assert operators(loaded.graph) == ["LeakyRelu", "LeakyRelu", "Neg"]
    session = onnxruntime.InferenceSession(loaded.to_proto().SerializeToString())
    y, z = session.run(None, {"x": np.array([-8, 0, 3], np.float32)})
    assert (y.tolist(), z.tolist()) == ([-1, 0, 3], [1, 0, -3])


def test_a_function_that_returns_its_input_leaves_the_input_its_name():
    loaded = load(parse(f"g (float x) => (float y) {{ y = local.Same(x) }} {LOCAL} Same (a) => (a) {{}}"))
    assert (loaded.graph.inputs[0].name, loaded.graph.outputs[0].name) == ("x", "y")


def test_values_of_several_calls_stay_apart_from_each_other_and_from_the_callers():
    model = parse(f"""
        g (float[2] x, bool c) => (float[2] y, float[2] z) {{
            t = local.Twice(x)
            y, z = local.Choose<chosen = b () => (float[2] u) {{ u = local.Twice(t) }}>(x, c)
        }}
        {LOCAL} Twice (x) => (y) {{ t = Constant<value_float = 2.0>() y = Mul(x, t) }}
        {LOCAL} Choose <chosen> (t, c) => (y, y) {{
            y = If(c) <then_branch: graph = @chosen, else_branch = b () => (float[2] u) {{ u = Neg(t) }}>
        }}
    """)
    session = onnxruntime.InferenceSession(load(model).to_proto().SerializeToString())
    for flag, expected in {True: [4, 12], False: [-1, -3]}.items():
        outputs = session.run(None, {"x": np.array([1, 3], np.float32), "c": np.array(flag)})
        assert [output.tolist() for output in outputs] == [expected, expected]


def test_a_function_whose_opset_means_something_else_is_refused():
    old = '<domain: "local", opset_import: ["": 11]> F (x) => (y) { y = Softmax(x) }'
    with pytest.raises(ClinferError, match="Softmax of opset 11"):
        load(parse(f"g (float[2] x) => (y) {{ y = local.F(x) }} {old}"))


def test_nodes_are_sorted_across_subgraphs():
    text = "g (bool c) => (y) { y = If(c) <then_branch = b () => (t) { t = Not(late) }> late = Not(c) }"
    assert operators(load(parse(text)).graph) == ["Not", "If"]


def test_every_kind_of_constant_becomes_an_initializer():
    graph = load(
        parse("""g () => (a, b, c, d) {
            a = Constant<value_float = 1.5>()  b = Constant<value_ints = [1, 2]>()
            c = Constant<value_strings = ["p", "q"]>()  d = Constant<value = double[1] {3}>() }""")
    ).graph
    arrays = [value.constant for value in graph.outputs]
    assert not operators(graph) and list(graph.initializers) == ["a", "b", "c", "d"]
    assert [array.tolist() for array in arrays] == [1.5, [1, 2], [b"p", b"q"], [3]]
    assert [array.dtype.name for array in arrays] == ["float32", "int64", "object", "float64"]


def test_an_initializer_listed_as_an_input_is_a_constant():
    graph = load(parse("g (float[2] x, float[n] w) => (y) { y = Add(x, w) }", w=np.ones(2, np.float32))).graph
    assert [value.name for value in graph.inputs] == ["x"]
    assert graph.initializers["w"].shape == (2,)


def test_what_only_a_dead_branch_reads_is_dropped():
    text = """g (bool c, float x) => (y) {
        y = Not(c)  a = Abs(w)  unused = If(c) <then_branch = b () => (t) { t = Relu(a) }> }"""
    graph = load(parse(text, w=np.ones(2, np.float32))).graph
    assert operators(graph) == ["Not"] and not graph.initializers
    assert [value.name for value in graph.inputs] == ["c", "x"]


def test_unused_outputs_stay_because_they_can_change_the_meaning():
    text = (
        "g (float[2,2] x, float[2] p) => (y) { y, m, v = BatchNormalization<training_mode=1>(x, p, p, p, p) }"
    )
    (node,) = load(parse(text)).graph.nodes
    assert len(node.outputs) == 3 and node.attributes["training_mode"].value == 1


def test_every_node_has_its_own_name():
    text = "g (float x) => (y) { [n] a = Relu(x) [n] b = Relu(a) c = Abs(b) [n_1] y = Relu(c) }"
    assert [node.name for node in load(parse(text)).graph.nodes] == ["n", "n_1_", "Abs_2", "n_1"]


def test_a_size_of_minus_one_is_open():
    model = parse("g (float[1,3] x) => (y) { y = Relu(x) }", opsets='"ai.onnx": 13')
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    loaded = load(model)
    assert loaded.graph.inputs[0].shape == (None, 3) and loaded.opsets == {"": 13}


def test_a_map_keeps_its_declared_type():
    model = parse("g (float[1,2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x) }")
    scores = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(scores))
    assert load(model).graph.outputs[0].to_proto() == model.graph.output[0]
