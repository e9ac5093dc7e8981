"""A compiled module follows every change of its weights."""

import itertools
import threading
import warnings

import pytest

from clinfer import ClinferError, ClinferWarning

torch = pytest.importorskip("torch")

from clinfer.pytorch import backend, compile_graph, weights  # noqa: E402
from clinfer.pytorch.weights import CheckCost, Snapshot  # noqa: E402

LAYOUTS = {
    "dense": lambda whole: whole,
    "channels last": lambda whole: whole.contiguous(memory_format=torch.channels_last),
    "transposed": lambda whole: whole.transpose(0, 3),
    "strided": lambda whole: whole[:, 1, :, ::2],
    "odd start": lambda whole: whole.flatten()[1:9],
    "odd length": lambda whole: whole.flatten()[:7],
    "scalar": lambda whole: whole[1, 0, 0, 1],
    "empty": lambda whole: whole[:0],
    "conjugate": lambda whole: whole.conj(),
}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(CheckCost, "_unsaid", threading.Semaphore())
    with torch.no_grad():
        yield


@pytest.fixture
def compiled(cpu_device):
    return lambda module, **options: torch.compile(
        module, backend="clinfer", options={"device": cpu_device, "fallback": "error", **options}
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8", "bool", "complex128"])
def test_a_write_to_any_one_element_is_noticed(layout, dtype):
    weight = LAYOUTS[layout](torch.zeros(2, 3, 2, 4, dtype=getattr(torch, dtype)))
    snapshot = Snapshot([weight], is_frozen=False)
    for place in itertools.product(*map(range, weight.shape)):
        weight.data[place] = 1
        assert not snapshot.matches([weight])
        weight.data[place] = 0
        if not weight.is_conj():  # that zero's imaginary part has the other sign
            assert snapshot.matches([weight])


def test_weights_that_several_threads_compare_are_compared_in_full(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    large = [torch.zeros(size, dtype=torch.uint8) for size in ((45 << 20) + 3, 5, 8 << 20)]
    snapshot = Snapshot(large, is_frozen=False)
    for weight in large:
        for start in range(0, len(weight), 4 << 20):
            for place in start - 1, start:
                weight.data[place] = 1
                assert not snapshot.matches(large)
                weight.data[place] = 0
    assert snapshot.matches(large)


@pytest.mark.parametrize("step", [1, 2])
def test_a_nan_is_no_change_and_the_sign_of_zero_is_one(step):
    weight = torch.tensor([float("nan"), 0, 0, 1])[::step]
    snapshot = Snapshot([weight], is_frozen=False)
    assert snapshot.matches([weight])
    weight.data[1] = -0.0
    assert not snapshot.matches([weight])


def test_the_same_memory_in_another_order_is_a_change():
    weight = torch.arange(16.0).reshape(2, 2, 2, 2)
    snapshot = Snapshot([weight], is_frozen=False)
    weight.data = weight.data.permute(0, 3, 1, 2)
    assert not snapshot.matches([weight])


def test_the_option_is_named_once_and_only_where_the_check_dominates():
    with warnings.catch_warnings(record=True, action="always") as said:
        cost = CheckCost()
        for check in [1, 1, 3] * 10:
            cost.note(check, 2)
        assert not said
        for cost in CheckCost(), CheckCost():
            for _ in range(20):
                cost.note(3, 2)
    assert ["frozen_weights" in str(each.message) for each in said] == [True]


def test_the_promise_is_true_or_false():
    with pytest.raises(ClinferError, match="frozen_weights is 'no'"):
        compile_graph(None, [], options={"frozen_weights": "no"})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_that_pytorch_does_not_count_are_followed(compiled, mode):
    with mode():
        layers = torch.nn.Sequential(torch.nn.Linear(80, 40), torch.nn.BatchNorm1d(40)).eval()
        ours, given, shared = compiled(layers), torch.randn(3, 80), layers[1].running_mean.numpy()
        ours(given)
        layers[0].weight.data[3, 5] += 9
        torch.testing.assert_close(ours(given), layers(given), rtol=1e-4, atol=1e-4)
        shared[-1] = 7
        torch.testing.assert_close(ours(given), layers(given), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_weights_that_are_left_inside_the_graph_are_followed(cpu_device):
    layer, given = torch.nn.Linear(80, 40), torch.randn(3, 80)
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    graph.graph.output_node().args = (graph.graph.output_node().args,)
    graph.recompile()
    ours = compile_graph(graph, [given], options={"device": cpu_device, "fallback": "error"})
    ours(given)
    layer.weight.data[3, 5] += 9
    torch.testing.assert_close(ours(given)[0], layer(given), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_only_weights_that_are_not_frozen_are_compared(compiled, frozen, monkeypatch):
    layer, given, compared, exports = torch.nn.Linear(8, 4), torch.randn(3, 8), [], []
    equal, export = weights._are_equal, backend.export
    monkeypatch.setattr(backend, "export", lambda *arguments: exports.append(1) or export(*arguments))
    ours = compiled(layer, frozen_weights=frozen)
    ours(given)
    clock = itertools.cycle([0, 9, 10])  # of each call: its start, the check's end, and its own
    monkeypatch.setattr(backend, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(weights, "_are_equal", lambda *pair: compared.append(1) or equal(*pair))
    with warnings.catch_warnings(record=True, action="always", category=ClinferWarning) as said:
        found = [ours(given) for _ in range(10)]
    hints = sum("frozen_weights" in str(each.message) for each in said)
    assert (len(compared), hints, len(exports)) == ((0, 0, 1) if frozen else (10, 1, 1))
    torch.testing.assert_close(found[-1], layer(given), rtol=1e-4, atol=1e-4)
