"""Finds out by experiment whether requests may share a batch.

An open first size is not enough: a mean over the batch, or quantisation with one scale for a whole
tensor, would let one client's data change another's answer.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from clinfer.errors import ClinferError
from clinfer.wire.tensors import Tensors, TensorSpec, is_float, made_up_inputs

Run = Callable[[Tensors], Tensors]

_ROWS = 3
# Another batch size may take another kernel, which rounds differently. The same size may not.
_ACROSS_SIZES = {"fp32": 1e-4, "fp16": 1e-2}
_SAME_SIZE = 1e-6
_SENTINEL = 1e30  # masks hold such values, which say nothing of an output's scale


def why_rows_depend(run: Run, inputs: Sequence[TensorSpec], length: int, precision: str) -> str | None:
    """None if each row of every output depends on the same row of the inputs alone."""
    if not inputs:
        return "it has no inputs"
    for spec in inputs:
        if not spec.shape or isinstance(spec.shape[0], int):
            return f"the first size of input '{spec.name}' is fixed"
    random = np.random.default_rng(0)
    batch = made_up_inputs(inputs, {spec.name: spec.filled_shape(_ROWS, length) for spec in inputs}, random)
    try:
        together = run(batch)
        alone = [run(_row(batch, row)) for row in range(_ROWS)]
    except ClinferError as error:
        return f"a trial batch failed: {error}"
    for name, array in together.items():
        if any(array.shape != (_ROWS, *one[name].shape[1:]) or one[name].shape[:1] != (1,) for one in alone):
            return f"output '{name}' doesn't have one row for each row of the inputs"
        tolerance = _ACROSS_SIZES["fp16" if array.itemsize == 2 else precision]
        if not _close(array, np.concatenate([one[name] for one in alone]), tolerance, on_average=True):
            return f"output '{name}' differs between a row alone and the same row in a batch"
    for kept in (0, _ROWS - 1):
        for changed in _with_other_mates(batch, kept, random):
            try:
                outputs = run(changed)
            except ClinferError:
                continue  # such values are refused, and a refused batch is split
            for name, array in together.items():
                if outputs[name].shape != array.shape or not _close(
                    outputs[name][kept], array[kept], _SAME_SIZE
                ):
                    return f"a row of output '{name}' changes with the other rows of its batch"
    return None


def _row(batch: Tensors, row: int) -> Tensors:
    return {name: array[row : row + 1] for name, array in batch.items()}


def _with_other_mates(batch: Tensors, kept: int, random: np.random.Generator) -> Iterator[Tensors]:
    """The batch with every row but one replaced: by small values, large ones, and NaN, which taints."""
    for scale, integers in ((1.0, 2), (0.0, 1), (1e4, 100), (1e30, 2), (np.nan, 2)):
        changed = {}
        for name, array in batch.items():
            values: np.ndarray
            if is_float(array.dtype):
                values = random.standard_normal(array.shape) * scale
            else:
                values = random.integers(0, integers, array.shape)
            with np.errstate(over="ignore"):
                changed[name] = values.astype(array.dtype)
            changed[name][kept] = array[kept]
        yield changed


def _close(got: np.ndarray, expected: np.ndarray, tolerance: float, *, on_average: bool = False) -> bool:
    if not is_float(expected.dtype):
        return np.array_equal(got, expected)
    got, expected = np.ravel(got).astype(np.float64), np.ravel(expected).astype(np.float64)
    usual = np.abs(expected) < _SENTINEL
    if not np.allclose(got[~usual], expected[~usual], rtol=tolerance, equal_nan=True):
        return False
    if not usual.any():
        return True
    sizes = np.abs(expected[usual])
    errors = np.abs(got[usual] - expected[usual]) / (sizes + sizes.mean() + np.finfo(np.float32).tiny)
    return bool((errors.mean() if on_average else errors.max()) <= tolerance)
