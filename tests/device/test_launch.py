"""Under a watchdog, long launches go in pieces, and nothing between two flushes is long either."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.device import api, context
from clinfer.device.describe import capabilities_of
from clinfer.device.launch import LaunchTable
from clinfer.tools.inspection import inspect_session
from tests.small_models import GPU, assert_close, make_feeds, parse_model, reference
from tests.stored.made_up import LISTING


def jobs_of(cpu_device, monkeypatch, launches, *, replays=1, **record):
    """For each job, the kernel, first work-item and size of its launches. Work-groups have 10 items."""
    jobs = [[]]

    def enqueue(table, first, end):
        jobs[-1] += [*map(tuple, table._rows[first:end, [0, 5, 1]].tolist())]

    monkeypatch.setattr(LaunchTable, "_enqueue", enqueue)
    monkeypatch.setattr(api, "flush", lambda _: jobs.append([]))
    table = LaunchTable(context.open_context(cpu_device), replace(GPU, compute_units=2, **record), 1)
    table.fill([(kernel, items, 10) for kernel, (items, _) in enumerate(launches)], [w for _, w in launches])
    for _ in range(replays):
        table.replay()
    return jobs


def test_a_long_launch_goes_in_pieces_of_whole_work_groups(cpu_device, monkeypatch):
    jobs = jobs_of(cpu_device, monkeypatch, [(10, 10), (110, 250), (10, 10)], launch_flops=100)
    assert jobs == [[(0, 0, 10), (1, 0, 40)], [(1, 40, 40)], [(1, 80, 30), (2, 0, 10)], []]


def test_no_piece_leaves_units_idle(cpu_device, monkeypatch):
    jobs = jobs_of(cpu_device, monkeypatch, [(30, 10**6)], launch_flops=100)
    assert jobs == [[(0, 0, 20)], [(0, 20, 10)], []]


@pytest.mark.parametrize(
    ("record", "lengths"),
    [
        ({}, [7]),
        ({"flush_every": 4}, [4, 3]),
        ({"launch_flops": 10**4}, [7]),
        ({"launch_flops": 130}, [3, 3, 1, 0]),
        ({"launch_flops": 10**4, "flush_every": 2}, [2, 2, 2, 1]),
    ],
)
def test_short_launches_count_together(cpu_device, monkeypatch, record, lengths):
    assert [*map(len, jobs_of(cpu_device, monkeypatch, [(10, 40)] * 7, **record))] == lengths


def test_so_do_the_trips_of_a_loop(cpu_device, monkeypatch):
    jobs = jobs_of(cpu_device, monkeypatch, [(10, 10)], replays=7, launch_flops=100)
    assert [*map(len, jobs)] == [3, 3, 1]


@pytest.mark.parametrize(
    ("vendor", "name", "integrated", "is_watched"),
    [
        ("Mesa", "Mali-G31 (Panfrost)", True, True),
        ("Mesa", "FD618", True, True),
        ("Intel(R) Corporation", "Intel(R) UHD Graphics", True, True),
        ("Intel(R) Corporation", "Intel(R) Arc(TM) A750 Graphics", False, False),
        ("Advanced Micro Devices, Inc.", "gfx90c", True, True),
        ("Advanced Micro Devices, Inc.", "gfx1100", False, False),
    ],
)
def test_small_gpus_are_watched_and_cards_are_not(vendor, name, integrated, is_watched):
    listing = replace(LISTING, vendor=vendor, name=name, shares_host_memory=integrated)
    assert bool(capabilities_of(listing, {}).launch_flops) == is_watched


@pytest.fixture
def watched(gpu_family_device):
    return gpu_family_device.restricted(replace(gpu_family_device.capabilities, launch_flops=64))


ONE = "one = Constant<value_int = 1>() k = Constant<value_ints = [5]>()"
SPLIT = {
    "product": ("float[n, 40] x, float[40, 200] W", "a = MatMul(x, W) y = Softmax(a)"),
    "routines": ("float[n, 70] x", f"{ONE} a = CumSum(x, one) y, places = TopK(a, k)"),
    "recurrence": (
        "float[3, n, 4] x, float[1, 8, 4] W, float[1, 8, 8] R",
        "y = RNN<hidden_size = 8>(x, W, R)",
    ),
}


@pytest.mark.parametrize("name", ["product", "routines", pytest.param("recurrence", marks=pytest.mark.slow)])
def test_split_launches_give_the_same_answers(watched, name):
    model = parse_model(*SPLIT[name])
    session, feeds = InferenceSession(model, device=watched), make_feeds(model, {"n": 150})
    assert_close(session.run(None, feeds), reference(model, feeds))
    pieces = session.stats.launches
    assert pieces > 2 * len(inspect_session(session, feeds).kernels)


def test_a_piece_that_never_ran_is_a_lost_device(watched, monkeypatch):
    monkeypatch.setattr(context, "_ours", {})
    session = InferenceSession(parse_model("float[4096] x", "y = Relu(x)"), device=watched)
    enqueue = api.enqueue_kernel
    monkeypatch.setattr(api, "enqueue_kernel", lambda *given: 0 if given[3][0] else enqueue(*given))
    with pytest.raises(ClinferError, match="device was lost"):
        session.run(None, {"x": np.ones(4096, np.float32)})
