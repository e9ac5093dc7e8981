"""The load generator and its percentiles, against queueing theory and against MLPerf's."""

import math
import queue
import re
import threading
import time

import numpy as np
import pytest

from clinfer.assess.bench.load import Measurement, RequestFailed, Schedule, run_load
from clinfer.assess.bench.percentiles import holds_goal, percentile, summarise
from clinfer.assess.bench.rounds import goal_ceiling
from clinfer.assess.bench.workload import poisson_arrivals

ONE_SAMPLE = np.zeros(1, int)


class SimulatedClock:
    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        self.now += 1e-5
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def poisson(rate, seconds, seed=0):
    return Schedule(seconds, ONE_SAMPLE, poisson_arrivals(round(rate * seconds), seconds, seed))


def simulate(service_seconds, schedule):
    clock = SimulatedClock()
    return run_load(lambda _: clock.sleep(service_seconds), schedule, 1, clock)


def predicted(fraction, rate, service):
    """A percentile of the time in an M/D/1 queue, from Erlang's distribution of the wait."""

    def waits_at_most(wait):
        spans = [rate * (served * service - wait) for served in range(int(wait / service) + 1)]
        terms = (span**served * math.exp(-span) / math.factorial(served) for served, span in enumerate(spans))
        return (1 - rate * service) * sum(terms)

    return service + next(
        wait for wait in np.arange(0, 20, 0.002) * service if waits_at_most(wait) >= fraction
    )


@pytest.mark.parametrize("rate", [3, 7])
def test_a_known_service_time_gives_the_percentiles_of_queueing_theory(rate):
    load = summarise(simulate(0.1, poisson(rate, 50_000 / rate)))
    for rank in (50, 95, 99):
        assert load[f"p{rank}"]["ms"] == pytest.approx(1e3 * predicted(rank / 100, rate, 0.1), rel=0.05)


def test_confidence_intervals_cover_the_truth_although_a_queue_correlates_latencies():
    truth = 1e3 * predicted(0.95, 7, 0.1)
    intervals = [summarise(simulate(0.1, poisson(7, 300, seed)))["p95"] for seed in range(40)]
    assert sum(one["low"] <= truth <= one["high"] for one in intervals) >= 34
    assert np.median([one["high"] / one["low"] for one in intervals]) < 2


def test_too_few_requests_leave_a_high_percentile_unbounded():
    latencies = np.linspace(1, 2, 100)
    assert percentile(latencies, 0.99)["high"] is None
    assert percentile(latencies, 0.95)["high"] is not None


def test_a_fixed_concurrency_obeys_littles_law():
    load = summarise(simulate(0.01, Schedule(10, ONE_SAMPLE, concurrency=4)), open_loop=False)
    assert load["throughput"] == pytest.approx(100, rel=0.01)
    assert load["p50"]["ms"] == pytest.approx(40, rel=0.01)


def test_an_overloaded_run_ends_and_counts_what_it_never_sent():
    measured = simulate(0.1, poisson(100, 10))
    assert measured.answered == pytest.approx(200, abs=2)
    assert measured.answered + measured.unanswered == len(measured.latencies) == 1000


def test_quick_refusals_improve_neither_percentiles_nor_the_goal():
    clock = SimulatedClock()

    def send(sample):
        if sample:
            raise RequestFailed("429")
        clock.sleep(0.01)

    measured = run_load(send, Schedule(90, np.arange(3), np.arange(90.0)), 1, clock)
    assert (summarise(measured)["errors"], measured.first_error) == (60, "429")
    assert summarise(measured)["p50"]["ms"] >= 10
    assert not holds_goal(measured, 1000)


@pytest.mark.parametrize(
    ("latencies", "ceiling"),
    [((1, 1, 1, 1), 100), ((1, 1, 9, 9), 75), ((9, 1, 1, 9), 90), ((1, 9, 1, 1), 100)],
)
def test_the_goals_rate_is_sought_below_where_the_curve_leaves_the_goal_for_good(latencies, ceiling):
    curve = [
        Measurement([seconds] * rate, answered=rate, window=1)
        for rate, seconds in zip((25, 50, 75, 90), latencies, strict=True)
    ]
    assert goal_ceiling(100, curve, goal_ms=5000) == ceiling


@pytest.mark.slow
def test_the_result_agrees_with_mlperf_loadgen(tmp_path, monkeypatch):
    loadgen = pytest.importorskip("mlperf_loadgen")
    service, rate, seconds = 0.02, 20, 40
    monkeypatch.chdir(tmp_path)
    waiting = queue.Queue()

    def answer():
        while (query := waiting.get()) is not None:
            time.sleep(service)
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])

    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, 10**9
    settings.min_duration_ms, settings.min_query_count = seconds * 1000, 1
    system = loadgen.ConstructSUT(lambda queries: [waiting.put(query.id) for query in queries], lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    server = threading.Thread(target=answer, daemon=True)
    server.start()
    loadgen.StartTest(system, library, settings)
    waiting.put(None)
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    summary = (tmp_path / "mlperf_log_summary.txt").read_text()

    ours = summarise(run_load(lambda _: time.sleep(service), poisson(rate, seconds), 1))
    for rank in (50, 95):
        theirs = int(re.search(rf"{rank}\.00 percentile latency \(ns\)\s*: (\d+)", summary)[1]) / 1e6
        assert ours[f"p{rank}"]["ms"] == pytest.approx(theirs, rel=0.2)
