from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

from clinfer.device import copying
from clinfer.device.context import open_context

GUARD = 77


@pytest.fixture(params=["compiled", "numpy"])
def either_way(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(copying, "_compiled_copy", lambda: None)
    elif copying._compiled_copy() is None:
        pytest.skip("there is no C compiler")
    monkeypatch.setattr(copying, "_helpers", lambda: 3)


def check_a_random_copy(seed):
    random, copies, checks = np.random.default_rng(seed), [], []
    for number in range(random.integers(1, 4)):
        height, width = random.integers(900, 1300, 2) if number == 0 else random.integers(1, 600, 2)
        plane = random.integers(0, 256, (height, width + random.integers(0, 70)), np.uint8)[:, :width]
        rows = np.flatnonzero(np.arange(height) % 5 < 4) if random.random() < 0.5 else None
        expected = plane if rows is None else plane[rows]
        start = random.integers(1, 130)
        memory = np.full(start + expected.size + 130, GUARD, np.uint8)
        copies.append((plane, rows, memory[start:-130].reshape(expected.shape)))
        checks.append((memory, np.pad(expected.reshape(-1), (start, 130), constant_values=GUARD)))
    copying.copy_rows(copies, alone=seed % 5 == 0)
    for memory, expected in checks:
        np.testing.assert_array_equal(memory, expected)


def test_rows_of_any_length_and_alignment_arrive_and_nothing_else_is_written(either_way):
    for seed in range(30):
        check_a_random_copy(seed)


def test_threads_may_copy_at_once(either_way):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check_a_random_copy, range(100, 160)))


@pytest.mark.parametrize("size", [1, (1 << 19) + 1, 3 << 20])
def test_flat_bytes_arrive(either_way, size):
    source, target = np.random.default_rng(0).integers(1, 256, size, np.uint8), np.zeros(size, np.uint8)
    copying.copy_bytes(source, target)
    np.testing.assert_array_equal(target, source)


def test_what_is_said_to_be_sent_on_has_reached_the_device(cpu_device):
    context, source = (
        open_context(cpu_device),
        np.random.default_rng(0).integers(1, 256, 20_000_003, np.uint8),
    )
    staged, arrived = np.zeros_like(source), np.zeros_like(source)
    buffer = cl.Buffer(context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=arrived)
    sent = copying.copy_and_send(source, staged, context.queue.int_ptr, buffer.int_ptr)
    cl.enqueue_copy(context.queue, arrived, buffer)
    assert sent == source.size * copying.has_helpers()
    assert (staged == source).all() and (arrived[:sent] == source[:sent]).all()
    assert not arrived[sent:].any()
