"""The timed phases. In each, the sides take turns, so that a drift in the machine falls on all alike."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile

import numpy as np

from clinfer.assess.bench.load import Measurement, Schedule, merge
from clinfer.assess.bench.percentiles import holds_goal
from clinfer.assess.bench.side import Side
from clinfer.assess.bench.workload import MAX_REQUESTS, Workload, poisson_arrivals
from clinfer.device.energy import EnergyMeter

CURVE_LOADS = (0.25, 0.5, 0.75, 0.9)  # of each side's capacity

_PHASE_SHARE = 0.2  # of the workload's length, for each phase but the workload itself
_PHASE_SECONDS = (0.1, 60.0)
_SATURATING_CLIENTS = 32
_SEARCH_STEPS = 6
_PROBE_REQUESTS = 40


def in_turn(sides: Sequence[Side], turn: int) -> Iterator[Side]:
    """The sides that are still in the running, with another one first each time."""
    return (side for index in range(len(sides)) if (side := sides[(index + turn) % len(sides)]).ok)


def run_workload(
    sides: Sequence[Side], workload: Workload, rounds: int, meters: Mapping[Side, EnergyMeter]
) -> dict[Side, Measurement]:
    schedules = []
    for start, end in pairwise(np.linspace(0, workload.seconds, rounds + 1)):
        if workload.concurrency:
            schedules.append(Schedule(float(end - start), workload.order, concurrency=workload.concurrency))
        else:
            first, last = np.searchsorted(workload.arrivals, (start, end))
            order = np.roll(workload.order, -first)
            schedules.append(Schedule(float(end - start), order, workload.arrivals[first:last] - start))
    return _interleave(sides, schedules, meters)


def run_closed(
    sides: Sequence[Side], workload: Workload, rounds: int, *, saturate: bool
) -> dict[Side, Measurement]:
    """Requests back to back: from one client, or from enough to keep a server's batches full."""
    random = np.random.default_rng(0)  # a short phase must see the whole mix of sizes, not a trace's start
    clients = _SATURATING_CLIENTS if saturate else 1
    seconds = _phase_seconds(workload) / rounds
    return _interleave(
        sides,
        [Schedule(seconds, random.permutation(workload.order), concurrency=clients) for _ in range(rounds)],
        {},
    )


def run_curve(capacities: Mapping[Side, float], workload: Workload) -> dict[Side, list[Measurement]]:
    points: dict[Side, list[Measurement]] = {side: [] for side in capacities}
    for turn, share in enumerate(CURVE_LOADS):
        for side in in_turn(list(capacities), turn):
            if measured := side.measure(_probe(workload, share * capacities[side])):
                points[side].append(measured)
    return points


def goal_ceiling(capacity: float, curve: Sequence[Measurement], goal_ms: float) -> float:
    """The rate from which the curve stays over the goal. One lucky probe must not claim a higher one."""
    missed = takewhile(lambda point: not holds_goal(point, goal_ms), reversed(curve))
    return min([capacity, *(point.requests / point.window for point in missed)])


def search_goal(ceilings: Mapping[Side, float], workload: Workload, goal_ms: float) -> dict[Side, float]:
    """The highest rate that holds the goal, by bisection."""
    bounds = {side: [0.0, ceiling] for side, ceiling in ceilings.items()}
    for turn in range(_SEARCH_STEPS):
        for side in in_turn(list(ceilings), turn):
            rate = sum(bounds[side]) / 2
            if measured := side.measure(_probe(workload, rate, longer=2)):
                bounds[side][0 if holds_goal(measured, goal_ms) else 1] = rate
    return {side: low for side, (low, _) in bounds.items()}


def _phase_seconds(workload: Workload) -> float:
    return float(np.clip(workload.seconds * _PHASE_SHARE, *_PHASE_SECONDS))


def _probe(workload: Workload, rate: float, longer: int = 1) -> Schedule:
    """Poisson arrivals with the workload's mix of sizes. A slow side gets more time."""
    least = min(_PROBE_REQUESTS, rate * workload.seconds)
    count = int(np.clip(max(rate * _phase_seconds(workload) * longer, least), 1, MAX_REQUESTS))
    order = np.random.default_rng(0).permutation(workload.order)
    return Schedule(count / rate, order, poisson_arrivals(count, count / rate, seed=0))


def _interleave(
    sides: Sequence[Side], schedules: Sequence[Schedule], meters: Mapping[Side, EnergyMeter]
) -> dict[Side, Measurement]:
    parts: dict[Side, list[Measurement]] = {side: [] for side in sides}
    for turn, schedule in enumerate(schedules):
        for side in in_turn(sides, turn):
            if measured := side.measure(schedule, meters.get(side)):
                parts[side].append(measured)
    merged = {side: merge(parts[side]) for side in sides if side.ok}
    for side, measured in merged.items():
        if not measured.answered:
            side.disqualify("failed", f"It answered no request. {measured.first_error}")
    return {side: measured for side, measured in merged.items() if side.ok}
