"""Half-precision attention on tensor cores."""

import math
from dataclasses import asdict, dataclass

from clinfer.device.capabilities import Capabilities
from clinfer.ir import sizes
from clinfer.ir.dtypes import FLOAT16
from clinfer.ir.indexing import is_multiple
from clinfer.ir.rewriting import substitute
from clinfer.ir.tensor import Attention
from clinfer.kernels.choice import Choice, Costs
from clinfer.kernels.holes import AttentionHoles
from clinfer.kernels.writer import Kernel, KernelWriter
from clinfer.schedule.groups import Group, count

_MOST_FEATURES = 128  # their sums are in registers


@dataclass(frozen=True)
class FlashTiles(Choice):
    variant = "nvidia-attention"
    rows: int
    keys: int

    def local_memory(self, depth: int, features: int) -> int:
        depth_pitch, feature_pitch = (2 * int(sizes.round_up(size, 16)) + 16 for size in (depth, features))
        return self.rows * depth_pitch + 2 * self.keys * (depth_pitch + feature_pitch)

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = AttentionHoles(writer, group)
        strips, local_memory = (
            sizes.ceil_div(holes.rows, self.rows),
            self.local_memory(holes.depth, int(holes.columns)),
        )
        body = writer.render(
            "nvidia/attention.cl",
            **asdict(self),
            holes=holes,
            strips=strips,
            local_memory=local_memory,
            padded_depth=sizes.round_up(holes.depth, 16),
            padded_features=sizes.round_up(holes.columns, 16),
            whole_tiles=is_multiple(holes.keys, self.keys),
            runs=[f"pair{run}" for run in range(int(holes.columns) // 8)],
        )
        return writer.finish(
            "tensor_attention", body, holes.batches * strips, 2 * self.rows, local_memory=local_memory
        )


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    """None unless the operands are halves that can be copied 16 bytes at a time."""
    attention = group.core
    assert isinstance(attention, Attention)
    depth, feature = attention.depth, attention.axes[-1]
    for load, along in zip(attention.expressions, (depth, depth, feature), strict=False):
        aligned = is_multiple(substitute(load.index[0], {along: 0}), 8) and is_multiple(along.extent, 8)
        if load.source.dtype != FLOAT16 or not aligned or along.extent > _MOST_FEATURES:
            return {}
    heads, keys = sizes.estimate(count(attention.axes[:-2])), sizes.estimate(attention.keys.extent)
    costs: Costs = {}
    for tiles in (FlashTiles(rows, size) for rows in (16, 32, 64, 128) for size in (32, 48, 64, 112, 128)):
        if tiles.local_memory(int(depth.extent), int(feature.extent)) <= capabilities.local_memory:
            waves = math.ceil(heads * math.ceil(work / tiles.rows) / capabilities.compute_units)
            busy = max(waves * (min(tiles.rows, work + 15) + 12), 128 + 1024 / tiles.rows)
            costs[tiles] = (
                busy
                * math.ceil(keys / tiles.keys)
                * (tiles.keys + 16)
                * (1 + (tiles.rows * tiles.keys > 8192) / 3)
            )
    return costs
