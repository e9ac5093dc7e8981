"""ONNX Runtime runs on an emulated CPU without VNNI, where its sums of bytes saturate."""

import pickle
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from clinfer import InferenceSession, host
from clinfer.engine.session import engine_of
from clinfer.tools import verification
from tests.compiler.ops.models import MICROSOFT, Fixed, Graph, floats, integers, normal, single

_CHILD = """
import pickle, sys
from clinfer import host
from clinfer.runtime.host_engines import ENGINES, open_onnx_runtime
host.byte_dot = lambda: ""  # the emulator passes on the real CPU's flags
def both(model, feeds):
    return open_onnx_runtime(model).run(None, feeds), ENGINES["ONNX Runtime"](model)([*feeds.values()])
pickle.dump({name: both(*case) for name, case in pickle.load(sys.stdin.buffer).items()}, sys.stdout.buffer)
"""

CODES = integers(128, 256, 8, 64, dtype=np.uint8)
WEIGHTS = integers(64, 128, 64, 16, dtype=np.int8)
ZERO, SIGNED_ZERO = Fixed(np.array(3, np.uint8)), Fixed(np.array(-2, np.int8))


def _lstm():
    """Both weights have one zero point."""
    graph = Graph(17)
    weights = [Fixed(integers(-127, 128, 1, depth, 64, dtype=np.int8)) for depth in (64, 16)]
    scale, zero = Fixed(floats(0.002)), graph._name_of(Fixed(np.zeros(1, np.int8)))
    operands = [normal(5, 1, 64), *weights, *[None] * 5, scale, zero, scale, zero]
    graph.add("DynamicQuantizeLSTM", *operands, domain=MICROSOFT, hidden_size=16)
    return graph


def _dynamic():
    graph = Graph()
    codes, _, zero = graph.add("DynamicQuantizeLinear", normal(8, 64), outputs=3)
    graph.add("MatMulInteger", codes, Fixed(WEIGHTS), zero)
    return graph


def _in_a_branch():
    graph = Graph()
    codes, weights = graph.input(CODES), graph._name_of(Fixed(WEIGHTS))
    branches = {}
    for name in ("then_branch", "else_branch"):
        branch = Graph(prefix=name)
        branches[name] = branch.graph(branch.add("MatMulInteger", codes, weights))
    graph.add("If", np.array(True), **branches)
    return graph


def _qlinear(op, codes, weights, **attributes):
    return single(op, codes, 0.01, ZERO, Fixed(weights), 0.01, SIGNED_ZERO, 1.0, ZERO, **attributes)


def cases():
    gemm = (CODES, 0.01, ZERO, Fixed(WEIGHTS), 0.01, SIGNED_ZERO)
    return {
        "lstm": _lstm(),
        "dynamic": _dynamic(),
        "branch": _in_a_branch(),
        "no zero points": single("MatMulInteger", CODES, Fixed(WEIGHTS)),
        "product": _qlinear("QLinearMatMul", CODES, WEIGHTS),
        "convolution": _qlinear("QLinearConv", CODES.reshape(1, 64, 2, 4), WEIGHTS.reshape(16, 64, 1, 1)),
        "gemm": single("QGemm", *gemm, domain=MICROSOFT),
        "fused": single("DynamicQuantizeMatMul", normal(8, 64), Fixed(WEIGHTS), 0.01, domain=MICROSOFT),
        "signed": single("MatMulInteger", CODES.view(np.int8), Fixed(WEIGHTS)),
    }


@pytest.fixture(scope="module")
def on_haswell():
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    emulator = shutil.which("qemu-x86_64") or pytest.skip("needs QEMU")
    given = {name: (graph.model().SerializeToString(), graph.feeds) for name, graph in cases().items()}
    command = [emulator, "-cpu", "Haswell", sys.executable, "-c", _CHILD]
    done = subprocess.run(command, input=pickle.dumps(given), capture_output=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


@pytest.mark.parametrize("name", [name for name in cases() if name != "lstm"])
def test_the_hosts_sums_are_the_devices(on_haswell, cpu_device, name):
    graph = cases()[name]
    (exact,) = InferenceSession(graph.model().SerializeToString(), device=cpu_device).run(None, graph.feeds)
    (as_written,), (ours,) = on_haswell[name]
    np.testing.assert_allclose(ours, exact, rtol=1e-5, atol=1e-5)
    assert np.allclose(as_written, exact, rtol=0.01) == (name == "signed")


def test_a_quantised_lstm_is_near_its_float_form(on_haswell, cpu_device):
    quantised = _lstm()
    stored = [array for array in map(onnx.numpy_helper.to_array, quantised.weights) if array.ndim == 3]
    weights = (Fixed(array.transpose(0, 2, 1) * np.float32(0.002)) for array in stored)
    graph = single("LSTM", *quantised.feeds.values(), *weights, hidden_size=16)
    (exact,) = InferenceSession(graph.model().SerializeToString(), device=cpu_device).run(None, graph.feeds)
    (as_written,), (ours,) = on_haswell["lstm"]
    assert np.abs(ours - exact).max() < 0.02 < np.abs(as_written - exact).max()


def test_verify_judges_by_unsigned_weights_without_vnni(cpu_device, monkeypatch):
    graph, judged = _dynamic(), []
    session = InferenceSession(graph.model().SerializeToString(), device=cpu_device)
    judge = verification._on_onnx_runtime
    monkeypatch.setattr(host, "byte_dot", lambda: "")
    monkeypatch.setattr(
        verification, "_on_onnx_runtime", lambda *given: judged.append(given[0]) or judge(*given)
    )
    assert verification.verify(session, graph.feeds).agrees
    model = onnx.load_from_string(judged[0]).graph
    types = {tensor.name: tensor.data_type for tensor in model.initializer}
    assert types[model.node[-1].input[1]] == onnx.TensorProto.UINT8


@pytest.mark.parametrize("why", ["fed weights", "too large", "unsigned"])
def test_verify_keeps_to_the_users_file_where_a_copy_is_no_use(cpu_device, monkeypatch, why):
    weights = WEIGHTS.view(np.uint8) if why == "unsigned" else WEIGHTS
    graph = single("MatMulInteger", CODES // 4, Fixed(weights))
    if why == "fed weights":
        graph.inputs.append(onnx.helper.make_tensor_value_info("weight0", onnx.TensorProto.INT8, [64, 16]))
        graph.feeds["weight0"] = -WEIGHTS
    if why == "too large":
        monkeypatch.setattr(verification, "_LARGEST_PROTO", 100)
    session = InferenceSession(saved := graph.model().SerializeToString(), device=cpu_device)
    monkeypatch.setattr(host, "byte_dot", lambda: "")
    assert verification._original(engine_of(session).plans, graph.feeds) == saved
    assert verification.verify(session, graph.feeds).agrees
