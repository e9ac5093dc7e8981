"""Readies weights for Winograd's inner product, which trades multiplications for additions.

    (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1

The third term is the same for every column and the fourth for every row, so two terms take one
multiplication. That keeps its digits only where a and b are of one size. Here each column is brought to that
size. The kernel does the same for each row, and checks its sums.
"""

from collections.abc import Sequence

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.tensor import Contract, Tensor
from clinfer.compiler.schedule.faint_columns import level_columns
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.operands import places_of, rows_of
from clinfer.compiler.schedule.weights import column_peaks, is_constant, tabulated, weight_axes
from clinfer.compiler.schedule.winograd import has_its_shape

USUAL_SIZE = 1 / 12  # of a weight, in a column whose peak is just under a half
RUN = 32  # the channels and the columns are multiples of this
FEWEST_ROWS, _NARROWEST = 32, 128  # to repay the work on rows and on results
_LEAST_SHARE = 1 / 3  # of a model's products, to repay a longer first compile
_SAMPLES = 16


def level_for_crossing(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Gives those of these products of floats whose columns it has levelled."""
    products = {tensor: tensor.definition for tensor in tensors if isinstance(tensor.definition, Contract)}
    work = {tensor: sizes.estimate(tensor.size * count(own.inner)) for tensor, own in products.items()}
    large = [tensor for tensor, product in products.items() if _is_large(product)]
    if sum(work[tensor] for tensor in large) < _LEAST_SHARE * sum(work.values()):
        return set()
    levelled = set()
    for tensor in large:
        if _are_ordinary(products[tensor], column_peaks(products[tensor])):
            level_columns(tensor)
            levelled.add(tensor)
    return levelled


def _is_large(product: Contract) -> bool:
    columns, channels, rows = count(product.columns), product.inner[-1].extent, rows_of(product)
    if not (product.in_floats and is_constant(product.right)) or product.blocks:
        return False
    return (
        sizes.is_static([columns, count(product.inner)])
        and count(weight_axes(product)) == columns
        and all(size % RUN == 0 and size >= _NARROWEST for size in (columns, channels))
        and sizes.bounds(count(rows))[1] >= FEWEST_ROWS
        and not has_its_shape(product, rows, product.columns)
    )


def _are_ordinary(product: Contract, peaks: np.ndarray) -> bool:
    """Sparse weights would often fail the kernel's check, and sums of short numbers must stay exact."""
    if not ((peaks > 2.0**-30) & (peaks < 2.0**30)).all():
        return False
    sample = sizes.new_axis(_SAMPLES)
    places = places_of(sample.expr * (count(product.inner) // _SAMPLES), product.inner)
    weights = evaluate(tabulated(substitute(product.right, places), [sample, *weight_axes(product)]))
    shares = np.abs(weights) / np.ldexp(1.0, np.frexp(peaks)[1])
    return bool((shares > 1 / 128).mean() > 0.5 and (shares * 2**7 % 1).any())
