"""Half-precision attention on tensor cores."""

import math
from dataclasses import asdict, dataclass
from typing import ClassVar

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.holes import AttentionHoles, alignment_of
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group, count
from clinfer.device.capabilities import Capabilities

# Their sums are in registers.
_MOST_KEYS = 224
_MOST_KEYS_AND_FEATURES = 352


@dataclass(frozen=True)
class FlashTiles(Choice):
    variant = "nvidia-attention"
    warpgroups: ClassVar[bool] = False
    rows: int
    keys: int

    def pitch(self, length: Size) -> int:
        """Bytes of a row in local memory: skewed across the banks, or in swizzled panels of 64 halves."""
        return (
            2 * int(sizes.round_up(length, 64))
            if self.warpgroups
            else 2 * int(sizes.round_up(length, 16)) + 16
        )

    def takes_all(self, attention: Attention, device: Capabilities) -> bool:
        """Whether a work-group goes through all of a head's queries, as there are heads enough."""
        fewest, most = sizes.bounds(attention.keys.extent)
        is_crowded = sizes.bounds(count(attention.axes[:-2]))[0] >= 2 * device.compute_units
        has_strips = sizes.bounds(attention.axes[-2].extent)[1] > self.rows
        return is_crowded and has_strips and 0 < fewest <= most <= self.keys

    def local_memory(self, attention: Attention, device: Capabilities) -> int:
        depth, features = self.pitch(attention.depth.extent), self.pitch(attention.axes[-1].extent)
        stages = 1 if sizes.bounds(attention.keys.extent)[1] <= self.keys else 2
        queries = self.rows * (1 + self.takes_all(attention, device))
        return queries * depth + stages * self.keys * (depth + features)

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes = AttentionHoles(writer, group, marks_each_score=False)
        takes_all = self.takes_all(holes.attention, writer.capabilities)
        run_length = 4 if is_multiple(holes.columns, 16) else 2
        strips = 1 if takes_all else sizes.ceil_div(holes.rows, self.rows)
        body = writer.render(
            "nvidia/attention.cl",
            **asdict(self),
            holes=holes,
            warpgroups=self.warpgroups,
            strips=strips,
            takes_all=takes_all,
            run_length=run_length,
            local_memory=self.local_memory(holes.attention, writer.capabilities),
            depth_pitch=self.pitch(holes.depth),
            feature_pitch=self.pitch(holes.columns),
            padded_depth=sizes.round_up(holes.depth, 16),
            padded_features=sizes.round_up(holes.columns, 16),
            whole_tiles=is_multiple(holes.keys, self.keys),
            runs=[f"run{run}" for run in range(math.ceil(int(holes.columns) / (4 * run_length)))],
        )
        groups = holes.batches * strips
        return writer.finish(
            "tensor_attention", body, groups, 2 * self.rows, exact_architecture=self.warpgroups
        )

    def as_member(self, threads: int) -> Choice | None:
        return self if 2 * self.rows == threads else None


@dataclass(frozen=True)
class WarpgroupFlashTiles(FlashTiles):
    """Four warps share each read of local memory."""

    variant = "nvidia-wgmma-attention"
    warpgroups = True


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    """None unless the operands are halves that can be copied in pairs."""
    attention = group.core
    assert isinstance(attention, Attention)
    depth, feature = attention.depth, attention.axes[-1]
    alignment = 8
    for load, along in zip(attention.expressions, (depth, depth, feature), strict=False):
        alignment = min(alignment, alignment_of(load, along))
        if load.source.dtype != FLOAT16 or alignment == 1:
            return {}
    heads, keys = sizes.estimate(count(attention.axes[:-2])), sizes.estimate(attention.keys.extent)
    # Tiles that divide a known number of keys evenly waste the least.
    even = [
        16 * math.ceil(keys / parts / 16) for parts in (1, 2, 3) if isinstance(attention.keys.extent, int)
    ]
    most = min(_MOST_KEYS, _MOST_KEYS_AND_FEATURES - int(feature.extent))
    lengths = sorted(size for size in {32, 64, 128, *even} if 0 < size <= most)
    options = [FlashTiles(rows, size) for rows in (16, 32, 64, 128) for size in lengths]
    if capabilities.warpgroup_mma and alignment == 8:
        options += [WarpgroupFlashTiles(rows, size) for rows in (64, 128) for size in lengths]
    costs: Costs = {}
    widest = int(max(depth.extent, feature.extent))
    is_busy = heads * work > 64 * capabilities.compute_units
    for tiles in options:
        if resident := capabilities.local_memory // tiles.local_memory(attention, capabilities):
            waves = math.ceil(heads * math.ceil(work / tiles.rows) / capabilities.compute_units)
            busy = max(waves * (min(tiles.rows, work + 15) + 12), 128 + 1024 / tiles.rows)
            crowded = _is_crowded(tiles, widest, is_busy)
            # With only four warps on a unit, the tensor cores rest during the softmax.
            lonely = widest > 64 and waves > 1 and resident * tiles.rows <= 64
            steps = math.ceil(keys / tiles.keys) * (tiles.keys + 16)
            costs[tiles] = busy * steps * (1 + crowded / 3 + lonely / 2) * (0.7 if tiles.warpgroups else 1)
    return costs


def _is_crowded(tiles: FlashTiles, widest: int, is_busy: bool) -> bool:
    """Eight warps gain only by sharing dear copies: of wide heads, or of rows that split sectors."""
    if not tiles.warpgroups:
        return tiles.rows * tiles.keys > 8192
    is_dear = widest > 128 or (widest % 32 != 0 and tiles.keys + widest <= 176)  # two work-groups' registers
    return tiles.rows > 64 and not (is_dear and is_busy)
