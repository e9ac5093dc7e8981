import numpy as np
import onnx
import pytest

import clinfer
from tests.compiler.graph.models import parse
from tests.compiler.ops.models import (
    Fixed,
    Graph,
    assert_all_same,
    assert_like_onnx_runtime,
    assert_like_onnx_runtime_with_one_plan,
    lowered,
    normal,
    on_onnx_runtime,
    run,
)


def typed(name, code=onnx.TensorProto.FLOAT):
    return onnx.helper.make_tensor_value_info(name, code, None)


def branch(prefix, op, *operands, **attributes):
    graph = Graph(prefix=prefix)
    return graph.graph(typed(graph.add(op, *operands, **attributes)))


def loop_body():
    body = Graph(prefix="body/")
    return body, body.input(np.array(0)), body.input(np.array(True)), body.input(normal(1), [None])


def test_a_branch_is_chosen_by_data_and_may_change_the_size(device):
    graph = Graph()
    x = graph.input(normal(3), ["length"])
    positive = graph.add("Greater", graph.add("ReduceSum", x), 0.0)
    branches = {
        "then_branch": branch("then/", "Concat", x, x, axis=0),
        "else_branch": branch("else/", "Neg", x),
    }
    graph.add("Exp", graph.add("If", positive, **branches))
    feeds = [{"in0": x} for x in (abs(normal(3)), -abs(normal(5)), abs(normal(2)))]
    assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, device)


@pytest.mark.parametrize("setting", [0, -(2**40)])
def test_an_input_that_is_compared_with_a_number_picks_a_branch_without_a_launch(cpu_device, setting):
    graph = Graph()
    x, mode = graph.input(normal(3)), graph.input(np.array([setting]))
    branches = {"then_branch": branch("then/", "Exp", x), "else_branch": branch("else/", "Neg", x)}
    graph.add("If", graph.add("Equal", Fixed(np.array(setting)), mode), **branches)
    session = clinfer.InferenceSession(model := graph.model(), device=cpu_device)
    for given in (setting, 1, setting + 2**32):
        feeds = graph.feeds | {"in1": np.array([given])}
        assert_all_same(session.run(None, feeds), on_onnx_runtime(model, feeds))
    assert session.stats.launches == 3


def squeezing(shape):
    """As PyTorch exports `squeeze(0)`."""
    graph = Graph()
    x = graph.input(normal(2, 3), shape)
    is_one = graph.add("Equal", graph.add("Gather", graph.add("Shape", x), 0), 1)
    branches = {
        "then_branch": branch("then/", "Squeeze", x, [0]),
        "else_branch": branch("else/", "Identity", x),
    }
    graph.add("Relu", graph.add("If", is_one, **branches))
    return graph.model()


def test_a_branch_that_sizes_settle_is_inlined():
    assert lowered(squeezing([1, 3])).outputs[0].shape == (3,)


def test_branches_of_different_ranks_stay_on_the_device(cpu_device):
    model = squeezing(["batch", 3])
    session = clinfer.InferenceSession(model, device=cpu_device, fallback="error")
    for batch in (2, 1, 4):
        feeds = {"in0": normal(batch, 3)}
        assert_all_same(session.run(None, feeds), on_onnx_runtime(model, feeds))


def test_a_loop_grows_its_state_until_data_stops_it(device):
    graph = Graph()
    trips, start, limit = (
        graph.input(np.array(9)),
        graph.input(normal(1), ["length"]),
        graph.input(np.array(9, "f4")),
    )
    body, iteration, _, state = loop_body()
    grown = body.add("Concat", state, body.add("Unsqueeze", body.add("Cast", iteration, to=1), [0]), axis=0)
    total = body.add("ReduceSum", grown, keepdims=0)
    going = typed(body.add("Less", total, limit), onnx.TensorProto.BOOL)
    results = graph.add(
        "Loop", trips, True, start, body=body.graph(going, typed(grown), typed(total)), outputs=2
    )
    feeds = [
        {"in0": np.array(count), "in1": normal(length), "in2": np.array(most, "f4")}
        for count, length, most in [(9, 1, 7), (3, 4, 99), (0, 2, 1)]
    ]
    model = graph.model(*(graph.add("Neg", result) for result in results))
    assert_like_onnx_runtime_with_one_plan(model, feeds, device)


def test_a_loop_that_would_never_end_is_refused(cpu_device):
    graph = Graph()
    body, _, going, state = loop_body()
    outputs = typed(body.add("Identity", going), onnx.TensorProto.BOOL), typed(body.add("Neg", state))
    graph.add("Loop", None, True, normal(2), body=body.graph(*outputs))
    with pytest.raises(clinfer.ClinferError, match=r"Loop_0.*limit"):
        run(graph, cpu_device)


def test_a_scan_follows_its_axes_and_directions(cpu_device):
    body = Graph(prefix="body/")
    total = body.add(
        "Add", body.add("MatMul", body.input(normal(3)), Fixed(normal(3, 3))), body.input(normal(3))
    )
    graph = Graph()
    ways = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [-1],
        "scan_output_directions": [1],
    }
    outputs = typed(total), typed(body.add("Tanh", total))
    graph.add(
        "Scan", normal(3), normal(3, 4), body=body.graph(*outputs), num_scan_inputs=1, outputs=2, **ways
    )
    assert_like_onnx_runtime(graph, cpu_device, 1e-4)


def test_a_bad_index_inside_a_branch_names_its_node(cpu_device):
    graph = Graph()
    x, index = graph.input(normal(3)), graph.input(np.array([7]))
    branches = {"then_branch": branch("then/", "Gather", x, index), "else_branch": branch("else/", "Neg", x)}
    graph.add("If", graph.add("Greater", index, 0), **branches)
    with pytest.raises(clinfer.ClinferError, match="then/Gather_0"):
        run(graph, cpu_device)


def counted_loop(state, body, **constants):
    """`n` trips from the state `x`. The body makes the next state `u` and a row `v` from `s`."""
    return parse(
        f"""g (int64 n, {state} x, float[8] table) => ({state} y, rows) {{
            y, rows = Loop(n, going, x) <
                body = b (int64 i, bool c, {state} s) => (bool d, {state} u, float v) {{
                    d = Identity(c) {body}
                }}
            >
        }}""",
        going=np.array(True),
        **constants,
    )


@pytest.mark.parametrize(
    ("model", "start", "counts"),
    [
        (counted_loop("float", "u = Add(s, k) v = Neg(s)", k=np.float32(1)), np.float32(0), [-1, -9, 0, 19]),
        (
            counted_loop("float16", "u = Add(s, k) v = Cast<to = 1>(s)", k=np.float16(0.75)),
            np.float16(2048),
            [7, 8, 64],
        ),
        (counted_loop("int64", "u = Identity(k) v = Gather(table, s)", k=np.int64(8)), np.int64(2), [1]),
    ],
    ids=["a negative count", "a state that is rounded", "a fault in an iteration that never comes"],
)
def test_iterations_that_go_together_are_as_single_ones(cpu_device, model, start, counts):
    feeds = [{"n": np.array(count), "x": np.array(start), "table": normal(8)} for count in counts]
    session = clinfer.InferenceSession(model, device=cpu_device, fallback="error")
    for given in feeds:
        for ours, theirs in zip(session.run(None, given), on_onnx_runtime(model, given), strict=True):
            np.testing.assert_array_equal(ours, theirs)
