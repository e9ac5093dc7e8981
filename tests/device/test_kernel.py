"""Kernels outside any plan, and the reading of their results."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.device.kernel import Kernel, floats, ints, upload_table
from clinfer.engine.session import engine_of
from tests.small_models import lookup, reference

SOURCE = """
kernel void scale(global const float *x, global const float *bias, global float *y, int n, float by) {
    int at = get_global_id(0);
    if (at < n) y[at] = by * x[at] + bias[0];
}"""


@pytest.fixture(params=["shared memory", "card"])
def session(request, cpu_device):
    card = replace(cpu_device.capabilities, shares_host_memory=False, maps_in_place=False)
    return InferenceSession(
        lookup(), device=cpu_device.restricted(card) if request.param == "card" else cpu_device
    )


def scaling(session):
    """Gives a function that queues a run and a kernel after it, and in turn gives the wait for the result."""
    link = engine_of(session).link
    kernel, bias = Kernel(link, SOURCE, "scale"), upload_table(link, np.float32([1]))

    def start(ids):
        (rows,) = session.run_on_device(None, {"ids": np.int64(ids)})
        result = link.empty(rows.shape, rows.dtype)
        kernel.launch(4 * len(ids), rows, bias, result, ints(4 * len(ids)), floats(2))
        return link.download_later([result], [rows])

    return start


def test_many_reads_may_be_under_way_and_each_result_is_the_callers(session):
    start, requests = scaling(session), [[number % 7] * (1 + number % 5) for number in range(20)]
    for _ in range(2):
        results = [finish()[0] for finish in [*map(start, requests)]]
        start([6])()
        for ids, result in zip(requests, results, strict=True):
            np.testing.assert_allclose(result, 2 * reference(lookup(), {"ids": np.int64(ids)})[0] + 1, 1e-6)


def test_a_result_computed_from_a_failed_run_is_an_error_and_the_next_is_not(session):
    start = scaling(session)
    bad, good = start([7]), start([1])
    assert good()[0].shape == (1, 4)
    with pytest.raises(ClinferError, match="out of range"):
        bad()


def test_the_sessions_stats_count_the_launch_and_the_read(session):
    start, before = scaling(session), session.stats
    start([1, 2])()
    assert session.stats.launches - before.launches == 2
    assert session.stats.bytes_from_device - before.bytes_from_device == 32
