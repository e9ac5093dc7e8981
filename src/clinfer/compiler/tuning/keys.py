"""Describes a group by what makes one choice faster than another, so that results carry between models."""

from collections import Counter
from collections.abc import Sequence

from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.compiler.tuning import Results


def _extents(axes: Sequence[Atom]) -> str:
    return "x".join(str(axis.extent) if isinstance(axis.extent, int) else "n" for axis in axes) or "1"


def describe(group: Group) -> str:
    core = group.core
    parts = list(walk(*(store.value for store in group.stores)))
    if isinstance(core, Product):
        kind = (
            f"product {core.packed.source.dtype} columns {_extents(core.columns)} "
            f"depth {_extents(core.inner)}"
        )
        kind += f" window {core.window.slides}" if core.window else ""
    elif isinstance(core, Attention):
        kind = (
            f"attention {core.query.source.dtype} heads {_extents(core.axes[:-2])} "
            f"depth {_extents([core.depth, core.axes[-1]])}"
        )
    else:
        reductions = [f"{part.op} {_extents(part.args[1])}" for part in parts if part.op in REDUCTIONS]
        kind = " ".join(
            ["loops", _extents(group.axes[-2 if reductions and not group.columns else -1 :]), *reductions]
        )
    ops = Counter(part.op for part in parts if part.op in ("load", "exp", "erf", "tanh"))
    stores = [f"store {store.buffer.dtype}" for store in group.stores]
    return ", ".join([kind, *(f"{op} {number}" for op, number in sorted(ops.items())), *stores])


def preferences(group: Group, tuned: Results) -> dict[int, str]:
    return {int(work): choice for work, choice in tuned.get(describe(group), {}).items()} if tuned else {}
