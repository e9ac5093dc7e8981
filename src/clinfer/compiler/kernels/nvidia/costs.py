"""Expected microseconds of a tensor-core product, as a launch of its own and as a member of a chain.

The rates were fitted to timings of many pairs of a tile shape and a layer on an H100. They are for each step
of the depth, and for an `area` of 10,000 results or an `edge` of 100 rows and columns.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from clinfer.compiler.kernels.gpu.occupancy import Problem, soft_maximum
from clinfer.compiler.kernels.nvidia.tiling import Tiling

Tiled = TypeVar("Tiled", bound=Tiling)


@dataclass(frozen=True)
class Rates:
    wgmma: float  # area
    mma: float  # area
    copy: float  # edge
    halo: float  # for 10 kB, once
    halo_rows: float  # to read 100 from it
    halo_step: float  # what a work-group with a halo can't hide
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
    refill: float  # while a unit waits for a new work-group's first operands
    crowding: float  # as a share of the copies, where work-groups share a unit
    share: float  # area, to hand over partial sums
    join: float
    join_area: float  # area of all the partial sums
    residual_wait: float  # for each of a work-item's rows
    written: float  # a megabyte, on 132 units
    read: float
    launch: float


ALONE = Rates(
    wgmma=0.074, mma=0.27, copy=0.09, taps=0.079, step=0.007, issue=0.38, no_lag=0.17, latency=0.62,
    store=1.3, residual=0.19, costly=0.7, finish_threads=38, group=0.015, start=0.22, refill=0.9,
    crowding=0.1, share=2.8, join=1.2, join_area=0.68, residual_wait=0.7, written=0.39, read=0.24, launch=1.6,
    halo=0.25, halo_rows=0.1, halo_step=0.043,
)  # fmt: skip
CHAINED = Rates(
    wgmma=0.062, mma=0.24, copy=0.07, taps=0.1, step=0.12, issue=1.3, no_lag=0.21, latency=0.39,
    store=1.4, residual=0.12, costly=0.36, finish_threads=250, group=0.041, start=0.86, refill=0, crowding=0,
    share=1.5, join=1.2, join_area=0.56, residual_wait=0.11, written=0.44, read=0.25, launch=0.46,
    halo=0.25, halo_rows=0.1, halo_step=0.043,
)  # fmt: skip

_WIDENING = 0.1  # for 100 columns of codes
_HALO_AREA, _BULK_COPY = 0.11, 0.15  # area, and 100 columns
_KEEPING = 0.25  # of the time that storing results takes, where they stay in local memory


class Pace(NamedTuple):
    """Of one work-group, whatever the number of rows. See `Problem.computing_time`."""

    resident: int
    busy: float
    alone: float
    once: float  # however many tiles it takes


def _streaming_step(tiles: Tiling, problem: Problem, rates: Rates, steps: int) -> tuple[float, float, float]:
    """How long its copies take, how long it keeps a unit busy, and how long it takes alone."""
    area, edge = tiles.rows * tiles.columns / 1e4, (tiles.rows + tiles.columns) / 100
    filled = min(math.ceil(problem.words / 8) / 4, 1)
    copying = edge * rates.copy + tiles.rows / 100 * problem.has_taps * rates.taps
    copying += tiles.columns / 100 * _WIDENING * bool(problem.bits)
    busy = filled * (area * (rates.wgmma if tiles.warpgroups else rates.mma) + copying)
    in_flight = tiles.stages if steps <= tiles.stages else tiles.stages - 1 - tiles.lag
    unhidden = rates.step + rates.issue * edge / tiles.threads + busy * rates.no_lag * (not tiles.lag)
    return copying, busy, math.hypot(busy + unhidden, rates.latency / in_flight)


def _halo_step(tiles: Tiling, problem: Problem, rates: Rates, steps: int) -> tuple[float, float, float]:
    multiplying = tiles.rows / 100 * (rates.halo_rows + tiles.columns / 100 * _HALO_AREA)
    busy = soft_maximum(multiplying, tiles.columns / 100 * _BULK_COPY * max(1 - tiles.stages / steps, 0))
    return 0, busy, math.hypot(busy + rates.halo_step, rates.latency / tiles.stages * (steps > tiles.stages))


def pace_of(tiles: Tiling, problem: Problem, rates: Rates, most_resident: int = 32) -> Pace:
    area, steps = tiles.rows * tiles.columns / 1e4, math.ceil(math.ceil(problem.words / 32) / tiles.splits)
    halo = tiles.halo_bytes(problem) / 1e4
    copying, step_busy, step_alone = (_halo_step if halo else _streaming_step)(tiles, problem, rates, steps)
    finish = area * (
        rates.store + rates.residual * problem.reads_residual + rates.costly * problem.has_costly_epilogue
    )
    finish *= _KEEPING if problem.window else 1
    is_split = tiles.splits > 1
    busy = steps * step_busy + finish + rates.group + is_split * area * rates.share
    alone = steps * step_alone + finish * rates.finish_threads / tiles.threads
    sliding = problem.sliding_times(tiles.rows, tiles.columns, tiles.threads)
    busy, alone = busy + sliding[0], alone + sliding[1]
    busy, alone = busy + halo * rates.halo, alone + halo * rates.halo + rates.start
    alone += is_split * (rates.join + rates.join_area * area * tiles.splits)
    alone += problem.reads_residual * rates.residual_wait * 2 * tiles.rows / tiles.threads
    resident = min(tiles.resident(problem), most_resident)
    busy += rates.refill / resident**2 * (not tiles.persistent)
    return Pace(
        resident,
        busy + steps * copying * rates.crowding * (resident > 1),
        alone,
        tiles.persistent * rates.refill,
    )


def mapped_pace(tiles: Tiling, problem: Problem, alternate: bool) -> Pace:
    """Fitted to such tiles' times over the best of the others, on an H200."""
    area, edge = tiles.rows * tiles.columns / 1e4, (tiles.rows + tiles.columns) / 100
    products = math.ceil(problem.words / 32) * (0.137 * area + 0.058 * edge)
    # A test of the columns keeps each read of a residual from starting before the last store.
    residual = problem.reads_residual * (3 if problem.columns % tiles.columns else 0.5)
    finish = area * (0.95 + residual + 0.85 * problem.has_costly_epilogue + 0.35 * (problem.item_size == 1))
    return Pace(1, products + finish * (0.62 if alternate else 1), 0, 2.3 + 0.41 * finish * alternate)


def expected_times(paces: Mapping[Tiled, Pace], problem: Problem, rates: Rates) -> dict[Tiled, float]:
    units = problem.capabilities.compute_units
    read = problem.columns * problem.reads_residual + problem.depth / (9 if problem.has_taps else 1)
    a_row = problem.columns * rates.written * problem.share_stored + read * rates.read
    moving = 1e-6 * problem.item_size * problem.batches * problem.rows * a_row * 132 / units
    count, times = functools.cache(problem.tiles), {}
    for tiles, pace in paces.items():
        groups = count(tiles.rows, tiles.columns) * tiles.splits
        computing = (
            problem.computing_time(groups, pace.resident, pace.busy, pace.alone, relief=0.3) + pace.once
        )
        # The cache is what local memory leaves, and a narrow tile has the most to gain from it.
        gains = tiles.columns <= 64 and problem.rows > 128 * units
        factor = (0.97 if gains else 1.01) if tiles.cached else 1
        times[tiles] = soft_maximum(computing, moving) * factor + rates.launch
    return times
