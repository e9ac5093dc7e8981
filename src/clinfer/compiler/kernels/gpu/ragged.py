"""The loop of a ragged reduction, which ends where the data say."""

from collections.abc import Mapping

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.ragged import ragged_length
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels.emitter import Emitter

_BLOCK = 8  # terms, where registers are plenty


def reduce_ragged(out: Emitter, reduction: Value, point: Mapping[Atom, Size]) -> Value:
    """Each term ends a chain of loads, so those of a block go together, link by link."""
    body, (axis,) = reduction.args
    length, (_, term, neutral) = ragged_length(reduction), body.args
    assert length is not None
    last = sizes.minimum(out.placed(length, point), axis.extent) - 1
    block = 1 if out.writer.capabilities.registers else _BLOCK
    total, stop = out.accumulator(reduction, vector=out.width > 1), out.index(last + 1)
    out.line("#pragma unroll 1")
    with out.loop("term", axis.extent, stop=stop, step=block) as first:
        places = [first, *(sizes.minimum(first + step, last) for step in range(1, block))]
        terms = [out.placed(term, {**point, axis: place}) for place in places]
        links = [part for part in walk(*terms) if part.op in ("checked", "load")]
        for link in sorted(links, key=lambda part: (len(part.inner_loads), part.op)):
            out.value(link)
        for step, own in enumerate(terms):
            is_due = values.holds(last - first - step if step else 0)
            out.accumulate(reduction.op, total, is_due.where(own, neutral))
    return total
