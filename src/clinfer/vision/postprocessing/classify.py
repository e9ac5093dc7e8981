"""A classifier's best classes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.errors import ClinferError
from clinfer.session import InferenceSession
from clinfer.vision.checks import check_choice, check_number
from clinfer.vision.kernels.launcher import (
    ints,
)
from clinfer.vision.postprocessing.base import FLOAT, Postprocess, shapes_of
from clinfer.vision.postprocessing.results import Classes
from clinfer.vision.preprocessing.placement import Placement

_ACTIVATIONS = ("auto", "softmax", "sigmoid", "none")


class TopK(Postprocess[Classes]):
    """A classifier's best classes. "auto" applies softmax unless all scores already lie from 0 to 1."""

    def __init__(
        self,
        session: InferenceSession,
        k: int = 5,
        *,
        activation: str = "auto",
        threshold: float | None = None,
        labels: Sequence[str] = (),
        classes: Sequence[int | str] | None = None,
    ) -> None:
        super().__init__(session, labels, classes)
        check_number("k", k, 1, 10_000, whole=True)
        check_choice("activation", activation, _ACTIVATIONS)
        if threshold is not None:
            check_number("threshold", threshold, 0, 1)
        self._k, self._activation = k, _ACTIVATIONS.index(activation)
        self._threshold = -math.inf if threshold is None else threshold

    def _enqueue(
        self, outputs: list[DeviceArray], placement: Placement | None
    ) -> tuple[DeviceArray, Callable[[np.ndarray], Classes]]:
        scores = next(
            (item for item in outputs if math.prod(item.shape) == max(item.shape, default=1) > 0), None
        )
        if scores is None:
            raise ClinferError(f"A classifier gives one row of scores, and this gave {shapes_of(outputs)}.")
        count = math.prod(scores.shape)
        result = self._link.empty((min(self._k, count), 2), FLOAT, "A result")
        kernel, group = self._kernel("top_k.cl", "top_k", scores, {})
        buffers = scores._allocation, self._wanted(count), result._allocation
        kernel.launch(
            group, *buffers, ints(count), ints(result.shape[0]), ints(self._activation), group=group
        )
        return result, self._decode

    def _decode(self, pairs: np.ndarray) -> Classes:
        pairs = pairs[(pairs[:, 0] >= 0) & (pairs[:, 1] >= self._threshold) & np.isfinite(pairs[:, 1])]
        return Classes(pairs[:, 0].astype(np.int64), pairs[:, 1], self._labels)
