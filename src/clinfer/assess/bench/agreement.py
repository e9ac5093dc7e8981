"""Whether a side's outputs are those of the reference."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.tools.tensors import Tensors, is_float

TOLERANCES = {"fp32": 2e-3, "fp16": 5e-2}

_LEAST_AGREEMENT = 0.99
_TIE = 0.005  # of the spread of a row's scores
_SENTINEL = 1e30  # masks hold such values, which say nothing of an output's scale


@dataclass(frozen=True)
class Agreement:
    error: float | None  # the largest, relative to the value plus the output's root mean square
    tolerance: float
    top_answer: float | None  # the share of rows with the same highest score; judged in fp16
    samples: int
    problem: str | None


def varying_outputs(first: Sequence[Tensors], second: Sequence[Tensors]) -> set[str]:
    """Outputs that differ between two runs of the reference, as those of a model that draws noise do."""
    return {
        name
        for one, other in zip(first, second, strict=False)
        for name, array in one.items()
        if array.shape != other[name].shape or _error(other[name], array) > TOLERANCES["fp32"]
    }


def compare_outputs(
    got: Sequence[Tensors],
    expected: Sequence[Tensors],
    precision: str,
    *,
    tolerance: float | None = None,
    skipped: Collection[str] = (),
) -> Agreement:
    half = precision == "fp16" or any(
        is_float(array.dtype) and array.itemsize == 2 for array in expected[0].values()
    )
    allowed = tolerance or TOLERANCES["fp16" if half else "fp32"]
    worst, worst_name = 0.0, ""
    same_top: list[np.ndarray] = []
    for outputs, reference in zip(got, expected, strict=True):
        for name, wanted in reference.items():
            if name in skipped:
                continue
            if name not in outputs or outputs[name].shape != wanted.shape:
                found = f"has shape {list(outputs[name].shape)}" if name in outputs else "is missing"
                problem = f"Output '{name}' {found}; the reference's has shape {list(wanted.shape)}."
                return Agreement(None, allowed, None, len(got), problem)
            if half and not is_float(wanted.dtype):  # labels or indices: the top answer itself
                same_top.append((outputs[name] == wanted).ravel())
                continue
            if (error := _error(outputs[name], wanted)) > worst:
                worst, worst_name = error, name
            if name == next(iter(reference)) and is_float(wanted.dtype) and wanted.size and wanted.ndim:
                same_top.append(_same_top(outputs[name], wanted))
    rows = np.concatenate(same_top) if same_top else np.empty(0)
    top = float(rows.mean()) if rows.size else None
    verdict = None
    if worst == np.inf:
        verdict = f"Output '{worst_name}' has integers, NaNs or infinities that differ from the reference's."
    elif worst > allowed:
        verdict = f"Output '{worst_name}' is off by {worst:.2g}, and {allowed:g} is allowed."
    elif half and top is not None and top < _LEAST_AGREEMENT:
        verdict = f"The top answer is the reference's in only {top:.1%} of the rows."
    return Agreement(worst if worst < np.inf else None, allowed, top, len(got), verdict)


def _error(got: np.ndarray, wanted: np.ndarray) -> float:
    if not is_float(wanted.dtype):
        return 0.0 if np.array_equal(got, wanted) else np.inf
    got, wanted = np.ravel(got).astype(np.float64), np.ravel(wanted).astype(np.float64)
    finite = np.isfinite(wanted)
    if (
        not np.array_equal(got[~finite], wanted[~finite], equal_nan=True)
        or not np.isfinite(got[finite]).all()
    ):
        return np.inf
    got, wanted = got[finite], wanted[finite]
    usual = wanted[np.abs(wanted) < _SENTINEL]
    scale = max(float(np.sqrt(np.mean(usual**2))) if usual.size else 0.0, 1e-6)
    return float(np.max(np.abs(got - wanted) / (np.abs(wanted) + scale), initial=0.0))


def _same_top(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each row, whether the side's choice is the reference's, or all but tied with it."""
    scores = np.asarray(wanted, np.float64).reshape(-1, wanted.shape[-1])
    scores = np.where(np.abs(scores) < _SENTINEL, scores, np.nan)
    choices = np.asarray(got, np.float64).reshape(scores.shape).argmax(-1)
    best, least = np.fmax.reduce(scores, axis=-1), np.fmin.reduce(scores, axis=-1)
    return ~(best - scores[np.arange(len(scores)), choices] > _TIE * (best - least))
