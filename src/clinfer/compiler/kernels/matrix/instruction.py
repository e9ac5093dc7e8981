"""A unit as a kernel calls it: its types, a lane's places, and the instruction or its twin."""

from collections.abc import Callable

from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels import registers
from clinfer.compiler.kernels.emitter import Emitter
from clinfer.compiler.kernels.matrix.units import Unit
from clinfer.compiler.kernels.writer import KernelWriter


def vector(scalar: str, length: int) -> str:
    return f"{scalar}{length if length > 1 else ''}"


class Instruction:
    def __init__(self, writer: KernelWriter, unit: Unit, threads: int) -> None:
        self._writer, self.unit, self._subgroups = writer, unit, threads // unit.lanes
        self._is_twin = writer.capabilities.twins
        self.a_words, self.b_words = unit.a_length // unit.per_word, unit.b_length // unit.per_word
        self.a, self.b = vector("uint", self.a_words), vector("uint", self.b_words)
        self.sums = vector("float" if unit.per_word == 2 else "int", unit.d_length)
        # A twin's barriers, many times over, would take a compiler minutes.
        self.unroll = "#pragma unroll 1" if self._is_twin else "#pragma unroll"

    def opening(self) -> str:
        """Declares `thread`, `subgroup` and `lane`."""
        unit = self.unit
        if unit.has_lane_choice and not self._is_twin:  # nothing says which work-items such a subgroup has
            numbers = "subgroup = get_sub_group_id(), lane = get_sub_group_local_id()"
        else:
            numbers = f"subgroup = get_local_id(0) / {unit.lanes}, lane = get_local_id(0) % {unit.lanes}"
        lines = [f"const int {numbers}, thread = subgroup * {unit.lanes} + lane;"]
        if self._is_twin:
            length = self._subgroups * unit.lanes * (unit.a_length + unit.b_length)
            lines.append(self._writer.local("ushort", "swapped", length, 2 * length))
        return "\n".join(lines)

    def places(self, lane: str, found: Callable[[Size, Size], tuple[Size, Size]], *names: str) -> str:
        """Declares a map's two indices, for the first element of the lane that a variable holds."""
        out = Emitter(self._writer)
        indices = map(out.index, found(out.variable(lane, self.unit.lanes), 0))
        declared = ", ".join(f"{name} = {index}" for name, index in zip(names, indices, strict=False))
        return f"{out.text()}\nconst int {declared};"

    def multiply(self, sums: str, a: str, b: str) -> str:
        """Every work-item of the work-group must reach this statement."""
        return f"{sums} = multiply({a}, {b}, {sums}{', swapped' * self._is_twin});"

    def preamble(self) -> str:
        if self._is_twin:
            return self._writer.render("matrix/twin.cl", unit=self.unit, instruction=self)
        self._writer.enable_halves()
        heading = f"static {self.sums} multiply({self.a} a, {self.b} b, {self.sums} sums)"
        function = f"{heading} {{\nreturn {self.unit.call};\n}}"
        return f"{function}\n{registers.pinned(self.unit.lanes) * self.unit.has_lane_choice}"
