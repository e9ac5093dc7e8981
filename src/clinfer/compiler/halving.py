"""Inputs that the host may round to halves, so that half as much of them crosses the bus."""

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32
from clinfer.compiler.ir.rewriting import Rewriter
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.groups import Buffer, Group, Schedule, Store, buffers_of
from clinfer.runtime.plan import LEAST_HALVED


def halved_inputs(schedule: Schedule) -> tuple[int, ...]:
    """The numbers of those that can be large, and whose every reader would only round them itself."""
    groups = [step for step in schedule.steps if isinstance(step, Group)]
    return tuple(
        number
        for number, source in enumerate(schedule.inputs)
        if source.dtype == FLOAT32
        and sizes.bounds(source.size)[1] >= LEAST_HALVED
        and source not in schedule.outputs
        and all(_only_rounds(group, source) for group in groups if source in buffers_of(group))
    )


def _only_rounds(group: Group, source: Buffer) -> bool:
    holes: dict[Value, Value] = {}  # one for each, or a choice between two would lose its test

    def without_casts(value: Value) -> Value:
        is_cast = value.op == "round_to" and value.args[1] == FLOAT16 and _passes_on(value.args[0], source)
        return holes.setdefault(value, Value("hole", (f"cast{len(holes)}",), FLOAT32)) if is_cast else value

    def is_rounded(store: Store) -> bool:
        value = Rewriter(replace=without_casts)(store.value)
        return _passes_on(value, source) if store.buffer.dtype == FLOAT16 else not _reads(source, value)

    return group.core is None and all(
        is_rounded(store) and not _reads(source, store.address) for store in group.stores
    )


def _passes_on(value: Value, source: Buffer) -> bool:
    """Whether it is one of the source's elements as it stands, or has nothing to do with them."""
    if value.op == "load":
        return not _reads(source, *value.index, *value.mask)
    if value.op == "where":
        test, *options = value.args
        return not _reads(source, test) and all(_passes_on(option, source) for option in options)
    return not _reads(source, value)


def _reads(source: Buffer, *parts: Value | Size) -> bool:
    return any(load.source is source for load in loads_in(*parts))
