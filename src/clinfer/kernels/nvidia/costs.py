"""Expected microseconds of a tensor-core product, as a launch of its own and as a link of a chain.

The rates were fitted to timings of many pairs of a tile shape and a layer on an H100. They are for each step
of the depth, and for an `area` of 10,000 results or an `edge` of 100 rows and columns.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from clinfer.kernels.gpu.occupancy import Problem

if TYPE_CHECKING:
    from clinfer.kernels.nvidia.product import Tiles


@dataclass(frozen=True)
class Rates:
    wgmma: float  # area
    mma: float  # area
    copy: float  # edge
    taps: float  # rows, where they are gathered from a window
    step: float  # what a work-group can't hide by itself: fixed,
    issue: float  # for the copies that each work-item starts,
    no_lag: float  # and as a share of the rest, if each step's products are awaited
    latency: float  # of memory, shared among the stages in flight
    store: float  # area
    residual: float  # area
    costly: float  # area, for erf or exp
    finish_threads: float  # with fewer work-items than this, the epilogue can't keep a unit busy
    group: float
    start: float
    next_tile: float  # in place of `start`, for a persistent work-group
    share: float  # area, to hand over partial sums
    join: float
    join_area: float  # area of all the partial sums


ALONE = Rates(
    wgmma=0.037, mma=0.17, copy=0.12, taps=0.11, step=0.0077, issue=0.37, no_lag=0.089, latency=0.64,
    store=1.6, residual=0.47, costly=0.48, finish_threads=60, group=0.0082, start=0.23, next_tile=0.085,
    share=1.2, join=2.7, join_area=1,
)  # fmt: skip
LINKED = Rates(
    wgmma=0.11, mma=0.17, copy=0.074, taps=0.1, step=0.025, issue=1.2, no_lag=0.085, latency=0.3, store=0.65,
    residual=0.73, costly=0.5, finish_threads=160, group=0.04, start=0.062, next_tile=0.5, share=3.1,
    join=0.67, join_area=0.7,
)  # fmt: skip


def expected_time(tiles: "Tiles", problem: Problem, rates: Rates) -> float:
    area, edge = tiles.rows * tiles.columns / 1e4, (tiles.rows + tiles.columns) / 100
    steps = math.ceil(math.ceil(problem.depth / 64) / tiles.splits)
    filled = min(math.ceil(problem.depth / 16) / 4, 1)
    copying = edge * rates.copy + tiles.rows / 100 * problem.has_taps * rates.taps
    step_busy = filled * (area * (rates.wgmma if tiles.warpgroups else rates.mma) + copying)
    in_flight = tiles.stages if steps <= tiles.stages else tiles.stages - 1 - tiles.lag
    unhidden = rates.step + rates.issue * edge / tiles.threads + step_busy * rates.no_lag * (not tiles.lag)
    step_alone = math.hypot(step_busy + unhidden, rates.latency / in_flight)
    finish = area * (
        rates.store + rates.residual * problem.reads_residual + rates.costly * problem.has_costly_epilogue
    )
    is_split = tiles.splits > 1
    busy = steps * step_busy + finish + rates.group + is_split * area * rates.share
    alone = steps * step_alone + finish * rates.finish_threads / tiles.threads
    alone += rates.next_tile if tiles.persistent else rates.start
    alone += is_split * (rates.join + rates.join_area * area * tiles.splits)
    groups = problem.tiles(tiles.rows, tiles.columns) * tiles.splits
    time = problem.time(groups, tiles.resident(problem.capabilities, problem.reads_residual), busy, alone)
    # The cache is what local memory leaves, and a narrow tile has the most to gain from it.
    gains = tiles.columns <= 64 and problem.rows > 128 * problem.capabilities.compute_units
    return (time + tiles.persistent * rates.start) * ((0.97 if gains else 1.01) if tiles.cached else 1)
