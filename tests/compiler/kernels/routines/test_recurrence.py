"""LSTM, GRU and RNN: in one work-group, spread over a launch for each step, and over one for all."""

from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer.runtime.plan import launches_in
from clinfer.runtime.precautions import CHAIN
from tests.compiler.ops.models import (
    Fixed,
    Graph,
    HalfResults,
    assert_all_same,
    assert_like_onnx_runtime,
    assert_like_onnx_runtime_with_one_plan,
    normal,
    on_onnx_runtime,
    single,
)
from tests.small_models import GPU, NVIDIA, plan


@pytest.mark.parametrize(
    ("cell", "hidden", "attributes"),
    [
        ("LSTM", 8, {"direction": "bidirectional", "clip": 0.9}),
        (
            "LSTM",
            6,
            {
                "activations": ["HardSigmoid", "Softsign", "Elu"],
                "activation_alpha": [0.2, 0.7],
                "activation_beta": [0.5],
            },
        ),
        ("GRU", 5, {"direction": "reverse"}),
        ("GRU", 16, {"linear_before_reset": 1}),
        (
            "RNN",
            3,
            {"direction": "bidirectional", "activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3]},
        ),
    ],
)
def test_recurrences_stop_at_each_sequence_s_end(device, cell, hidden, attributes):
    ways = 1 + (attributes.get("direction") == "bidirectional")
    width = hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]
    weights = [Fixed(normal(ways, *shape) / 2) for shape in ((width, 4), (width, hidden), (2 * width,))]
    states = [*normal(2, ways, 3, hidden), Fixed(normal(ways, 3 * hidden))][: 3 if cell == "LSTM" else 1]
    operands = normal(6, 3, 4), *weights, np.array([6, 1, 4], np.int32), *states
    graph = single(cell, *operands, hidden_size=hidden, outputs=2 + (cell == "LSTM"), **attributes)
    assert_like_onnx_runtime(graph, device, 1e-4)


def test_sequences_that_share_a_core_stay_apart_at_any_batch(cpu_device):
    def batch_of(size):
        graph, lengths = Graph(), np.arange(size, dtype=np.int32) % 5 + 1
        weights = [
            Fixed(np.sin(np.arange(48 * depth, dtype=np.float32)).reshape(1, 48, -1) / 2) for depth in (4, 16)
        ]
        x = graph.input(normal(5, size, 4), [5, "n", 4])
        graph.add("GRU", x, *weights, None, graph.input(lengths, ["n"]), hidden_size=16, outputs=2)
        return graph

    all_feeds = [batch_of(size).feeds for size in (1, 3, 7, 67)]
    assert_like_onnx_runtime_with_one_plan(batch_of(1).model(), all_feeds, cpu_device, 1e-4)


def wide(cell, hidden, direction, steps=5, batch=3, is_open=False, first=1.0):
    """With states to start from, and sequences of different lengths."""
    cell, _, resets_first = cell.partition(", ")
    graph, ways = Graph(), 1 + (direction == "bidirectional")
    width = hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]
    n, length = ("n", "length") if is_open else (batch, steps)
    x = graph.input(normal(steps, batch, 4), [length, n, 4])
    weights = normal(ways, width, 4), normal(ways, width, hidden) / hidden**0.5, normal(ways, 2 * width) / 2
    lengths = graph.input(steps - np.arange(batch, dtype=np.int32) % steps, [n])
    states = [
        graph.input(first * state, [ways, n, hidden])
        for state in normal(2, ways, batch, hidden)[: 1 + (cell == "LSTM")]
    ]
    # Large ones would make some cells magnify any rounding from step to step.
    peepholes = [Fixed(normal(ways, 3 * hidden) / 4)] * (cell == "LSTM")
    options = {"hidden_size": hidden, "direction": direction} | (
        {"linear_before_reset": int(not resets_first)} if cell == "GRU" else {}
    )
    graph.add(cell, x, *map(Fixed, weights), lengths, *states, *peepholes, outputs=len(states) + 1, **options)
    return graph


def assert_right(device, precision, *arguments, sizes, **options):
    """One plan serves all the sizes, which are open if there are several."""
    graphs = [wide(*arguments, *size, is_open=len(sizes) > 1) for size in sizes]
    model = graphs[0].model()
    session = clinfer.InferenceSession(model, device=device, precision=precision, fallback="error", **options)
    for graph in graphs * 2:
        results = session.run(None, graph.feeds)
        results = HalfResults(results) if precision == "fp16" else results
        assert_all_same(results, on_onnx_runtime(model, graph.feeds), 1e-4)
    return session


WIDE = [
    ("LSTM", 190, "bidirectional", "fp16", [(5, 3), (1, 1), (4, 41)]),
    ("GRU", 160, "reverse", "fp32", [(5, 3)]),
    ("GRU, reset first", 150, "bidirectional", "fp32", [(5, 3), (1, 1), (3, 9)]),
    ("RNN", 300, "forward", "fp32", [(3, 1)]),
]


@pytest.mark.parametrize(("cell", "hidden", "direction", "precision", "sizes"), WIDE)
def test_a_wide_recurrence_takes_a_launch_for_each_step(
    gpu_family_device, cell, hidden, direction, precision, sizes
):
    session = assert_right(gpu_family_device, precision, cell, hidden, direction, sizes=sizes)
    assert session.stats.launches > 2 * sum(steps for steps, _ in sizes)


@pytest.mark.parametrize(("cell", "hidden", "threads"), [("LSTM", 328, 2), ("GRU, reset first", 368, 1)])
def test_cores_share_a_wide_layer_s_units(cpu_device, cell, hidden, threads):
    device = replace(cpu_device, capabilities=replace(cpu_device.capabilities, compute_units=5))
    sizes = [(9, 1), (1, 2), (4, 19)]
    session = assert_right(device, "fp32", cell, hidden, "reverse", sizes=sizes, threads=threads)
    assert session.stats.launches > 2 * sum(steps for steps, _ in sizes)


@pytest.mark.nvidia
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("cell", "hidden", "direction", "sizes"),
    [
        ("LSTM", 20, "bidirectional", [(5, 3), (1, 1), (4, 2500)]),
        ("LSTM", 190, "bidirectional", [(50, 3), (1, 1), (4, 141)]),
        ("GRU", 128, "reverse", [(9, 3)]),
        ("LSTM", 1024, "bidirectional", [(9, 32)]),
        ("RNN", 2300, "forward", [(3, 2)]),
    ],
)
def test_weights_stay_in_registers_where_they_fit(nvidia_device, precision, cell, hidden, direction, sizes):
    assert_right(nvidia_device, precision, cell, hidden, direction, sizes=sizes)


@pytest.mark.nvidia
def test_a_state_too_large_for_halves_is_multiplied_as_floats(nvidia_device):
    graph = wide("GRU", 64, "forward", first=1e6)
    session = clinfer.InferenceSession(graph.model(), device=nvidia_device, precision="fp16")
    assert all(np.isfinite(result).all() for result in session.run(None, graph.feeds))


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize("size", [1.0, 6e4])
def test_a_narrow_one_in_halves_takes_inputs_of_any_size(portable_device, size):
    graph = wide("GRU", 8, "forward")
    graph.feeds["in0"] = np.sign(graph.feeds["in0"]) * np.float32(size)
    session = clinfer.InferenceSession(graph.model(), device=portable_device, precision="fp16")
    results = HalfResults(session.run(None, graph.feeds))
    assert_all_same(results, on_onnx_runtime(graph.model(), graph.feeds))
    assert bool(session._engine.plans.precautions.wide) == (size > 1)


@pytest.mark.parametrize(
    ("record", "names", "in_turns"),
    [
        (GPU, ["lstm"], True),
        (replace(NVIDIA, chains=True), ["mark_as_missing", "lstm"], False),
        (replace(NVIDIA, chains=True, avoided_variants=(CHAIN,)), ["lstm"], True),
    ],
)
def test_work_groups_wait_for_each_other_only_where_that_is_known_to_work(record, names, in_turns):
    launches = [*launches_in(plan(wide("LSTM", 256, "forward").model(), record).plan)]
    own = [launch for launch in launches if launch.choice == "recurrence"]
    assert [launch.name for launch in own] == names and (own[-1].turn_items is not None) == in_turns
