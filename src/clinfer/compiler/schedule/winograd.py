"""Winograd's F(4x4, 3x3): a 3x3 convolution of stride 1 with a quarter of the multiplications.

A 6x6 patch and a filter are each transformed, multiplied point by point and summed over the channels, and
the sums are transformed into 4x4 results. The filters' transform is done here, and the rest by the kernel.

The transforms mix all of a patch's pixels, so a NaN, or the rounding of a huge value, would reach results
that it has no part in. The kernel works such a patch out directly, from the plain filters.
"""

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.fingerprints import fingerprint
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.rewriting import at_open_sizes_of_one
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Constant, Contract, Tensor
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.weights import is_constant, tabulated

TILE, TAPS, PATCH = 4, 3, 6
# With infinity, where the polynomials are sampled. These lose a third as many digits as 0, ±1 and ±2.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
_CHANNELS = range(16, 512 + 1, 8)  # fewer don't repay the transforms; more overflow a core's cache
_LEAST_COLUMNS = 16
_LARGEST_WEIGHT = 2.0**40  # times the largest pixel that is transformed, it is far from overflowing
_TILES_FOR_A_FETCH = 16  # the weights grow fourfold, and reading them takes as long as this many tiles
# Transformed, these come from memory. For few tiles, a plain sum that leaves out zeros is then faster.
_LARGE_FILTERS = 256 * 256


def _samples(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    patch = np.linalg.inv(_samples(PATCH)).T.round(12)
    # Scaled so that each row ends in a 1, which saves the kernel a multiplication.
    scales = np.array([[row[row.nonzero()][-1]] for row in patch])
    return patch / scales, _samples(TAPS) * scales, _samples(TILE).T


OF_PATCH, OF_FILTER, OF_SUMS = _transforms()


def transformed_filters(
    contract: Contract, rows: tuple[Atom, ...], columns: tuple[Atom, ...], *, skips_zeros: bool
) -> Tensor | None:
    """By point or plain tap, channel and column, if this is such a convolution and the transforms pay."""
    if len(rows) < 2 or len(columns) != 1 or not _slides(contract, rows[-2:]):
        return None
    channels, width = contract.inner[-1].extent, columns[0].extent
    if not is_constant(contract.right) or not sizes.is_static([channels, width]):
        return None
    if channels not in _CHANNELS or width < _LEAST_COLUMNS:
        return None
    if not _pays(rows, is_rivalled=skips_zeros and int(channels * width) >= _LARGE_FILTERS):
        return None
    plain = tabulated(contract.right, (*contract.inner, *columns))
    filters = evaluate(plain).reshape(TAPS * TAPS, -1)
    if (filters == np.rint(filters)).all():  # sums of whole numbers are exact, and must stay so
        return None
    if not np.abs(filters).max() < _LARGEST_WEIGHT:
        return None
    both = np.empty((PATCH * PATCH + TAPS * TAPS, filters.shape[1]), np.float32)
    np.matmul(np.kron(OF_FILTER, OF_FILTER).astype(np.float32), filters, out=both[: PATCH * PATCH])
    both[PATCH * PATCH :] = filters
    shape, name = (len(both), int(channels), int(width)), f"transform of {fingerprint(plain, {})}"
    return Tensor(shape, both.dtype, Constant(both.reshape(shape), name))


def _slides(contract: Contract, image: tuple[Atom, ...]) -> bool:
    """Whether a step to the next tap is a step to the next pixel."""
    taps = contract.inner[:-1]
    return [tap.extent for tap in taps] == [TAPS, TAPS] and all(
        (step := stride_along(place, axis)) is not None and step == stride_along(place, tap)
        for place in (*contract.left.index, *contract.left.mask)
        for axis, tap in zip(image, taps, strict=True)
    )


def _pays(rows: tuple[Atom, ...], *, is_rivalled: bool) -> bool:
    """An image whose size is open is taken to be large, and a batch to be one image."""
    *batch, height, width = rows
    if not sizes.is_static([height.extent, width.extent]):
        return True
    images = max(int(at_open_sizes_of_one(count(batch))), 1)
    tiles = images * int(sizes.ceil_div(height.extent, TILE) * sizes.ceil_div(width.extent, TILE))
    direct = images * int(height.extent * width.extent) * TAPS * TAPS
    if is_rivalled and tiles <= _TILES_FOR_A_FETCH:
        return False
    return 1.5 * max(tiles, _TILES_FOR_A_FETCH) * PATCH * PATCH < direct
