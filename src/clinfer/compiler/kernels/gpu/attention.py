"""Attention on any GPU."""

import math
from dataclasses import asdict, dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels import registers
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.gpu.words import Arithmetic, HalfDots, HalfSums
from clinfer.compiler.kernels.holes import AttentionHoles
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group, count
from clinfer.device.capabilities import Capabilities

_SHALLOWEST_PART = 24


@dataclass(frozen=True)
class KeyTiles(Choice):
    variant = "gpu-attention"
    rows: int
    keys: int

    @property
    def threads(self) -> int:
        return 2 * self.rows

    def local_memory(self, depth: int, features: int) -> int:
        by_query = (depth + self.keys + 8) * (self.rows + 4)
        return 4 * int(by_query + self.keys * sizes.round_up(features, 32) + depth * (self.keys + 4))

    def depth_at_once(self, depth: int, features: int, device: Capabilities) -> int:
        """All of it, or else the most that local memory holds, and 0 if that is too little."""
        # More rows gain less than shallower parts lose. A part is read with the scores in registers.
        has_parts = self.rows <= 32 and self.registers(features) + 24 <= registers.for_others(device)
        most = depth // 8 * 4 * has_parts
        parts = (part for part in range(most, _SHALLOWEST_PART - 1, -4) if depth % part == 0)
        room = min(device.local_memory, 48 << 10)
        return next((part for part in (depth, *parts) if self.local_memory(part, features) <= room), 0)

    def registers(self, features: int) -> int:
        """Four queries' share of the sums and of the scores, and a line's operands."""
        return (int(sizes.round_up(features, 32)) + self.keys) // 2 + 28 + 4 * (features > 128)

    def _mixing(self, attention: Attention, device: Capabilities) -> type[Arithmetic]:
        """Of weights and values. Scores stay floats, since the exponential magnifies their errors."""
        features = int(attention.axes[-1].extent)
        if attention.value.source.dtype != FLOAT16 or self.keys < 16 or features % 4:
            return Arithmetic
        has_room = self.registers(2 * features) + 32 <= registers.for_products(device)
        return HalfDots if device.half_dot else HalfSums if attention.half_sums and has_room else Arithmetic

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = AttentionHoles(writer, group)
        strips, padded = sizes.ceil_div(holes.rows, self.rows), int(sizes.round_up(holes.columns, 32))
        body = writer.render(
            "gpu/attention.cl",
            **asdict(self),
            holes=holes,
            math=Arithmetic(writer),
            mixing=self._mixing(holes.attention, writer.capabilities)(writer),
            unrolled=registers.lines_at_once(writer.capabilities, 8),
            threads=self.threads,
            strips=strips,
            depth_at_once=self.depth_at_once(holes.depth, int(holes.columns), writer.capabilities),
            padded_features=padded,
            depth_width=widest_dividing(holes.depth, 4),
            feature_width=holes.widest(4),
            mixed=[[f"mixed{row}_{four}" for four in range(padded // 32)] for row in range(4)],
        )
        preamble = registers.at_most_full_width(writer.capabilities)
        return writer.finish("attention", body, holes.batches * strips, self.threads, preamble=preamble)

    def as_member(self, threads: int) -> Choice | None:
        return self if self.threads == threads else None


def fitting(depth: int, features: int, capabilities: Capabilities) -> list[KeyTiles]:
    is_pinned = capabilities.subgroup_size and not registers.are_few(capabilities)
    spilling = (features > 96 and registers.are_tight(capabilities)) + bool(features > 128 and is_pinned)
    options = [KeyTiles(rows, keys) for rows in (64, 32, 16) for keys in (32, 16, 8)[spilling:]]
    return [
        item
        for item in options
        if item.depth_at_once(depth, features, capabilities)
        and item.threads <= capabilities.max_work_group
        and item.registers(features) <= registers.for_others(capabilities)
    ]


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    """`work` is the number of queries."""
    attention = group.core
    assert isinstance(attention, Attention)
    heads = sizes.estimate(count(attention.axes[:-2]))
    depth, features = int(attention.depth.extent), int(attention.axes[-1].extent)
    costs: Costs = {}
    for tiles in fitting(depth, features, capabilities):
        waves = heads * math.ceil(work / tiles.rows) / capabilities.compute_units
        busy = max(math.ceil(waves) * (tiles.rows + 8), 160 + 1024 / tiles.rows)
        reads_queries_again = tiles.depth_at_once(depth, features, capabilities) < depth
        costs[tiles] = busy * (1 + (12 + 4 * reads_queries_again) / tiles.keys)
    return costs
