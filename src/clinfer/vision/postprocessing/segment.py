"""A class for each pixel."""

import functools
from collections.abc import Sequence

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.kernel import floats, ints
from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.vision.checks import check_number
from clinfer.vision.kernels.source import C_TYPES
from clinfer.vision.postprocessing.base import NotFinite, Postprocess, Queued, shapes_of
from clinfer.vision.postprocessing.labels import GivenLabels
from clinfer.vision.postprocessing.results import Mask
from clinfer.vision.preprocessing.placement import Placement, place


class Segment(Postprocess[Mask]):
    """The likeliest class of each pixel. A single channel is compared with `threshold` instead."""

    def __init__(
        self,
        session: InferenceSession,
        *,
        channels_last: bool = False,
        threshold: float = 0.5,
        labels: GivenLabels | None = None,
    ) -> None:
        super().__init__(session, labels)
        check_number("threshold", threshold, -1e30, 1e30)
        self._channels_last, self._threshold = channels_last, threshold

    def _enqueue(self, outputs: list[DeviceArray], placement: Placement | None) -> Queued[Mask]:
        scores = next((item for item in outputs if len(item.shape) == 4 and item.shape[0] == 1), None)
        if scores is None or not scores.nbytes:
            raise ClinferError(f"Segmenting needs (1, classes, height, width), not {shapes_of(outputs)}.")
        if self._channels_last:
            _, height, width, count = scores.shape
            strides = count, width * count, 1
        else:
            _, count, height, width = scores.shape
            strides = 1, width, height * width
        check_number("The number of classes", count, 1, (1 << 16) - 1)
        names = ("0", *self._labels) if count == len(self._labels) == 1 else self._names_of(max(count, 2))
        window, box = _window(placement or place((height, width), (height, width), "stretch"), height, width)
        result = self.link.empty(window[:1:-1], np.dtype(np.uint8 if count < 256 else np.uint16), "A mask")
        kernel, _ = self._kernel("argmax.cl", "argmax", scores, {"LABEL": C_TYPES[result.dtype.name]})
        values = ints(*window), ints(*strides, 0), ints(count), floats(self._threshold)
        kernel.launch(window[2] * window[3], scores, result, *values)
        return result, functools.partial(_decode, box, names)


def _decode(box: tuple[float, float, float, float], names: Sequence[str], classes: np.ndarray) -> Mask:
    if classes.max(initial=0) == np.iinfo(classes.dtype).max:
        raise NotFinite
    return Mask(classes, box, names)


def _window(
    placement: Placement, height: int, width: int
) -> tuple[tuple[int, int, int, int], tuple[float, float, float, float]]:
    """The left, top, width and height of the output's cells that show the frame, and their box in it."""
    cell = np.array([placement.target[1] / width, placement.target[0] / height])
    content = np.reshape(placement.content, (2, 2)) / cell
    cells = np.array([np.floor(content[0] + 1e-6), np.ceil(content[1] - 1e-6)])
    box = cells * cell * placement.to_frame[:2] + placement.to_frame[2:]
    left, top, right, bottom = map(int, cells.flat)
    return (left, top, right - left, bottom - top), tuple(box.reshape(-1).tolist())
