"""The operators that have kernels of their own, on each family."""

import numpy as np
import pytest

import clinfer
from clinfer.compiler.ir.tensor import Result, in_order
from clinfer.tools.inspection import inspect_session
from tests.compiler.ops.models import (
    Fixed,
    Graph,
    assert_all_same,
    assert_like_onnx_runtime,
    assert_like_onnx_runtime_with_one_plan,
    floats,
    integers,
    lowered,
    normal,
    run,
    single,
)


def test_running_sums_that_differ_only_in_their_axis_stay_apart(device):
    graph = Graph()
    x = graph.input(integers(-9, 9, 3, 700), ["rows", "columns"])
    sums = (
        graph.add("CumSum", x, 0),
        graph.add("CumSum", x, 1),
        graph.add("CumSum", x, 1, exclusive=1, reverse=1),
    )
    feeds = [{"in0": integers(-9, 9, *shape)} for shape in [(3, 700), (5, 5), (70, 1), (0, 4)]]
    assert_like_onnx_runtime_with_one_plan(graph.model(*sums), feeds, device)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_takes_the_lower_index_of_a_tie(device, largest):
    graph = Graph()
    graph.add(
        "TopK", graph.input(normal(1, 2), ["length", 2]), np.array([1]), axis=0, largest=largest, outputs=2
    )
    runs = [(1300, 40), (37, 37), (1, 1), (9, 0)]
    feeds = [{"in0": (normal(length, 2) * 4).round(), "in1": np.array([count])} for length, count in runs]
    assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, device)


def test_sorting_orders_every_float_and_wide_integers(device):
    for x in (
        floats(3, -np.inf, -0.0, 1e-40, -2, np.inf, 0.0, -1e-40),
        np.array([2**63, 5, 2**64 - 1, 0], np.uint64),
    ):
        _, order = run(single("TopK", x, [len(x)], largest=0, outputs=2), device)
        assert order.tolist() == np.argsort(x, kind="stable").tolist()


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatter_applies_repeated_indices_in_order(device, reduction):
    indices = integers(-40, 40, 2, 90, 2)
    assert_like_onnx_runtime(
        single("ScatterElements", normal(3, 40, 3), indices, normal(2, 90, 2), axis=1, reduction=reduction),
        device,
    )


def test_scatter_writes_whole_slices(device):
    indices = np.array([[0, -1], [2, 1], [1, 0]])
    assert_like_onnx_runtime(single("ScatterND", normal(3, 4, 300), indices, normal(3, 300)), device)


def test_a_scatter_to_constant_places_is_one_launch(cpu_device):
    graph = single("ScatterElements", normal(3, 9), Fixed(integers(-9, 9, 2, 20)), normal(2, 20), axis=1)
    session = assert_like_onnx_runtime_with_one_plan(graph.model(), [graph.feeds], cpu_device)
    assert session.stats.launches == 1


def test_a_count_that_depends_on_data_builds_no_new_kernels(device):
    graph = Graph()
    x = graph.input(normal(2, 3), ["rows", 3])
    graph.add("Relu", graph.add("GatherND", x, graph.add("Transpose", graph.add("NonZero", x))))
    feeds = [{"in0": x} for x in (normal(200, 3).round(), np.zeros((4, 3), "f4"), normal(2, 3), normal(0, 3))]
    assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, device)


def test_unique_counts_in_order_of_first_appearance(device):
    assert_like_onnx_runtime(single("Unique", integers(-99, 99, 5000), sorted=0, outputs=4), device)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_picks_the_same_boxes(device, centred):
    graph = Graph()
    boxes, scores = (
        graph.input(normal(2, 1, 4), [2, "boxes", 4]),
        graph.input(normal(2, 3, 1), [2, 3, "boxes"]),
    )
    graph.add("NonMaxSuppression", boxes, scores, [25], [0.3], floats(0), center_point_box=centred)
    feeds = [
        {"in0": abs(normal(2, count, 4)), "in1": normal(2, 3, count), "in2": floats(least)}
        for count, least in [(400, 0.1), (7, -9), (30, 9), (0, 0)]
    ]
    assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, device)


def test_suppression_of_a_few_boxes_of_known_number(device):
    boxes, scores = abs(normal(1, 6, 4)), Fixed(normal(1, 1, 6))
    assert_like_onnx_runtime(single("NonMaxSuppression", boxes, scores, [3], [0.5], [-9.0]), device)


def test_random_numbers_have_their_distribution_and_follow_their_seed(cpu_device):
    graph = Graph()
    draws = (
        graph.add("RandomNormal", shape=[40000], mean=2.0, scale=3.0, seed=1.0),
        graph.add("RandomUniform", shape=[40000]),
    )
    sessions = [
        clinfer.InferenceSession(graph.model(*draws), device=cpu_device, fallback="error") for _ in range(2)
    ]
    (bell, flat), (again, _), (same, other) = (sessions[number].run(None, {}) for number in (0, 0, 1))
    assert (
        abs(bell.mean() - 2) < 0.1
        and abs(bell.std() - 3) < 0.1
        and abs((abs(bell - 2) < 3).mean() - 0.683) < 0.02
    )
    assert 0 < flat.min() < flat.max() < 1 and abs(np.histogram(flat, 10, (0, 1))[0] - 4000).max() < 400
    for first, second in ((bell[1:], bell[:-1]), (bell, again), (flat, other)):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.04
    assert_all_same([same], [bell], 0)


@pytest.mark.parametrize("inner", [2, 24, 64])
def test_running_sums_of_neighbouring_lines_stay_apart(device, inner):
    assert_like_onnx_runtime(single("CumSum", normal(3, 70, inner), 1), device, 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("largest", [0, 1])
def test_sorting_most_of_a_long_row_keeps_signs_and_ties_in_order(cpu_device, dtype, largest):
    keys = np.stack([normal(900) * 3, normal(900) * 1e8, np.full(900, -7)]).round().astype(dtype) + dtype(0)
    keys *= dtype(1 << 30 if dtype == np.int64 else 1)
    for count in (900, 100):
        order = np.argsort(-keys if largest else keys, kind="stable")[:, :count]
        graph = single("TopK", keys, np.array([count]), largest=largest, outputs=2)
        assert_all_same(run(graph, cpu_device), [np.take_along_axis(keys, order, 1), order], 0)


@pytest.mark.parametrize(("most", "overlap"), [(1000, 0.5), (1000, 0.0), (1000, 1.0), (17, 0.25)])
def test_suppression_of_many_boxes_keeps_ties_in_order(device, most, overlap):
    corner, extent = integers(0, 40, 1, 500, 2), integers(0, 9, 1, 2, 500).transpose(0, 2, 1)
    boxes = np.concatenate([corner, corner + extent], -1).astype(np.float32)
    scores = integers(0, 30, 1, 2, 500, dtype=np.float32)
    assert_like_onnx_runtime(single("NonMaxSuppression", boxes, scores, [most], [overlap]), device)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_with_expanded_indices_moves_whole_slices(device, reduction):
    graph = Graph()
    indices = graph.add("Expand", integers(-9, 9, 2, 30, 1, 1), [2, 30, 4, 5])
    graph.add(
        "ScatterElements", normal(3, 9, 4, 5), indices, normal(2, 30, 4, 5), axis=1, reduction=reduction
    )
    assert_like_onnx_runtime(graph, device)
    (call,) = {
        item.definition.call
        for item in in_order(lowered(graph.model()).outputs)
        if isinstance(item.definition, Result)
    }
    assert (3, 30, 1) in [item.shape for item in call.inputs]


def _assert_top_k_is_a_stable_sort(session, keys, count):
    order = np.argsort(-keys.astype(np.float64), kind="stable")[:, :count]
    feed = {"in0": keys} | ({"in1": np.array([count])} if len(session.get_inputs()) > 1 else {})
    assert_all_same(session.run(None, feed), [np.take_along_axis(keys, order, 1), order], 0)


def _awkward_rows(length, dtype=np.float32):
    """Distinct, full of ties, all equal, rising, and with all the best in one work-item's share."""
    places = np.arange(length)
    rows = normal(length) * 1e4, (normal(length) * 2).round() + 0, places * 0, places, places % 32 == 5
    return np.stack(rows).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_one_plan_takes_the_top_of_rows_of_any_length(device, dtype):
    graph = Graph()
    graph.add("TopK", graph.input(np.zeros((5, 3), dtype), ["rows", "length"]), np.array([1]), outputs=2)
    session = clinfer.InferenceSession(graph.model(), device=device, fallback="error")
    for length, counts in {
        20_000: (0, 1, 100, 3000, 20_000),
        2049: (7, 2049),
        2048: (192, 193),
        3: (2,),
    }.items():
        for count in counts:
            _assert_top_k_is_a_stable_sort(session, _awkward_rows(length, dtype), count)


@pytest.mark.parametrize(("length", "count"), [(140_000, 20), (1000, 5), (8, 2), (5000, 5000)])
def test_the_top_of_rows_of_known_length(device, length, count):
    keys = _awkward_rows(length)
    model = single("TopK", keys, Fixed(np.array([count])), outputs=2).model()
    _assert_top_k_is_a_stable_sort(clinfer.InferenceSession(model, device=device), keys, count)


@pytest.mark.parametrize("operator", ["TopK", "CumSum"])
def test_a_long_row_is_spread_over_a_gpu(gpu_family_device, operator):
    graph = single(
        operator,
        normal(1, 100_000),
        Fixed(np.array([9] if operator == "TopK" else 1)),
        outputs=1 + (operator == "TopK"),
    )
    session = clinfer.InferenceSession(graph.model(), device=gpu_family_device)
    kernels = [
        item for item in inspect_session(session, graph.feeds).kernels if item.choice in ("sort", "scan")
    ]
    assert kernels[0].work_items >= 10 * kernels[0].work_group


def test_running_sums_of_long_lines_join_their_pieces(device):
    graph = Graph()
    graph.add(
        "CumSum", graph.input(integers(-9, 9, 2, 3, 2), ["outer", "length", "inner"]), Fixed(np.array(1))
    )
    shapes = (2, 9000, 3), (1, 4097, 1), (3, 4096, 1), (1, 1_100_001, 1), (2, 5, 2)
    assert_like_onnx_runtime_with_one_plan(
        graph.model(), [{"in0": integers(-9, 9, *shape)} for shape in shapes], device
    )


@pytest.mark.parametrize("reduction", ["add", "min"])
@pytest.mark.parametrize("whole_rows", [False, True])
def test_many_updates_are_applied_in_their_order(device, cpu_device, pocl_device, reduction, whole_rows):
    if device.kind == "cpu" and device is not cpu_device:  # Intel's compiler reorders a GPU's long sums
        device = pocl_device.restricted(device.capabilities)
    graph = Graph()
    data, updates = graph.input(normal(1, 3), ["rows", 3]), graph.input(normal(2, 3), ["updates", 3])
    places = graph.input(integers(0, 1, 2, 1 if whole_rows else 3), ["updates", 1 if whole_rows else 3])
    graph.add("ScatterND" if whole_rows else "ScatterElements", data, places, updates, reduction=reduction)
    session = clinfer.InferenceSession(graph.model(), device=device, fallback="error")
    for rows, count in (50, 5000), (3000, 70), (1, 300), (4, 0), (3, 30_001):
        data, updates = (
            normal(rows, 3),
            normal(count, 3) * 10.0 ** integers(-3, 4, count, 3, dtype=np.float32),
        )
        places, expected = integers(-rows, rows, count, 1 if whole_rows else 3), data.copy()
        {"add": np.add, "min": np.minimum}[reduction].at(expected, (places, np.arange(3)), updates)
        assert_all_same(session.run(None, {"in0": data, "in1": updates, "in2": places}), [expected], 0)


def test_hubs_keep_their_order_among_lone_updates_and_those_that_go_nowhere(device, cpu_device, pocl_device):
    if device.kind == "cpu" and device is not cpu_device:
        device = pocl_device.restricted(device.capabilities)
    places = integers(0, 900, 2, 20_000, 3)
    places[:, ::2, 0], places[1, 1::4, 0], places[0, :7000, 2] = 5, 6, 899
    # The huge terms swallow what comes between them, so any other order shows.
    data, updates = (
        np.zeros((3, 900, 4), np.float32),
        np.resize(np.float32([1e9, 1, -1e9, 1, 3]), places.shape),
    )
    expected, (outer, _, inner) = data.copy(), np.indices(places.shape)
    np.add.at(expected, (outer, places, inner), updates)
    graph = single("ScatterElements", data, places, updates, axis=1, reduction="add")
    assert_all_same(run(graph, device), [expected], 0)


def test_suppression_follows_a_chain_of_boxes_that_each_hide_the_next(device):
    left = np.arange(700, dtype=np.float32)
    boxes = np.stack([left * 0, left, left * 0 + 1, left + 4], -1)[None]
    assert_like_onnx_runtime(single("NonMaxSuppression", boxes, -left[None, None], [700], [0.5]), device)


@pytest.mark.parametrize(("most", "least_score"), [(20_000, 0.9), (300, 0.0), (50, 0.999)])
def test_suppression_among_more_boxes_than_one_merge_sorts(device, most, least_score):
    corner, extent = integers(0, 300, 1, 17_000, 2), integers(1, 40, 1, 2, 17_000).transpose(0, 2, 1)
    boxes = np.concatenate([corner, corner + extent], -1).astype(np.float32)
    scores = integers(0, 5000, 1, 2, 17_000, dtype=np.float32) / 5000
    graph = single("NonMaxSuppression", boxes, scores, [most], [0.31], floats(least_score))
    assert_like_onnx_runtime(graph, device)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("is_even", [True, False])
def test_sums_at_constant_places_need_no_routine_unless_a_few_get_most(device, columns, is_even):
    places = Fixed(integers(-20, 19, 2, 300, columns) * is_even)
    data, updates = normal(2, 20, columns), normal(2, 300, columns)
    updates[0, 0] = np.nan  # which a place with fewer updates than the most must not read
    graph = single("ScatterElements", data, places, updates, axis=1, reduction="add")
    session = assert_like_onnx_runtime_with_one_plan(graph.model(), [graph.feeds], device)
    assert (session.stats.launches == 1) == is_even


def test_a_fixed_graphs_messages_are_not_stored(device):
    graph = Graph()
    features = graph.input(normal(200, 8))
    sent = graph.add("Mul", graph.add("Gather", features, Fixed(integers(-200, 200, 2000))), normal(2000, 1))
    graph.add("ScatterND", features, Fixed(integers(0, 200, 2000, 1)), sent, reduction="add")
    assert assert_like_onnx_runtime_with_one_plan(graph.model(), [graph.feeds], device).stats.launches == 1


@pytest.mark.parametrize("index", [-201, 200])
def test_one_bad_index_among_many_constant_ones_names_its_node(cpu_device, index):
    places = integers(-200, 200, 2000)
    places[77] = index
    with pytest.raises(clinfer.ClinferError, match="Gather"):
        run(single("Gather", normal(200, 8), Fixed(places)), cpu_device)


@pytest.mark.parametrize("between", ["Identity", "Relu", "Softmax"])
def test_a_scatter_shares_its_kernel_with_no_other_reduction(gpu_family_device, between):
    graph = Graph()
    places, sent = graph.input(integers(0, 30, 70, 1)), graph.input(normal(70, 71))
    total = graph.add("ReduceSum", normal(30, 71, 60), [2], keepdims=0)
    first = graph.add(between, graph.add("ScatterND", total, places, sent, reduction="add"))
    second = graph.add("ScatterND", first, places, sent, reduction="add")
    graph.add("Add", second, graph.add("ReduceMax", normal(30, 71, 71), [2], keepdims=0))
    session = assert_like_onnx_runtime_with_one_plan(graph.model(), [graph.feeds], gpu_family_device)
    names = [kernel.name for kernel in inspect_session(session, graph.feeds).kernels]
    assert names.count("reduce") >= 4 + (between == "Softmax")


@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.uint32, np.int64, np.bool_])
@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_many_updates_combine_in_every_type(gpu_family_device, dtype, reduction):
    data, updates = (integers(-2, 3, rows, 4).astype(dtype) for rows in (30, 90))
    places, expected = integers(0, 29, 90, 1), data.copy()
    if dtype == np.float64:
        updates[5, 1] = np.nan
    with np.errstate(invalid="ignore"):
        getattr(np, {"add": "add", "mul": "multiply"}.get(reduction, reduction + "imum")).at(
            expected, places[:, 0], updates
        )
    graph = single("ScatterND", data, places, updates, reduction=reduction)
    assert_all_same(run(graph, gpu_family_device), [expected], 0)


@pytest.mark.parametrize("is_open", [False, True])
def test_messages_are_summed_as_they_are_made(gpu_family_device, is_open):
    graph, nodes, edges = Graph(), "nodes" if is_open else 500, "edges" if is_open else 80_000
    features = graph.input(normal(500, 8), [nodes, 8])
    senders, receivers = (graph.input(integers(0, 500, 80_000, *own), [edges, *own]) for own in ((), (1,)))
    sent = graph.add(
        "Mul", graph.add("Gather", features, senders), graph.input(normal(80_000, 1), [edges, 1])
    )
    graph.add("Relu", graph.add("ScatterND", features, receivers, sent, reduction="add"))
    session = assert_like_onnx_runtime_with_one_plan(graph.model(), [graph.feeds], gpu_family_device)
    *_, ranks, sums = inspect_session(session, graph.feeds).kernels
    assert ranks.name == "rank" and {*sums.nodes} == {"Gather_0", "Mul_1", "ScatterND_2", "Relu_3"}
    assert sums.flops < 10 * 80_000 * 8
    graph.feeds["in1"][7] = 500
    with pytest.raises(clinfer.ClinferError, match="Gather"):
        session.run(None, graph.feeds)


def test_layers_that_scatter_to_the_same_places_share_a_sort(gpu_family_device):
    graph = Graph()
    edges, sent = graph.input(integers(0, 9, 2, 200)), graph.input(normal(200, 4))
    sums = []
    for end, rows in (0, 9), (0, 9), (1, 9), (0, 12):
        places = graph.add("Expand", graph.add("Unsqueeze", graph.add("Gather", edges, end), [1]), [200, 4])
        sent = graph.add("Sin", sent)
        sums.append(graph.add("ScatterElements", normal(rows, 4), places, sent, reduction="add"))
    session = assert_like_onnx_runtime_with_one_plan(graph.model(*sums), [graph.feeds], gpu_family_device)
    assert [item.name for item in inspect_session(session, graph.feeds).kernels].count("tally") == 3
    graph.feeds["in0"][0, 7] = 10
    with pytest.raises(clinfer.ClinferError, match="ScatterElements"):
        session.run(None, graph.feeds)
