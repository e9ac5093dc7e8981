"""Limits that a float provably stays within, whatever the inputs are. NaN is left aside."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from clinfer.compiler.ir.arithmetic import MEANINGS
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ir.values import Value

Interval = tuple[float, float]
ANY: Interval = (-math.inf, math.inf)
_MONOTONIC = ("neg", "exp", "expm1", "log1p", "sqrt", "tanh", "atan", "add", "sub", "mul", "min", "max")


def intervals_of(parts: Sequence[Value], tensors: Mapping[Tensor, Interval]) -> dict[Value, Interval]:
    """`parts` come operands first."""
    found: dict[Value, Interval] = {}
    for part in parts:
        operands = [found[arg] for arg in part.args if isinstance(arg, Value)]
        low, high = _interval(part, operands, tensors) if part.dtype.kind == "f" else ANY
        found[part] = (low, high) if low <= high else ANY
    return found


def _interval(value: Value, operands: list[Interval], tensors: Mapping[Tensor, Interval]) -> Interval:
    op, first, last = value.op, value.args[0], value.args[-1]
    if op == "const":
        return value.number, value.number
    if op == "load":
        return _hull(*tensors.get(value.source, ANY), *[0.0] * bool(value.mask))
    if op in ("sin", "cos", "erf"):
        return -1, 1
    if op == "sub" and last.op == "floor" and last.args[0] is first:
        return 0, 1
    if op == "abs":
        return 0, max(map(abs, operands[0]))
    if op == "where":
        return _hull(*operands[1], *operands[2])
    if op not in _MONOTONIC or (op in ("add", "sub", "mul") and ANY in operands):
        return ANY
    with np.errstate(all="ignore"):
        corners = MEANINGS[op](*np.ix_(*np.array(operands, float)))
    return float(corners.min()), float(corners.max())


def _hull(*numbers: float) -> Interval:
    return min(numbers), max(numbers)
