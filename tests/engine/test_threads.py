"""A CPU session launches no more work-groups than it may use cores."""

import numpy as np
import pytest

import clinfer
import clinfer.ort
from clinfer import host
from clinfer.device.launch import LaunchTable
from clinfer.tools.inspection import inspect_session
from tests.compiler.ops.models import on_onnx_runtime
from tests.networks import assert_close, assorted, mobilenet


@pytest.fixture
def groups(monkeypatch):
    """The work-groups of each launch that is set up."""
    counts, fill = [], LaunchTable.fill

    def noting(table, rows, *rest):
        counts.extend(items // size for _, items, size in rows)
        fill(table, rows, *rest)

    monkeypatch.setattr(LaunchTable, "fill", noting)
    return counts


def test_one_thread_gives_the_same_bits_from_the_same_kernels(cpu_device, groups):
    graph, outputs = assorted()
    model = graph.model(*outputs)
    everywhere = clinfer.InferenceSession(model, device=cpu_device).run(None, graph.feeds)
    assert max(groups) > 2
    groups.clear()
    session = clinfer.InferenceSession(model, device=cpu_device, threads=1)
    for ours, theirs in zip(session.run(None, graph.feeds), everywhere, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert (set(groups), session.stats.kernels_built) == ({1}, 0)
    assert inspect_session(session, graph.feeds, repeats=1).kernels


def test_a_quota_holds_by_default(cpu_device, groups, monkeypatch):
    monkeypatch.setattr(host, "cpu_quotas", lambda: [1])
    graph = mobilenet()
    outputs = clinfer.InferenceSession(graph.model(), device=cpu_device, threads=8).run(None, graph.feeds)
    assert_close(outputs, on_onnx_runtime(graph.model(), graph.feeds))
    assert set(groups) == {1}


def test_onnx_runtimes_option_is_honoured(groups, monkeypatch):
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    options, graph = clinfer.ort.SessionOptions(), mobilenet()
    options.intra_op_num_threads = 1
    clinfer.ort.InferenceSession(graph.model().SerializeToString(), options).run(None, graph.feeds)
    assert set(groups) == {1}


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_count_that_is_none_is_refused(threads):
    with pytest.raises(clinfer.ClinferError, match="whole number"):
        clinfer.InferenceSession(b"", threads=threads)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, []),
        ({"cpu.max": "150000 100000"}, [2]),
        ({"pod/box/cpu.max": "max 100000", "pod/cpu.max": "20000 100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, [4]),
    ],
)
def test_quotas_are_read_from_both_kinds_of_control_group(tmp_path, files, cores):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": "0::/pod/box"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.cpu_quotas(tmp_path) == cores
