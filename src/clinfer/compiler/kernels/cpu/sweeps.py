"""What the CPU's kernels without a core share: tasks dealt out to work-items, and runs taken in vectors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels.emitter import Emitter
from clinfer.compiler.kernels.nests import widest_dividing

SHARE = 8192  # elements for one work-item: enough to hide the cost of starting it
Places = dict[Atom, Size]


@contextmanager
def tasks_in_shares(out: Emitter, tasks: Size, task_size: Size) -> Iterator[tuple[Size, Size]]:
    """Opens the loop over a work-item's tasks. Gives the task, and the number of work-items."""
    writer = out.writer
    share = sizes.maximum(SHARE // sizes.maximum(task_size, 1), 1)
    first = f"({writer.index_type})get_group_id(0) * {writer.size(share)}"
    end = f"min({first} + {writer.size(share)}, ({writer.index_type}){writer.size(tasks)})"
    with out.loop("task", tasks, first, end) as task:
        yield task, sizes.ceil_div(tasks, share)


def sweep(out: Emitter, length: Size, part: tuple[str, int] | None, visit: Callable[[Size], None]) -> None:
    """Visit a run, or one numbered piece of it: whole vectors, then the elements that are left."""

    def limits(unit: int, start: Size, stop: Size) -> tuple[str, str]:
        first, last, index = out.writer.size(start), out.writer.size(stop), out.writer.index_type
        if part is None:
            return first, last
        begin = f"({index})({part[0]}) * {part[1] // unit}"
        return f"max({begin}, ({index}){first})", f"min({begin} + {part[1] // unit}, ({index}){last})"

    if length == 1:
        return visit(0)
    vectors = length // out.width
    if vectors != 0:
        with out.loop("vector", vectors, *limits(out.width, 0, vectors)) as vector:
            visit(vector * out.width + out.lane)
    if not is_multiple(length, out.width):
        with out.loop("single", length, *limits(1, vectors * out.width, length)) as single:
            visit(single)
    return None


def fills_a_vector(length: Size, width: int) -> bool:
    return isinstance(length, int) and length >= width


def sweep_overlapping(out: Emitter, length: Size, visit: Callable[[Size], None]) -> None:
    """For a visit that can be repeated. The last vector ends with the run, and leaves no elements over."""
    if is_multiple(length, out.width) or not fills_a_vector(length, out.width):
        return sweep(out, length, None, visit)
    unit = widest_dividing(length, out.width)
    with out.loop("vector", sizes.ceil_div(length, out.width)) as vector:
        return visit(
            unit * sizes.minimum(vector * (out.width // unit), (length - out.width) // unit) + out.lane
        )


@contextmanager
def unless_rough(out: Emitter, write_briefly: Callable[[], None]) -> Iterator[None]:
    """A rough build takes the brief form in place of this block, since its time goes with the length."""
    out.line("#ifdef ROUGH")
    with out.block(), out.without_unrolling():
        write_briefly()
    out.line("#else")
    with out.block():
        yield
    out.line("#endif")


def width_for(length: Size, widest: int) -> int:
    """A narrower vector that leaves nothing over can beat the widest."""
    dividing, typical = widest_dividing(length, widest), sizes.estimate(length)
    return dividing if dividing >= min(8, typical // 2 + 1) or typical < widest else widest


def margins_in(*roots: Value) -> list[Size]:
    found = [
        part.mask if part.op == "load" else part.args for part in walk(*roots) if part.op in ("load", "holds")
    ]
    return list(dict.fromkeys(margin for margins in found for margin in margins))
