"""From a model's outputs to a decision, on the device. Only the decision crosses to the host."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.memory import Allocation
from clinfer.errors import ClinferError
from clinfer.session import InferenceSession
from clinfer.vision.checks import check_choice, check_number
from clinfer.vision.download import Downloader
from clinfer.vision.launcher import C_TYPES, Kernel, floats, ints, kernel_source, link_of, typed, upload_table
from clinfer.vision.placement import Placement
from clinfer.vision.results import Classes, Mask

Decision = TypeVar("Decision")
FLOAT = np.dtype(np.float32)
_ACTIVATIONS = ("auto", "softmax", "sigmoid", "none")
_GROUP = 256


class Postprocess(Generic[Decision]):
    """What the kinds of postprocessing share. Any number of threads may call one."""

    def __init__(
        self, session: InferenceSession, labels: Sequence[str], classes: Sequence[int | str] | None = None
    ) -> None:
        self._session, self._link = session, link_of(session)
        self._labels = tuple(map(str, labels))
        self._classes = None if classes is None else _class_numbers(classes, self._labels)
        self._downloader = Downloader(self._link)
        self._kernels: dict[tuple[object, ...], tuple[Kernel, int]] = {}
        self._wanted_tables: dict[int, Allocation] = {}

    def __call__(self, outputs: Any, placement: Placement | None = None) -> Decision:
        """`outputs` is what `run_on_device` gave, and `placement` is `prepare.placement(frame)`."""
        return self._start(outputs, placement)()

    def _start(self, outputs: Any, placement: Placement | None) -> Callable[[], Decision]:
        """Queue the work, and give a function that waits for the decision."""
        if placement is not None and not isinstance(placement, Placement):
            raise ClinferError("After the outputs, give `prepare.placement(frame)`.")
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        arrays = [self._session.to_device(item) for item in listed]
        result, decode = self._enqueue(arrays, placement)
        finish = self._downloader.start([result], arrays)
        return lambda: decode(finish()[0])

    def _enqueue(
        self, outputs: list[DeviceArray], placement: Placement | None
    ) -> tuple[DeviceArray, Callable[[np.ndarray], Decision]]:
        raise NotImplementedError

    def _kernel(
        self, file: str, name: str, scores: DeviceArray, definitions: Mapping[str, object]
    ) -> tuple[Kernel, int]:
        """The kernel, and the size of work-group that it was built for."""
        key = name, scores.dtype, *definitions.items()
        if key not in self._kernels:
            if scores.dtype.name not in C_TYPES:
                raise ClinferError(
                    f"The model's output is {scores.dtype}. Scores may be {', '.join(C_TYPES)}."
                )
            capabilities = self._link.memory.capabilities
            limit = 1 if capabilities.family == "cpu" else min(_GROUP, capabilities.max_work_group)
            while key not in self._kernels:
                group = 1 << limit.bit_length() - 1
                settings = {**definitions, **typed("SCORE", scores.dtype), "GROUP": group}
                kernel = Kernel(self._session, kernel_source("scores.cl", file, definitions=settings), name)
                if (limit := kernel.largest_group) >= group:
                    self._kernels[key] = kernel, group
        return self._kernels[key]

    def _wanted(self, count: int) -> Allocation:
        """A flag for each class, and one for all further ones."""
        if count not in self._wanted_tables:
            flags = np.full(count + 1, self._classes is None, np.uint8)
            if self._classes and max(self._classes) >= count:
                raise ClinferError(
                    f"The model has {count} classes, from 0, and so no class {max(self._classes)}."
                )
            flags[self._classes or []] = 1
            self._wanted_tables[count] = upload_table(self._link, flags)
        return self._wanted_tables[count]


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


class Segment(Postprocess[Mask]):
    """The likeliest class of each pixel. A single channel is compared with `threshold` instead."""

    def __init__(
        self,
        session: InferenceSession,
        *,
        channels_last: bool = False,
        threshold: float = 0.5,
        labels: Sequence[str] = (),
    ) -> None:
        super().__init__(session, labels)
        check_number("threshold", threshold, -1e30, 1e30)
        self._channels_last, self._threshold = channels_last, threshold

    def _enqueue(
        self, outputs: list[DeviceArray], placement: Placement | None
    ) -> tuple[DeviceArray, Callable[[np.ndarray], Mask]]:
        scores = next((item for item in outputs if len(item.shape) == 4 and item.shape[0] == 1), None)
        if scores is None or not scores.nbytes:
            raise ClinferError(f"Segmenting needs (1, classes, height, width), not {shapes_of(outputs)}.")
        if self._channels_last:
            _, height, width, count = scores.shape
            strides = count, width * count, 1
        else:
            _, count, height, width = scores.shape
            strides = 1, width, height * width
        check_number("The number of classes", count, 1, 1 << 16)
        window, box = _window(
            placement or Placement((height, width), (height, width), (0, 0), (height, width)), height, width
        )
        result = self._link.empty(window[:1:-1], np.dtype(np.uint8 if count <= 256 else np.uint16), "A mask")
        kernel, _ = self._kernel("argmax.cl", "argmax", scores, {"LABEL": C_TYPES[result.dtype.name]})
        values = ints(*window), ints(*strides, 0), ints(count), floats(self._threshold)
        kernel.launch(window[2] * window[3], scores._allocation, result._allocation, *values)
        return result, functools.partial(Mask, box=box, names=self._labels)


class Raw(Postprocess[dict[str, Any]]):
    """The model's outputs as they are, by name."""

    def __init__(self, session: InferenceSession) -> None:
        super().__init__(session, ())
        self._names = [port.name for port in session.get_outputs()]

    def _start(self, outputs: Any, placement: Placement | None) -> Callable[[], dict[str, Any]]:
        finish = self._downloader.start(outputs)
        return lambda: dict(zip(self._names, finish(), strict=True))


def shapes_of(outputs: Sequence[Any]) -> str:
    return " and ".join(str(list(item.shape)) for item in outputs) or "nothing"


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


def _class_numbers(classes: Sequence[int | str], labels: Sequence[str]) -> list[int]:
    numbers = []
    for wanted in [classes] if isinstance(classes, str | int) else classes:
        named = [number for number, label in enumerate(labels) if label.casefold() == str(wanted).casefold()]
        if named and isinstance(wanted, str):
            numbers += named
        elif isinstance(wanted, Integral | str) and str(wanted).isdecimal() and len(str(wanted)) < 7:
            numbers.append(int(wanted))
        else:
            known = f"Its labels start with {', '.join(labels[:8])}" if labels else "It has no labels"
            raise ClinferError(f"The model has no class {wanted!r}. {known}; a number will do too.")
    return numbers
