"""A classifier's best classes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.kernel import ints
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.vision.checks import check_choice, check_number
from clinfer.vision.model_files import model_config
from clinfer.vision.postprocessing.activation import is_within_0_and_1, which_are_probabilities
from clinfer.vision.postprocessing.base import FLOAT, NotFinite, Postprocess, Queued, shapes_of
from clinfer.vision.postprocessing.labels import GivenLabels
from clinfer.vision.postprocessing.results import Classes
from clinfer.vision.preprocessing.placement import Placement

_ACTIVATIONS = ("none", "softmax", "sigmoid")  # numbered as in top_k.cl


class TopK(Postprocess[Classes]):
    def __init__(
        self,
        session: InferenceSession,
        k: int = 5,
        *,
        activation: str = "auto",
        threshold: float | None = None,
        labels: GivenLabels | None = None,
        classes: Sequence[int | str] | None = None,
    ) -> None:
        """
        activation: "softmax", "sigmoid" or "none". "auto" is "none" if the graph itself gives probabilities.
        labels: a list or a file; by default the model's own.
        classes: keep only these, by number or label.
        """
        super().__init__(session, labels, classes)
        check_number("k", k, 1, 10_000, whole=True)
        check_choice("activation", activation, ("auto", *_ACTIVATIONS))
        if threshold is not None:
            check_number("threshold", threshold, 0, 1)
        self._k, self._threshold = k, -math.inf if threshold is None else threshold
        self._is_auto = activation == "auto"
        self._activations = self._activations_by_graph() if self._is_auto else [activation]

    def activation_for(self, shapes: Sequence[Sequence[Any]]) -> str:
        """What turns outputs of these shapes into scores. It never depends on their values."""
        number = _first_row(shapes) or 0
        if len(set(self._activations)) > 1 and len(shapes) != len(self._activations):
            raise ClinferError("Only some of the model's outputs are probabilities. Give them all, in order.")
        activation = self._activations[min(number, len(self._activations) - 1)]
        is_one_logit = self._is_auto and activation == "softmax" and set(shapes[number]) <= {1}
        return "sigmoid" if is_one_logit else activation

    def _activations_by_graph(self) -> list[str]:
        is_multi_label = model_config(self._session).get("problem_type") == "multi_label_classification"
        verdicts = which_are_probabilities(engine_of(self._session).plans.source)
        return [
            "none" if is_proved or _stores_only_0_to_1(port.type, grid) else _ACTIVATIONS[1 + is_multi_label]
            for is_proved, port, grid in zip(verdicts, self._session.get_outputs(), self._grids, strict=True)
        ]

    def _enqueue(self, outputs: list[DeviceArray], placement: Placement | None) -> Queued[Classes]:
        shapes = [item.shape for item in outputs]
        if (number := _first_row(shapes)) is None:
            raise ClinferError(f"A classifier gives one row of scores, and this gave {shapes_of(outputs)}.")
        scores, count = outputs[number], math.prod(shapes[number])
        names, activation = self._names_of(count), _ACTIVATIONS.index(self.activation_for(shapes))
        result = self.link.empty((min(self._k, count), 2), FLOAT, "A result")
        kernel, group = self._kernel("top_k.cl", "top_k", scores, {})
        buffers = scores, self._wanted(count, names), result
        kernel.launch(group, *buffers, ints(count), ints(result.shape[0]), ints(activation), group=group)
        return result, functools.partial(self._decode, names)

    def _decode(self, names: Sequence[str], pairs: np.ndarray) -> Classes:
        if np.isnan(pairs[0, 1]):
            raise NotFinite
        pairs = pairs[(pairs[:, 0] >= 0) & (pairs[:, 1] >= self._threshold) & np.isfinite(pairs[:, 1])]
        return Classes(pairs[:, 0].astype(np.int64), pairs[:, 1], names)


def _first_row(shapes: Sequence[Sequence[Any]]) -> int | None:
    sizes = ([size for size in shape if isinstance(size, int)] for shape in shapes)
    return next((at for at, each in enumerate(sizes) if math.prod(each) == max(each, default=1) > 0), None)


def _stores_only_0_to_1(declared_type: str, grid: tuple[float, float] | None) -> bool:
    if grid is None or "int" not in declared_type:
        return False
    (scale, zero_point), levels = grid, np.iinfo(declared_type.removeprefix("tensor(").rstrip(")"))
    return is_within_0_and_1(((levels.min - zero_point) * scale, (levels.max - zero_point) * scale))
