"""How a tensor-core product is cut up, and what that asks of a compute unit."""

import math
from dataclasses import dataclass
from typing import ClassVar

from clinfer.compiler.kernels.choice import Choice
from clinfer.compiler.kernels.gpu.occupancy import REGISTERS, Problem

STEP_WORDS = 32  # the depth of one tile: a row of it fills the 128 bytes that the swizzle spans
_SIGNALS = 128  # bytes


@dataclass(frozen=True)
class Tiling(Choice):
    warpgroups: ClassVar[bool]
    rows: int
    columns: int
    stages: int
    splits: int  # work-groups that share the depth of one tile
    cached: bool = False  # the left operand stays in the first-level cache, for the neighbouring taps
    persistent: bool = False  # only as many work-groups as fit at once, each taking tile after tile

    @property
    def warps(self) -> tuple[int, int]:
        """How many lie down and across the tile."""
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.warps)

    @property
    def lag(self) -> int:
        """With stages to spare, one step's products may still be running when the next step starts.

        That takes a stage from the copies in flight, of which a lone warpgroup needs more.
        """
        return int(self.warpgroups and self.stages >= 4 + (self.threads == 128))

    def halo_bytes(self, problem: Problem) -> int:
        """Of the left operand, if that is copied before the first step and not in stages."""
        return 0

    def local_memory(self, problem: Problem) -> int:
        halo = self.halo_bytes(problem)
        stages = self.stages * (self.rows * (not halo) + self.columns) * 4 * STEP_WORDS
        return max(halo + stages, problem.patch_bytes(self.rows, self.columns)) + _SIGNALS * self.warpgroups

    def as_member(self, threads: int) -> Choice | None:
        return self if self.threads == threads and not self.persistent else None

    def resident(self, problem: Problem) -> int:
        """How many work-groups fit a unit at once."""
        sums = self.rows * self.columns // self.threads
        registers = (
            sums
            + 48
            + 24 * bool(self.persistent or problem.window)
            + 64 * self.rows // self.threads * bool(self.halo_bytes(problem))
            + 32 * (problem.reads_residual and sums > 64)
        )
        by_memory = (problem.capabilities.local_memory + 2048) // (self.local_memory(problem) + 1024)
        return max(min(REGISTERS // (registers * self.threads), by_memory), 1)
