"""What is computed from measurements: agreement, cost, causes and energy."""

import numpy as np
import pytest

from clinfer.assess.bench import causes
from clinfer.assess.bench.agreement import compare_outputs, varying_outputs
from clinfer.assess.bench.cost import line_item, request_costs
from clinfer.assess.bench.machine import background_load
from clinfer.assess.bench.ratios import uncertainty
from clinfer.device.capabilities import Capabilities
from clinfer.device.energy import EnergyMeter
from clinfer.tools.inspection import KernelReport

SCORES = np.array([[1.0, 2.0, 2.05, -3.0]], np.float32)


def problem(got, precision="fp32", expected=SCORES):
    return compare_outputs([{"y": np.asarray(got)}], [{"y": np.asarray(expected)}], precision).problem


def test_rounding_passes_and_errors_do_not():
    assert problem(SCORES + 1e-5) is None
    assert "off by" in problem(SCORES * 1.02)
    assert problem(SCORES * 1.02, "fp16") is None
    assert "shape" in problem(SCORES[0])
    assert "NaN" in problem(SCORES * [1, np.nan, 1, 1])
    assert "integers" in problem([1, 3], expected=[1, 2])
    assert "off by" in problem([-3e38, 2.0], expected=[-3e38, 1.0])


def test_fp16_must_keep_the_top_answer_unless_it_was_a_tie():
    assert "top answer" in problem([[1.0, 2.05, 2.0, -3.0]], "fp16")
    assert problem([[1.0, 2.001, 2.0, -3.0]], "fp16", expected=[[1.0, 2.0, 2.001, -3.0]]) is None


def test_outputs_that_the_reference_cannot_repeat_are_found():
    assert varying_outputs([{"noise": SCORES, "y": SCORES}], [{"noise": -SCORES, "y": SCORES}]) == {"noise"}


def test_a_load_above_capacity_pays_for_more_machines():
    light = request_costs(3.6, rate=10, throughput=10, capacity=100, tokens=20)
    assert light["per_request_at_load"] == pytest.approx(1e-4)
    assert light["per_request_at_capacity"] == pytest.approx(1e-5)
    assert light["per_token_at_load"] == pytest.approx(5e-6)
    heavy = request_costs(3.6, rate=250, throughput=100, capacity=100, tokens=None)
    assert (heavy["machines_at_load"], heavy["per_request_at_load"]) == (3, pytest.approx(1.2e-5))


def test_the_line_item_uses_the_rate_that_holds_the_goal():
    def side(name, price, slo_rate):
        return {"name": name, "capacity": 1000, "slo_rate": slo_rate, "cost": {"price_per_hour": price}}

    ours, other = line_item([side("a", 1, 100), side("b", 3, 50), side("c", 1, 0)], 360e6, 100_000)["sides"]
    assert (ours["monthly_cost"], ours["machines"], other["monthly_cost"]) == (1000, 2, 6000)
    assert (other["saving"], other["margin_change"]) == (5000, 0.05)
    assert other["saving_always_on"] == 3 * 3 * 730 - 2 * 730


@pytest.mark.parametrize("rounds", [2, 3, 5, 9, 40])
def test_the_ratios_interval_holds_the_truth_in_95_of_100_runs(rounds):
    random, held = np.random.default_rng(0), 0
    for _ in range(2000):
        ours, theirs = random.lognormal(0, 0.1, (2, rounds)) * random.lognormal(0, 0.1, rounds)
        factor = uncertainty(ours.tolist(), theirs.tolist())
        held += 1 / factor <= ours.sum() / theirs.sum() <= factor
    assert 0.93 <= held / 2000 <= 0.97


def test_our_cores_count_as_busy_however_idle_the_others_are(tmp_path, monkeypatch):
    stat = tmp_path / "stat"
    states = iter(["cpu 0 0 0 0\ncpu0 0 0 0 0\ncpu1 0 0 0 0", "cpu 9 0 0 11\ncpu0 0 0 0 10\ncpu1 9 0 0 1"])
    monkeypatch.setattr("time.sleep", lambda _: stat.write_text(next(states)))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {1})
    assert background_load(stat) == 0.9


GPU = Capabilities("gpu", 100, 1 << 34, 1 << 32, local_memory=48 << 10, max_work_group=1024)


def kernel(microseconds, flops, size, groups=10_000, local_memory=0):
    return KernelReport("k", "", (), microseconds / 1e6, flops, size, groups * 256, 256, local_memory, "", ())


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (kernel(150, 1e9, 1e6), causes.COMPUTE),
        (kernel(150, 1e6, 1e8), causes.MEMORY),
        (kernel(6, 1e3, 1e3, groups=1), causes.LAUNCH),
        (kernel(900, 1e9, 1e6, groups=8), causes.TOO_SMALL),
    ],
)
def test_each_kernel_gets_its_limit(facts, expected):
    assert causes.bound(facts, GPU, causes.Roofs(gflops=10_000, gbps=1000, launch_us=5)) == expected


def test_occupancy_is_limited_by_groups_and_by_local_memory():
    assert causes.occupancy(kernel(1, 1, 1), GPU) == 1
    assert causes.occupancy(kernel(1, 1, 1, groups=100), GPU) == 1 / 8
    assert causes.occupancy(kernel(1, 1, 1, local_memory=24 << 10), GPU) == 1 / 4


def test_a_cpus_energy_counter_is_read_across_its_wrap(tmp_path):
    zone = tmp_path / "class/powercap/intel-rapl:0"
    zone.mkdir(parents=True)
    for name, content in {
        "name": "package-0",
        "energy_uj": "9000000",
        "max_energy_range_uj": "10000000",
    }.items():
        (zone / name).write_text(content)
    meter = EnergyMeter("a CPU", "cpu", system=tmp_path)
    meter.resume()
    (zone / "energy_uj").write_text("2000000")
    meter.pause()
    assert meter.joules() == 3
    assert EnergyMeter("a CPU", "cpu", system=tmp_path / "absent").joules() is None
