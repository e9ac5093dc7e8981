"""Views, padding and gathers."""

import numpy as np
import pytest

import clinfer
from tests.compiler.ops.models import (
    Graph,
    assert_all_same,
    assert_like_onnx_runtime,
    assert_like_onnx_runtime_with_one_plan,
    integers,
    lowered,
    normal,
    on_onnx_runtime,
    run,
    single,
)

FAR = 2**63 - 1


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [
        (-1, -FAR, -1),
        (FAR, 0, -2),
        (5, 1, -3),
        (-2, -9, -1),
        (1, 4, -1),
        (-99, 99, 3),
        (3, -1, FAR),
        (4, 2, 1),
    ],
)
def test_slice_clamps_as_python_does(engine, start, end, step):
    x = normal(2, 7)
    assert_all_same(run(single("Slice", x, [start], [end], [-1], [step]), engine), [x[:, start:end:step]])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [[2, 0, 1, 3], [-1, 2, 1, -2], [0, -1, -2, 0]])
def test_any_axis_is_padded_or_cropped(engine, mode, pads):
    assert_like_onnx_runtime(single("Pad", normal(5, 6), pads, 1.5, mode=mode), engine)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_with_an_odd_block(engine, mode):
    assert_like_onnx_runtime(single("DepthToSpace", normal(2, 18, 2, 3), blocksize=3, mode=mode), engine)


def test_odd_and_empty_parts_are_joined(engine):
    parts = [normal(2, channels, 3, 2) for channels in (3, 0, 1, 5)]
    assert_like_onnx_runtime(single("Concat", *parts, axis=1), engine)


def test_a_map_is_reshaped_into_channels(engine):
    graph = Graph()
    graph.add("Relu", graph.add("Reshape", normal(2, 3, 4, 5), [0, -1, 1, 1]))
    assert_like_onnx_runtime(graph, engine)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_negative_indices_count_from_the_end(engine, axis):
    assert_like_onnx_runtime(single("Gather", normal(4, 5, 6), integers(-4, 4, 2, 3), axis=axis), engine)


def test_nothing_is_gathered_from_an_empty_tensor(engine):
    assert run(single("Gather", normal(0, 3), np.zeros(0, np.int64)), engine)[0].shape == (0, 3)


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_out_of_range_fails_that_run_alone(cpu_device, op):
    graph = Graph()
    updates = [normal(2, 1)] if op.startswith("Scatter") else []
    graph.add(op, normal(4, 1), np.array([[1], [-2]]), *updates)
    session = clinfer.InferenceSession(graph.model(), device=cpu_device, fallback="error")
    for wild in (4, -5, 2**32, -(2**40)):
        with pytest.raises(clinfer.ClinferError, match=f"{op}_0"):
            session.run(None, graph.feeds | {"in1": np.array([[0], [wild]])})
    assert_all_same(session.run(None, graph.feeds), on_onnx_runtime(graph.model(), graph.feeds))


def test_shape_arithmetic_needs_no_device():
    graph = Graph()
    x = graph.input(normal(2, 6, 4), ["batch", "length", 4])
    length = graph.add("Gather", graph.add("Shape", x), [1])
    half = graph.add("Cast", graph.add("Floor", graph.add("Mul", graph.add("Cast", length, to=1), 0.5)), to=7)
    graph.add("Reshape", graph.add("Slice", x, [0], half, [1]), [0, -1, 2])
    program = lowered(graph.model())
    assert not program.notes.origins
    assert program.outputs[0].shape[0] == program.inputs[0].shape[0]


def test_sizes_that_are_inputs_build_no_new_kernels(cpu_device):
    graph = Graph()
    reshaped = graph.add("Reshape", normal(2, 3, 4), np.array([4, 6]))
    sliced = graph.add("Slice", reshaped, np.array([1]), np.array([3]), [1])
    graph.add("Expand", graph.add("Pad", sliced, np.array([0, 0, 0, 0])), np.array([1, 1, 1]))
    runs = [
        ([4, 6], [1], [3], [0, 0, 0, 0], [1, 1, 1]),
        ([0, -1], [-5], [99], [1, -1, 0, 2], [2, 3, 1]),
        ([-1, 8], [7], [8], [0, 0, 0, 0], [1, 3, 5]),
    ]
    feeds = [graph.feeds | {f"in{at + 1}": np.array(item) for at, item in enumerate(items)} for items in runs]
    assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, cpu_device)


def test_axes_that_are_inputs_may_change_between_runs(cpu_device):
    graph = single("ReduceSum", normal(2, 3), np.array([0]))
    session = clinfer.InferenceSession(graph.model(), device=cpu_device, fallback="error")
    for axis in (0, 1, 0):
        results = session.run(None, graph.feeds | {"in1": np.array([axis])})
        assert_all_same(results, [graph.feeds["in0"].sum(axis, keepdims=True)])


def test_a_sequence_of_known_length_stays_on_the_device(engine):
    graph = Graph()
    parts = graph.add("SplitToSequence", normal(2, 7), 3, axis=1)
    parts = graph.add(
        "SequenceInsert", graph.add("SequenceErase", parts, 1), graph.add("SequenceAt", parts, -1), 0
    )
    graph.add("ConcatFromSequence", parts, axis=1)
    assert_like_onnx_runtime(graph, engine)


def test_a_squeeze_without_axes_needs_no_plan_for_each_length(cpu_device):
    graph = Graph()
    graph.add("Neg", graph.add("Squeeze", graph.input(normal(1), ["batch", 1, "length"])))
    for batch in (2, 1):
        feeds = [{"in0": normal(batch, 1, length)} for length in (5, 9, 30)]
        session = assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, cpu_device)
        assert len(session._engine.loader.loaded()) <= 2


def test_a_model_that_counts_on_squeezing_an_open_size_runs(cpu_device):
    graph = Graph()
    graph.add("Transpose", graph.add("Squeeze", graph.input(normal(1, 2, 3), ["batch", 2, 3])), perm=[1, 0])
    assert_like_onnx_runtime(graph, cpu_device)
