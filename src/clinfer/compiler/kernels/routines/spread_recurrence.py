"""A recurrence whose units are spread over a GPU, where one work-group for each sequence would leave it idle.

Where work-groups can wait for one another, one launch takes all the steps. Elsewhere each step is a launch.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels import registers
from clinfer.compiler.kernels.choice import power_of_two_at_most
from clinfer.compiler.kernels.gpu.chain import STALL
from clinfer.compiler.kernels.routines.cells import Cell
from clinfer.compiler.kernels.routines.launch import NewWriter, independent_items
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Buffer
from clinfer.device.capabilities import Capabilities
from clinfer.runtime.precautions import CHAIN

_MOST_HELD = 160  # registers of a work-item
_FEW_WEIGHTS = 256 << 10  # bytes that one unit reads in the time of a launch
_USUAL_BATCH = 4


@dataclass(frozen=True)
class Spread:
    stepwise: bool
    on_cores: bool  # tensor cores
    units: int
    sequences: int
    slices: int
    parts: int

    @property
    def threads(self) -> int:
        return self.units * self.slices * (2 if self.on_cores else 1)

    @property
    def depth(self) -> int:
        """Of one slice."""
        return int(
            sizes.round_up(math.ceil(self.parts * self.units / self.slices), 32 if self.on_cores else 4)
        )

    def held(self, gates: int) -> int:
        return gates * self.depth // (4 if self.on_cores else 1)

    def local_memory(self, gates: int) -> int:
        states = self.slices * self.depth * (2 if self.on_cores else 4) + 128
        return self.sequences * (states + 4 * self.slices * (gates * self.units + 4))

    def division(self, ways: int, batch: Size, compute_units: int) -> tuple[Size, Size, Size]:
        """The sequences in a job, the jobs, and the teams of work-groups that take them."""
        room = max(compute_units // self.parts, 1)
        share = sizes.clamp(sizes.ceil_div(batch, max(room // ways, 1)), 1, self.sequences)
        jobs = ways * sizes.ceil_div(batch, share)
        return share, jobs, jobs if self.stepwise else sizes.minimum(jobs, room)

    def cost(self, gates: int, ways: int, batch: int, compute_units: int) -> float:
        """The cycles of a step."""
        share, jobs, teams = map(int, self.division(ways, batch, compute_units))
        products = self.held(gates) * (2 * math.ceil(share / 8) if self.on_cores else 2.2 * self.sequences)
        updates = math.ceil(share * self.units / self.threads) * (250 + 2 * gates * self.slices)
        states = share * self.parts * self.units / (12 if self.on_cores else 6)
        if self.stepwise:
            reading = self.held(gates) * self.threads / min(self.units, 16)
            return math.ceil(jobs * self.parts / compute_units) * (products + reading + updates + states)
        exchange = (1200 + 4 * self.parts + states) * (self.parts > 1)
        return math.ceil(jobs / teams) * (products + updates + exchange + self.sequences)


def spread_for(cell: Cell, device: Capabilities) -> Spread | None:
    if device.family != "gpu" or cell.dtype != FLOAT32 or not isinstance(cell.hidden, int):
        return None
    batch = max(cell.batch, 1) if isinstance(cell.batch, int) else _USUAL_BATCH
    return min(
        (
            spread
            for spread in _spreads(cell, device)
            if spread.local_memory(cell.gates) <= device.local_memory
        ),
        key=lambda spread: (spread.stepwise, spread.cost(cell.gates, cell.ways, batch, device.compute_units)),
        default=None,
    )


def _spreads(cell: Cell, device: Capabilities) -> Iterator[Spread]:
    hidden, weights = int(cell.hidden), cell.weights
    threads = power_of_two_at_most(min(device.max_work_group, 256))
    waits = device.chains and device.ptx and CHAIN not in device.avoided_variants
    for units, sequences in itertools.product((4, 8, 16, 32, 64, 128), (1, 2, 4, 8, 16, 32)):
        slices = min(threads // units, math.ceil(hidden / 4))
        plain = Spread(False, False, units, sequences, slices, math.ceil(hidden / units))
        resident = [plain] * (slices > 0 and sequences <= 8)
        if device.tensor_cores and weights.dtype == FLOAT16 and units >= 16 and sequences >= 8:
            resident.append(replace(plain, on_cores=True, slices=min(128 // units, math.ceil(hidden / 32))))
        if (
            device.ptx
            and not cell.resets_first
            and (plain.parts == 1 or (waits and plain.parts <= device.compute_units))
        ):
            yield from (spread for spread in resident if spread.held(cell.gates) <= _MOST_HELD)
        is_large = cell.gates * hidden**2 * weights.dtype.itemsize > _FEW_WEIGHTS
        if is_large and slices and sequences <= min(4 if registers.are_tight(device) else 8, 2 * slices):
            yield replace(plain, stepwise=True)


def write(new_writer: NewWriter, cell: Cell, spread: Spread) -> list[Kernel]:
    writer = new_writer()
    share, jobs, teams = spread.division(cell.ways, cell.batch, writer.capabilities.compute_units)
    states = (
        cell.steps * cell.ways * cell.batch * (spread.parts * spread.units // (2 if spread.on_cores else 1))
    )
    exchange = Buffer("scratch", np.dtype(np.uint32), states)
    exchanges = spread.parts > 1 and not spread.stepwise
    body = writer.render(
        "routines/spread_recurrence.cl",
        **cell.names(writer),
        **asdict(spread),
        threads=spread.threads,
        depth=spread.depth,
        share=share,
        jobs=jobs,
        teams=teams,
        exchange=exchanges and writer.buffer(exchange, written=True),
        stall=exchanges and writer.word_of(STALL),
        watch=lambda value: writer.narrowing(value, 1, cell.nodes) if spread.on_cores else "",
    )
    groups = spread.parts * teams
    kernel = writer.finish(
        cell.name,
        body,
        groups * cell.passes if spread.stepwise else groups,
        spread.threads,
        preamble=cell.activations(writer, 1),
        turn=groups if spread.stepwise else None,
    )
    return [_mark_as_missing(new_writer(), exchange), kernel] if exchanges else [kernel]


def _mark_as_missing(writer: KernelWriter, exchange: Buffer) -> Kernel:
    chunks, name = exchange.size // 4, writer.buffer(exchange, written=True)
    own = "get_global_id(0)"
    body = f"if ({own} < {writer.size(chunks)}) ((__global uint4*){name})[{own}] = (uint4)(0xffffffffu);"
    return writer.finish("mark_as_missing", body, *independent_items(writer, chunks))
