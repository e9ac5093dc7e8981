"""Expected time of a tiled product on a GPU, in microseconds. Only the order of the results is used.

The coefficients, here and in each template's costs, were fitted to timings of some thousands of pairs of a
tile shape and a layer on an H100. Other GPUs scale with their compute units; `clinfer tune` measures instead.
"""

import math
from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.kernels.gpu.words import Arithmetic, arithmetic_of
from clinfer.compiler.kernels.halos import Plane
from clinfer.compiler.kernels.patches import Sliding, bytes_of_patch
from clinfer.compiler.schedule.groups import Group, Product, count
from clinfer.device.capabilities import Capabilities

REGISTERS = 65536  # in a compute unit
_BYTES_A_UNIT = 30_000  # of memory bandwidth, each microsecond
_SHORTEST_LAUNCH = 3
_INSTRUCTION, _WAITED_INSTRUCTION = 8.8e-6, 2.1e-3  # of one work-item, in a busy unit and in an idle one


@dataclass(frozen=True)
class Problem:
    batches: int
    rows: int
    columns: int
    depth: int
    has_taps: bool
    is_one_matrix: bool
    is_staged: bool  # its rows are worked out in local memory
    reads_residual: bool
    has_costly_epilogue: bool
    item_size: int
    bits: int
    arithmetic: type[Arithmetic]
    capabilities: Capabilities
    window: Sliding | None = None
    image: Plane | None = None  # where tiles can have halos
    can_be_mapped: bool = False  # the copy engine can fetch the left operand's tiles

    @staticmethod
    def of(group: Group, capabilities: Capabilities, work: int) -> "Problem":
        product = group.core
        assert isinstance(product, Product)
        batches, columns, depth = (
            max(sizes.estimate(count(axes)), 1) for axes in (product.batch, product.columns, product.inner)
        )
        results = [product.window.pixel] if product.window else [store.value for store in group.stores]
        epilogue = list(walk(*results))
        # Such tiles fetch their weights at once, so no earlier member of a chain may be making them.
        is_plain = product.packed.source.role == "constant" and not product.window
        may_copy_in_bulk = capabilities.warpgroup_mma and is_plain
        return Problem(
            batches,
            max(work // batches, 1),
            columns,
            depth,
            has_taps=len(product.inner) > 1,
            is_one_matrix=product.is_one_matrix,
            is_staged=product.prologue is not None,
            reads_residual=any(
                part.op == "load" and part.axes.intersection(product.rows) for part in epilogue
            ),
            has_costly_epilogue=any(part.op in ("erf", "exp", "tanh") for part in epilogue),
            item_size=product.format.left.itemsize,
            bits=product.format.bits,
            arithmetic=arithmetic_of(product.format, capabilities),
            capabilities=capabilities,
            window=Sliding.of(group, capabilities) if product.window else None,
            image=Plane.of(product) if may_copy_in_bulk else None,
            can_be_mapped=may_copy_in_bulk and capabilities.tensor_maps and product.dense_left is not None,
        )

    @property
    def words(self) -> int:
        """Of one row."""
        return self.depth // self.arithmetic.per_word

    @property
    def lines(self) -> int:
        return self.words * self.arithmetic.lines_a_word

    @property
    def share_stored(self) -> float:
        return 1 / (self.window.down.slide.stride * self.window.across.slide.stride) if self.window else 1

    def tiles(self, rows: int, columns: int) -> int:
        down = self.window.patches(self.rows, rows) if self.window else math.ceil(self.rows / rows)
        return self.batches * down * math.ceil(self.columns / columns)

    def patch_bytes(self, rows: int, columns: int) -> int:
        return bytes_of_patch(rows, columns) if self.window else 0

    def sliding_times(self, rows: int, columns: int, threads: int) -> tuple[float, float]:
        """How long a patch's windows keep a unit busy, and take alone."""
        instructions = self.window.work(rows, columns, threads)[0] if self.window else 0
        return instructions * threads * _INSTRUCTION, instructions * _WAITED_INSTRUCTION

    @property
    def window_time(self) -> float:
        """Of its window as a launch of its own, which reaches half the bandwidth."""
        assert self.window
        pixels, units = self.rows * self.columns, self.capabilities.compute_units
        moving = 2 * pixels * (1 + self.share_stored) * self.item_size / _BYTES_A_UNIT
        terms = pixels * self.share_stored * self.window.taps
        return _SHORTEST_LAUNCH + soft_maximum(moving, 2 * terms * _INSTRUCTION) / units

    def time(self, groups: int, resident: float, busy: float, alone: float) -> float:
        moved = (
            self.batches
            * self.rows
            * self.columns
            * (self.share_stored + self.reads_residual)
            * self.item_size
        )
        computing = self.computing_time(groups, resident, busy, alone, relief=0.05)
        return soft_maximum(computing, moved / (_BYTES_A_UNIT * self.capabilities.compute_units)) + 1.5

    def computing_time(self, groups: int, resident: float, busy: float, alone: float, relief: float) -> float:
        """A work-group keeps its unit `busy` so long, takes `alone` by itself; `resident` fit at once.

        Idle units leave the others more of the cache's bandwidth: `relief` says how much that is worth.
        """
        units = self.capabilities.compute_units
        each_unit = math.ceil(groups / units)
        together = max(1, min(each_unit, int(resident)))
        rounds, rest = divmod(each_unit, together)
        time = rounds * soft_maximum(together * busy, alone) + (rest > 0) * soft_maximum(rest * busy, alone)
        return time * (1 - relief * (1 - groups / units / each_unit))


def soft_maximum(first: float, second: float) -> float:
    return float((first**3 + second**3) ** (1 / 3))
