"""Attention's masks and biases, for a kernel that has a query in each lane."""

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import BOOL, FLOAT32
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.kernels.emitter import Emitter
from clinfer.compiler.kernels.holes import AttentionHoles
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import DOT, Group

# In which of their operands.
_MONOTONE = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), (0, 1)),
    **dict.fromkeys(("div", "tanh", "round_to", "after"), (0,)),
    "where": (1, 2),
}


class MaskedHoles(AttentionHoles):
    """A *plane* is a mask or bias that lies along the keys. The kernel transposes it into `planes`."""

    def __init__(self, writer: KernelWriter, group: Group) -> None:
        super().__init__(writer, group)
        self.planes = [load for load in loads_in(self.attention.score) if self._is_plane(load)]
        self.may_hide = self.attention.keys in self.attention.score.axes and _is_monotone(
            self.attention.score
        )

    def _is_plane(self, load: Value) -> bool:
        (address,), row = load.index, self._rows[0]
        is_across = row in load.axes and stride_along(address, row) != 1
        is_along = stride_along(address, self.attention.keys) == 1
        return is_across and is_along and load.dtype in (BOOL, FLOAT32)

    def plane_of_query(self, number: int, row: str, vector: str, width: int, target: str) -> str:
        """Statements that give `target` a plane's part for one query and the `vector`th `width` keys."""
        out = Emitter(self._writer, width)
        with out.block():
            key = out.variable(vector, sizes.maximum(self.keys // width, 2)) * width + out.lane
            places = self._at(out, self._rows[0], row) | {self.attention.keys: key}
            out.line(
                f"{target} = {out.widened(out.placed(self.planes[number].cast(FLOAT32), places), width)};"
            )
        return out.text()

    def plane_of_key(self, number: int, first_row: str, key: str, width: int, target: str) -> str:
        """The same, for one key and `width` queries."""
        return self._across_queries(self.planes[number].cast(FLOAT32), first_row, key, width, target)

    def scores(self, first_row: str, key: str, width: int, dot: str, planes: str) -> str:
        """Turns the variable `dot` into scores. `planes` is the format of their variables."""
        score = self._across_queries(self.attention.score, first_row, key, width, dot, planes)
        return f"{score}\n{self.mark_nan(dot)}"

    def _across_queries(
        self, value: Value, first_row: str, key: str, width: int, target: str, planes: str = ""
    ) -> str:
        out = Emitter(self._writer, width)
        known = {DOT: out.hole(target, FLOAT32, vector=True)}
        for number, plane in enumerate(self.planes if planes else ()):
            known[plane] = out.hole(planes.format(number), FLOAT32, vector=True).cast(plane.dtype)
        with out.block():
            row = out.variable(first_row, sizes.maximum(self.rows, 2)) + out.lane
            places = self._at(out, self.attention.keys, key)
            places[self._rows[0]] = sizes.minimum(row, self.rows - 1)
            out.line(f"{target} = {out.widened(out.placed(value, places, known), width)};")
        return out.text()


def _is_monotone(score: Value) -> bool:
    """Then, for a range of dot products, it is greatest at one of the ends."""
    while score is not DOT:
        places = [number for number, arg in enumerate(score.args) if DOT in walk(arg)]
        if len(places) != 1 or places[0] not in _MONOTONE.get(score.op, ()):
            return False
        score = score.args[places[0]]
    return True
