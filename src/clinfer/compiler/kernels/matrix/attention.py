"""Half-precision attention on a matrix unit."""

import itertools
import math
from dataclasses import asdict, dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.holes import AttentionHoles
from clinfer.compiler.kernels.matrix.instruction import Instruction, vector
from clinfer.compiler.kernels.matrix.product import registers_of
from clinfer.compiler.kernels.matrix.units import HALF_UNITS, Unit
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group, count
from clinfer.device.capabilities import Capabilities

_MOST_LOCAL_MEMORY = 28 << 10


@dataclass(frozen=True)
class Run:
    """Elements of an operand that are neighbours in one query, key or value."""

    position: int
    feature: int
    elements: tuple[int, ...]

    @property
    def is_in_words(self) -> bool:
        first, length = self.elements[0], len(self.elements)
        return first % 2 == length % 2 == 0 and self.elements == tuple(range(first, first + length))


def _runs(places: list[tuple[int, int]], widest: int) -> list[Run]:
    """`places` has each element's position and feature."""
    ordered = sorted(range(len(places)), key=places.__getitem__)
    width = min(widest, len({feature for _, feature in places}))
    return [Run(*places[ordered[at]], tuple(ordered[at : at + width])) for at in range(0, len(places), width)]


@dataclass(frozen=True)
class UnitAttention(Choice):
    variant = "matrix-attention"
    rows: int
    keys: int
    features: int  # that one work-group mixes; others work out the same scores for the rest
    holds_queries: bool  # in registers, and doesn't read them again for each tile of keys

    def threads(self, unit: Unit) -> int:
        return self.rows // unit.n * unit.lanes

    def local_memory(self, unit: Unit, depth: int) -> int:
        tiles = 2 * self.keys * (int(sizes.round_up(depth, unit.k)) + self.features)
        return tiles + 4 * self.threads(unit) + 2 * self.rows * self.keys * (unit.copies > 1)

    def registers(self, unit: Unit, depth: int) -> int:
        queries = (math.ceil(depth / unit.k) if self.holds_queries else 1) * unit.b_length // 2
        if unit.has_lane_choice:  # Intel's compiler keeps a second copy of many sums
            return self.features * 3 // 2 + self.keys + queries * 5 // 4 + 30
        return (self.features + 2 * self.keys) * unit.n // unit.lanes + queries + unit.a_length + 36

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        holes, unit = AttentionHoles(writer, group), HALF_UNITS[writer.capabilities.matrix_unit]
        instruction = Instruction(writer, unit, self.threads(unit))
        strips, parts = sizes.ceil_div(holes.rows, self.rows), sizes.ceil_div(holes.columns, self.features)
        weights = [(int(m), int(k)) for m, k in (unit.weight(0, element) for element in range(unit.a_length))]
        places = {
            "query": [(0, element) for element in range(unit.b_length)],
            "key": weights,
            "value": [(k, m) for m, k in weights],
        }
        body = writer.render(
            "matrix/attention.cl",
            **asdict(self),
            holes=holes,
            unit=unit,
            instruction=instruction,
            threads=self.threads(unit),
            strips=strips,
            parts=parts,
            runs={name: _runs(places[name], holes.alignment(name)) for name in places},
            vector=vector,
            each_sum=[[f"mixed[{block}]"] for block in range(self.features // unit.m)],
        )
        groups = holes.batches * strips * parts
        return writer.finish("attention", body, groups, self.threads(unit), preamble=instruction.preamble())


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    """`work` is the number of queries."""
    attention, unit = group.core, HALF_UNITS[capabilities.matrix_unit]
    assert isinstance(attention, Attention)
    if any(load.source.dtype != FLOAT16 for load in attention.expressions[:3]):
        return {}
    heads, keys = sizes.estimate(count(attention.axes[:-2])), sizes.estimate(attention.keys.extent)
    depth, features = int(attention.depth.extent), int(attention.axes[-1].extent)
    shares = {int(sizes.round_up(math.ceil(features / parts), unit.m)) for parts in (1, 2, 3, 4, 8)}
    costs: Costs = {}
    for shape in itertools.product((32, 64, 128), (16, 32, 64), sorted(shares), (True, False)):
        tiles = UnitAttention(*shape)
        if (
            tiles.threads(unit) <= min(capabilities.max_work_group, 256)
            and tiles.registers(unit, depth) <= registers_of(unit, capabilities)
            and tiles.local_memory(unit, depth) <= _MOST_LOCAL_MEMORY
        ):
            groups = heads * math.ceil(work / tiles.rows) * math.ceil(features / tiles.features)
            busy = max(math.ceil(groups / capabilities.compute_units) * (tiles.rows + 32), 128)
            steps = math.ceil(keys / tiles.keys) * (tiles.keys + 16)
            costs[tiles] = busy * steps * (depth * (1 if tiles.holds_queries else 1.5) + tiles.features + 64)
    return costs
