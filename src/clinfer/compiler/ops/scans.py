"""Running sums and products."""

from functools import partial

from clinfer.compiler.ir import build
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ops.arguments import axis_of, number
from clinfer.compiler.ops.registry import operator
from clinfer.compiler.ops.routines import scan
from clinfer.compiler.ops.views import padded


def flipped(x: Tensor, axis: int) -> Tensor:
    return build.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _cumulative(op: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = axis_of(number(axis), x.rank)
    x = flipped(x, along) if reverse else x
    x = padded(x, {along: (1, -1)}, "constant", int(op == "mul")) if exclusive else x
    x = scan(op, x, along)
    return flipped(x, along) if reverse else x


operator("CumSum")(partial(_cumulative, "add"))
operator("CumProd")(partial(_cumulative, "mul"))
