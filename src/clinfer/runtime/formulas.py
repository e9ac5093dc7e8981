"""Evaluates a plan's formulas. A new shape runs this from a cold cache, so it is kept flat and small."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clinfer.runtime.plan import Formula

# Its kind, the slot that it sets, and two operands. A sum's are a number and its other terms.
Step = tuple[str, int, int, Any]


def steps_of(formulas: Sequence[Formula], start: int, end: int) -> list[Step]:
    steps: list[Step] = []
    for slot, (kind, *operands) in enumerate(formulas[start:end], start):
        if kind == "sum":
            number = sum(factor for factor, *slots in operands if not slots)
            steps.append(("sum", slot, number, [(factor, slots) for factor, *slots in operands if slots]))
        elif kind != "given":
            steps.append((kind, slot, operands[0], operands[1]))
    return steps


def evaluate_steps(steps: Sequence[Step], values: list[int]) -> None:
    for kind, slot, first, second in steps:
        if kind == "sum":
            for term, factors in second:
                for factor in factors:
                    term *= values[factor]
                first += term
            values[slot] = first
            continue
        left, right = values[first], values[second]
        if kind == "min":
            values[slot] = left if left < right else right
        elif kind == "max":
            values[slot] = left if left > right else right
        elif kind.startswith("float"):
            values[slot] = int(np.dtype(kind).type(left / right))
        elif right:
            values[slot] = left // right if kind == "div" else left % right
        else:
            values[slot] = 0
