"""Reductions in which the data say how many terms each result has. Their axis is as long as any could be."""

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.sizes import Atom, Size, axes_of
from clinfer.compiler.ir.values import Value


def ragged(reduction: str, term: Value, axis: Atom, last: Size) -> Value:
    """Over the terms up to and with the `last`."""
    neutral = values.neutral_element(reduction, term.dtype)
    return values.reduced(reduction, values.holds(last - axis.expr).where(term, neutral), [axis])


def ragged_length(reduction: Value) -> Size | None:
    """None unless it is ragged."""
    body, (axis, *others) = reduction.args
    if others or body.op != "where" or body.args[0].op != "holds":
        return None
    last = body.args[0].args[0] + axis.expr
    is_ragged = sizes.reads_data(last) and axis not in axes_of(last)
    return (
        last + 1 if is_ragged and body.args[2] is values.neutral_element(reduction.op, body.dtype) else None
    )


def usual_length(reduction: Value) -> Size:
    """Of a ragged one, if its terms are spread evenly along the longest axis that its length varies with."""
    extents = (axis.extent for axis in axes_of(ragged_length(reduction) or 0))
    sharers = max(extents, key=sizes.estimate, default=1)
    return reduction.args[1][0].extent // sizes.maximum(sharers, 1) + 1
