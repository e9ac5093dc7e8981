"""PyTorch modules, with eager PyTorch as the judge."""

import subprocess
import sys
import warnings
from importlib.metadata import entry_points

import pytest

import clinfer
from clinfer import ClinferError, ClinferWarning


def test_the_back_end_is_registered_and_a_missing_pytorch_gives_the_install_command():
    (entry,) = entry_points(group="torch_dynamo_backends", name="clinfer")
    assert entry.load().__name__ == "compile_graph"
    script = "import sys; sys.modules['torch'] = None; from clinfer import *; from_torch(None, None)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install '.[torch]'" in done.stderr.splitlines()[-1]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield torch


@pytest.fixture
def strict(cpu_device):
    return {"device": cpu_device, "fallback": "error"}


@pytest.fixture
def layers(torch):
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()).eval()


def assert_same(ours, theirs):
    sys.modules["torch"].testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_timm_classifier_matches_eager_pytorch(torch, strict):
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = torch.randn(2, 3, 96, 96)
    session = clinfer.from_torch(model, images, open_axes={"x": [0]}, **strict)
    assert_same(session(images), model(images))
    assert_same(session(images[:1]), model(images[:1]))
    assert_same(torch.compile(model, backend="clinfer", options=strict)(images), model(images))


@pytest.mark.slow
def test_a_transformers_encoder_matches_eager_pytorch_at_any_length(torch, strict):
    transformers, name = pytest.importorskip("transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        ["A cat.", "It sat on the mat."],
        ["One", "Two of them", "and a third, longer than both."],
        ["Hi"],
    ]
    batches = [tokenize(each, padding=True, return_tensors="pt") for each in texts]
    session = clinfer.from_torch(model, batches[0], open_axes=dict.fromkeys(batches[0], (0, 1)), **strict)
    compiled = torch.compile(model, backend="clinfer", options=strict)
    for batch in batches:
        expected = model(**batch)
        for found in (session(**batch), compiled(**batch)):
            assert type(found) is type(expected)
            assert_same(dict(found), dict(expected))


@pytest.mark.slow
def test_a_compiled_module_follows_new_sizes_and_changed_weights(torch, layers, strict):
    compiled = torch.compile(layers, backend="clinfer", options=strict)
    for rows in (2, 5, 7):
        given = torch.randn(rows, 8)
        assert_same(compiled(given), layers(given))
    layers[0].weight.mul_(2)
    layers[1].running_mean.add_(1)
    assert_same(compiled(given), layers(given))
    with torch.enable_grad(), pytest.raises(ClinferError, match="no gradients"):
        (compiled(given).relu_() + layers(given)).sum().backward()


@pytest.mark.slow
def test_a_module_that_trains_stays_in_pytorch_with_a_warning(torch, layers, cpu_device):
    compiled = torch.compile(layers[:2].train(), backend="clinfer", options={"device": cpu_device})
    with pytest.warns(ClinferWarning, match=r"\.eval\(\)"):
        compiled(torch.randn(4, 8))
    assert layers[1].num_batches_tracked == 1


@pytest.mark.slow
def test_graph_breaks_numbers_and_changes_in_place_keep_their_meaning(torch, cpu_device):
    def function(values, factor, total):
        scaled = values.softmax(-1) * factor
        if scaled.sum() > 5:
            scaled = -scaled
        total += scaled
        return scaled.t(), values.shape[0] * 2

    compiled = torch.compile(function, backend="clinfer", options={"device": cpu_device, "fallback": "allow"})
    for rows, factor in ((2, 1.5), (3, 2.5), (4, 0.5), (4, 3)):
        values, ours, theirs = torch.randn(rows, 4), torch.ones(rows, 4), torch.ones(rows, 4)
        assert_same((compiled(values, factor, ours), ours), (function(values, factor, theirs), theirs))


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer_layers_run_on_the_device(torch, strict, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = torch.nn.TransformerEncoderLayer(
        16, 2, 32, 0, activation, batch_first=True, norm_first=norm_first
    )
    for weight in layer.eval().parameters():
        weight.normal_(0, 0.3)
    later, padding = torch.ones(5, 5).triu(1).bool(), torch.arange(5) >= torch.tensor([[3], [5]])

    def function(x):
        masked = layer(x, later), layer(x, src_key_padding_mask=padding), layer(x, later, padding)
        return layer(x), *masked, *layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)

    given = torch.randn(2, 5, 16)
    assert_same(torch.compile(function, backend="clinfer", options=strict)(given), function(given))


@pytest.mark.slow
def test_complex_tensors_cross_and_a_mode_is_no_obstacle(torch, monkeypatch):
    def function(real, spectrum):
        return torch.fft.rfft(real) * spectrum, spectrum.abs()

    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    given = torch.randn(2, 8), torch.randn(2, 5, dtype=torch.cfloat)
    compiled = torch.compile(function, backend="clinfer", mode="reduce-overhead")
    with warnings.catch_warnings(action="error", category=ClinferWarning):
        for _ in range(2):
            assert_same(compiled(*given), function(*given))


@pytest.mark.slow
def test_a_result_that_is_a_view_of_an_argument_stays_one(torch, strict):
    given = torch.zeros(3, 4)
    column, total = torch.compile(lambda x: (x.t()[1], x + 1), backend="clinfer", options=strict)(given)
    column += 5
    assert (given.tolist(), total.tolist()) == ([[0, 5, 0, 0]] * 3, [[1] * 4] * 3)


@pytest.mark.slow
def test_a_result_keeps_its_order_in_memory(torch, strict):
    def function(x):
        return (x + 1).permute(1, 2, 0)

    compiled = torch.compile(function, backend="clinfer", options=strict)
    for given in torch.randn(2, 3, 4), torch.randn(5, 2, 3):
        assert_same(compiled(given), function(given))
        assert compiled(given).stride() == function(given).stride()


@pytest.mark.slow
def test_a_session_is_in_evaluation_mode_and_leaves_the_modules_mode_alone(torch, layers, strict):
    given = torch.randn(4, 8)
    expected = layers(given)
    session = clinfer.from_torch(layers.train(), given, **strict)
    assert all(part.training for part in layers.modules())
    layers[0].weight.zero_()
    assert_same(session(given), expected)
    assert_same(session.run(None, {"input": given})[0], expected.numpy())
    with pytest.raises(ClinferError, match=r"shape \[5, 8\]"):
        session(torch.randn(5, 8))


@pytest.mark.slow
def test_mistakes_are_named(torch, layers):
    given = torch.randn(1, 8)
    for inputs, options, message in [
        ((given, given), {}, "don't fit"),
        (given, {"precison": "fp16"}, "no option 'precison'"),
        (given, {"open_axes": {"x": [0]}}, r"inputs are \['input'\]"),
        (given, {"open_axes": {"input": [0]}}, "at least 2"),
        (torch.randn(1, 9), {}, "could not export"),
    ]:
        with pytest.raises(ClinferError, match=message):
            clinfer.from_torch(layers, inputs, **options)


@pytest.mark.slow
def test_a_size_that_takes_another_branch_is_refused(torch, strict):
    class Windows(torch.nn.Module):
        def forward(self, x):
            if x.shape[1] % 4:
                x = torch.nn.functional.pad(x, (0, -x.shape[1] % 4))
            return torch.nn.functional.avg_pool1d(x, 4)

    session = clinfer.from_torch(Windows(), torch.randn(2, 8), open_axes={"x": [0, 1]}, **strict)
    for given in torch.randn(1, 4), torch.randn(3, 12):
        assert_same(session(given), Windows()(given))
    for call in session, lambda x: session.run(None, {"x": x.numpy()}):
        with pytest.raises(ClinferError, match=r"10 on axis 1 of 'x'.*test_pytorch\.py, line"):
            call(torch.randn(2, 10))
