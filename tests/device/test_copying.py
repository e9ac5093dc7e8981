from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

from clinfer import ClinferError
from clinfer.device import copying
from clinfer.device.context import open_context

GUARD = 77


@pytest.fixture(params=["compiled", "numpy"])
def either_way(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(copying, "_library", lambda: None)
    elif copying._library() is None:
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


@pytest.mark.parametrize("helpers", [0, 3])
@pytest.mark.parametrize(
    "legs, size", [(1, 20_000_003), (1, 700_001), (3, 3_000_001), (4, 100), (5, 500_000)]
)
def test_each_leg_gets_its_part_of_what_is_sent_on(cpu_device, legs, size, helpers, monkeypatch):
    if copying._library() is None:
        pytest.skip("there is no C compiler")
    monkeypatch.setattr(copying, "_helpers", lambda: helpers)
    context, source = (
        open_context(cpu_device),
        np.random.default_rng(0).integers(1, 256, (legs, size), np.uint8),
    )
    staged, arrived = np.zeros(source.size, np.uint8), np.zeros_like(source)
    buffers = [cl.Buffer(context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=part) for part in arrived]
    queues = [*(cl.CommandQueue(context.cl) for _ in range(legs - 1)), context.queue]
    route = [
        copying.Leg(queue.int_ptr, buffer.int_ptr) for queue, buffer in zip(queues, buffers, strict=True)
    ]
    copying.Route(staged, route, as_halves=False).send(source)
    for part, buffer in zip(arrived, buffers, strict=True):
        cl.enqueue_copy(context.queue, part, buffer)
    np.testing.assert_array_equal(arrived, source)


def test_a_write_that_fails_is_an_error(cpu_device):
    if copying._library() is None:
        pytest.skip("there is no C compiler")
    context, source = open_context(cpu_device), np.ones(4 << 20, np.uint8)
    short = cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, 1 << 10)
    with pytest.raises(ClinferError, match="copying an input"):
        copying.Route(
            source.copy(), [copying.Leg(context.queue.int_ptr, short.int_ptr)], as_halves=False
        ).send(source)
