"""Expected microseconds of a tensor-core product, as a launch of its own and as a member of a chain.

The rates were fitted to timings of many pairs of a tile shape and a layer on an H100. They are for each step
of the depth, and for an `area` of 10,000 results or an `edge` of 100 rows and columns.
"""

import math
from dataclasses import dataclass

from clinfer.compiler.kernels.gpu.occupancy import Problem, soft_maximum
from clinfer.compiler.kernels.nvidia.tiling import Tiling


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
    residual_wait: float  # for each of a work-item's rows
    written: float  # a megabyte, on 132 units
    read: float
    launch: float


ALONE = Rates(
    wgmma=0.065, mma=0.2, copy=0.11, taps=0.073, step=0.0073, issue=0.41, no_lag=0.17, latency=0.56,
    store=0.94, residual=0.18, costly=0.84, finish_threads=41, group=0.014, start=0.26, next_tile=0.14,
    share=2.1, join=1.2, join_area=0.62, residual_wait=0.63, written=0.43, read=0.24, launch=1.6,
)  # fmt: skip
CHAINED = Rates(
    wgmma=0.093, mma=0.27, copy=0.12, taps=0.07, step=0.055, issue=1.2, no_lag=0.21, latency=0.52, store=0.76,
    residual=0.37, costly=0.92, finish_threads=250, group=0.042, start=0.51, next_tile=0.3, share=2.1,
    join=1.1, join_area=0.49, residual_wait=0.41, written=0.8, read=0.28, launch=0.84,
)  # fmt: skip

_WIDENING = 0.1  # for 100 columns of codes


def expected_time(tiles: Tiling, problem: Problem, rates: Rates, most_resident: int = 32) -> float:
    area, edge = tiles.rows * tiles.columns / 1e4, (tiles.rows + tiles.columns) / 100
    steps = math.ceil(math.ceil(problem.words / 32) / tiles.splits)
    filled = min(math.ceil(problem.words / 8) / 4, 1)
    copying = edge * rates.copy + tiles.rows / 100 * problem.has_taps * rates.taps
    copying += tiles.columns / 100 * _WIDENING * bool(problem.bits)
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
    alone += problem.reads_residual * rates.residual_wait * 2 * tiles.rows / tiles.threads
    groups, capabilities = problem.tiles(tiles.rows, tiles.columns) * tiles.splits, problem.capabilities
    resident = min(tiles.resident(capabilities, problem.reads_residual), most_resident)
    computing = problem.computing_time(groups, resident, busy, alone, relief=0.3)
    read = problem.columns * problem.reads_residual + problem.depth / (9 if problem.has_taps else 1)
    moving = (
        1e-6
        * problem.item_size
        * problem.batches
        * problem.rows
        * (problem.columns * rates.written + read * rates.read)
    )
    time = soft_maximum(computing + tiles.persistent * rates.start, moving * 132 / capabilities.compute_units)
    # The cache is what local memory leaves, and a narrow tile has the most to gain from it.
    gains = tiles.columns <= 64 and problem.rows > 128 * capabilities.compute_units
    return time * ((0.97 if gains else 1.01) if tiles.cached else 1) + rates.launch
