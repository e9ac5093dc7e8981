import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.serving.independence import why_rows_depend
from clinfer.wire.tensors import TensorSpec

FLOATS = TensorSpec("x", np.dtype(np.float32), ("n", 16))
INTEGERS = TensorSpec("x", np.dtype(np.int64), ("n", None))


def reason(function, spec=FLOATS):
    with np.errstate(all="ignore"):
        return why_rows_depend(lambda inputs: {"y": function(inputs["x"])}, [spec], 32, "fp32")


def quantised_with_one_scale(x):
    scale = np.abs(x).max() / 30_000
    return np.round(x / scale) * scale


def lookup(ids):
    if ids.max() > 3:
        raise ClinferError("out of range")
    return np.arange(4.0)[ids]


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (np.tanh, FLOATS),
        (lambda x: x - x.mean(1, keepdims=True), FLOATS),
        (lambda x: x.argmax(1), FLOATS),
        (lookup, INTEGERS),
    ],
)
def test_independent_rows_may_share_a_batch(function, spec):
    assert reason(function, spec) is None


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x - x.mean(0), id="a mean over the batch"),
        pytest.param(lambda x: x.cumsum(0), id="a running sum"),
        pytest.param(lambda x: x + np.arange(len(x))[:, None], id="a row's position"),
        pytest.param(lambda x: x / len(x), id="the batch's size"),
        pytest.param(lambda x: x @ x.T, id="pairs of rows"),
        pytest.param(lambda x: x.sum(), id="no rows"),
        pytest.param(lambda x: x / max(1000, np.abs(x).max()), id="only with large values"),
        pytest.param(lambda x: x + 0 * x.sum(0), id="only with NaN"),
        quantised_with_one_scale,
    ],
)
def test_dependent_rows_are_found(function):
    assert "output 'y'" in reason(function)


def test_a_fixed_first_size_is_not_batched():
    assert "is fixed" in reason(np.tanh, TensorSpec("x", np.dtype(np.float32), (1, 16)))
