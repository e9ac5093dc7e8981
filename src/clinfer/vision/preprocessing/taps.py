"""Resampling along one axis as a table of weights. The kernels know no filter: they apply such tables."""

import math
from dataclasses import dataclass

import numpy as np

MOST_LANES = 16  # the CPU's kernel reads up to this many at a time
_SUPPORT = {"area": 0.5, "bilinear": 1.0, "bicubic": 2.0}
_NEGLIGIBLE = 1e-7

Scattered = tuple[np.ndarray, np.ndarray]  # source indices and their weights, a row for each result


@dataclass(frozen=True)
class Taps:
    starts: np.ndarray  # int32 [target]: the first source index that each target index reads; it never falls
    weights: np.ndarray  # float32 [tap, target]: all zero in the padding

    @property
    def count(self) -> int:
        return len(self.weights)


def taps_for(
    source: int, resized: int, shift: int, target: int, *, filter: str, antialias: bool, enlarges: bool
) -> Taps:
    """`source` pixels become `resized`, which start at `shift` among `target` pixels.

    `enlarges` says that either axis grows, which changes what OpenCV means by "area" for both.
    """
    shown = np.arange(max(0, -shift), min(resized, target - shift))
    if antialias:
        indices, weights = _as_pillow(shown, source, resized, filter)
    else:
        indices, weights = _as_opencv(shown, source, resized, filter, enlarges)
    indices = indices.astype(np.int64).clip(0, source - 1)
    matters = np.abs(weights) > _NEGLIGIBLE
    starts = np.minimum.accumulate(np.where(matters, indices, source).min(1)[::-1])[::-1]
    count = int((np.where(matters, indices, 0).max(1) - starts).max()) + 1
    starts = np.minimum(starts, source - count)
    table = np.zeros((count, len(shown)))
    results = matters.nonzero()[0]
    np.add.at(table, (indices[matters] - starts[results], results), weights[matters])
    before = max(shift, 0)
    padding = before, target + -target % MOST_LANES - before - len(shown)
    return Taps(
        np.pad(starts, padding, "edge").astype(np.int32), np.pad(table, ((0, 0), padding)).astype(np.float32)
    )


def _as_pillow(shown: np.ndarray, source: int, resized: int, filter: str) -> Scattered:
    """The filter widens as the picture shrinks, and is cut off and scaled up at the edges."""
    ratio = source / resized
    if filter == "nearest":
        # Pillow steps along by adding, and its rounding errors decide the ties.
        centres = np.cumsum([ratio / 2] + [ratio] * int(shown[-1]))[shown, None]
        return np.floor(centres), np.ones_like(centres)
    centres, widening = (shown[:, None] + 0.5) * ratio, max(ratio, 1.0)
    support = _SUPPORT[filter] * widening
    indices = np.floor(centres - support + 0.5) + np.arange(2 * math.ceil(support) + 1)
    distances = (indices - centres + 0.5) * (1 / widening)
    if filter == "area":
        weights = ((distances > -0.5) & (distances <= 0.5)).astype(np.float64)
    else:
        weights = _triangle(distances) if filter == "bilinear" else _cubic(distances, -0.5)
    weights *= (indices >= 0) & (indices < np.minimum(np.floor(centres + support + 0.5), source))
    return indices, weights / weights.sum(1, keepdims=True)


def _as_opencv(shown: np.ndarray, source: int, resized: int, filter: str, enlarges: bool) -> Scattered:
    """The filter keeps its width, and the edge pixels repeat."""
    growth = resized / source
    ratio, places = 1 / growth, shown[:, None]
    if filter == "nearest":
        return np.floor(places * ratio), np.ones(places.shape)
    if filter == "area" and enlarges:
        first = np.floor(places * ratio)
        beyond = np.maximum((places + 1 - (first + 1) * growth).astype(np.float32), 0) % 1
        return first + np.arange(2), np.hstack([1 - beyond, beyond])
    if filter == "area":
        indices = np.floor(places * ratio) + np.arange(math.ceil(ratio) + 1)
        covered = np.minimum(indices + 1, (places + 1) * ratio) - np.maximum(indices, places * ratio)
        return indices, np.maximum(covered, 0) / ratio
    centres, reach = (places + 0.5) * ratio - 0.5, int(_SUPPORT[filter])
    indices = np.floor(centres) + np.arange(1 - reach, 1 + reach)
    return indices, _triangle(indices - centres) if filter == "bilinear" else _cubic(indices - centres, -0.75)


def _triangle(distances: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(distances), 0)


def _cubic(distances: np.ndarray, sharpness: float) -> np.ndarray:
    """Keys' cubic convolution."""
    away = np.abs(distances)
    near = ((sharpness + 2) * away - (sharpness + 3)) * away**2 + 1
    far = sharpness * (away - 1) * (away - 2) ** 2
    return np.where(away < 1, near, np.where(away < 2, far, 0))
