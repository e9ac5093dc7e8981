"""Zeroes subnormal weights. Dead channels leave them in trained models, and Intel's CPUs take up to a
hundred times as long to multiply one."""

from collections.abc import Iterable

import numpy as np

from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.faint_columns import DWARFING
from clinfer.compiler.schedule.groups import RESULT, Buffer, Group, Product, Routine

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_CHUNK = 1 << 16


def weights_and_biases(groups: Iterable[Group]) -> set[Buffer]:
    """Those that nothing but a product's sum reads. A divisor or a threshold must stay as it is."""
    summed: set[Buffer] = set()
    exact: set[Buffer] = set()
    for group in groups:
        roots = [store.value for store in group.stores]
        if isinstance(group.core, Product):
            summed.add(group.core.packed.source)
            roots.append(group.core.left)
        elif isinstance(group.core, Routine):
            exact.update(group.core.inputs)
        elif group.core is not None:
            roots += group.core.expressions
        exact |= _loaded(roots)
        for part in walk(*roots):
            adds_bias = part.op == "add" and any(operand is RESULT for operand in part.args)
            (summed if adds_bias else exact).update(_loaded(part.args))
    return {buffer for buffer in summed - exact if buffer.role == "constant" and buffer.dtype == FLOAT32}


def zero_subnormals(weights: np.ndarray) -> None:
    """In place, unless all of them are tiny."""
    if weights.size and max(weights.max(), -weights.min()) >= DWARFING:
        for start in range(0, weights.size, _CHUNK):
            chunk = weights[start : start + _CHUNK]
            chunk[np.abs(chunk) < _SMALLEST_NORMAL] = 0


def _loaded(operands: Iterable[object]) -> set[Buffer]:
    return {item.source for item in operands if isinstance(item, Value) and item.op == "load"}
