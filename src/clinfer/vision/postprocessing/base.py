"""What the kinds of postprocessing share, and the kind that does nothing."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.kernel import Kernel, floats, ints, upload_table
from clinfer.device.memory import Allocation
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.vision.kernels.source import C_TYPES, kernel_source, typed
from clinfer.vision.postprocessing.labels import GivenLabels, fitted, own_labels, read_labels
from clinfer.vision.preprocessing.placement import Placement

Decision = TypeVar("Decision")
Queued = tuple[DeviceArray, Callable[[np.ndarray], Decision]]  # a result, and how to read it on the host
FLOAT = np.dtype(np.float32)
_GROUP = 256


class NotFinite(ClinferError):
    def __str__(self) -> str:
        return "The model gave NaN or infinity, so nothing is known of this frame. In fp16, try fp32."


class Postprocess(Generic[Decision]):
    """Any number of threads may call one."""

    def __init__(
        self,
        session: InferenceSession,
        labels: GivenLabels | None,
        classes: Sequence[int | str] | None = None,
    ) -> None:
        self._session, self.link = session, engine_of(session).link
        self._labels = own_labels(session) if labels is None else read_labels(labels)
        self._names_of = functools.cache(functools.partial(fitted, self._labels))
        listed = [classes] if isinstance(classes, str | int) else classes
        self._classes = None if listed is None else [*listed]
        _class_numbers(self._classes or (), self._labels)  # refuses a wrong one before the first frame
        self._kernels: dict[tuple[object, ...], tuple[Kernel, int]] = {}
        self._wanted_tables: dict[int, Allocation] = {}
        self._grids = [_grid_of(session, port.name) for port in session.get_outputs()]

    def __call__(self, outputs: Any, placement: Placement | None = None) -> Decision:
        """`outputs` is what `run_on_device` gave, and `placement` is `prepare.placement(frame)`."""
        return self.start(outputs, placement)()

    def start(self, outputs: Any, placement: Placement | None) -> Callable[[], Decision]:
        """Queue the work, and give a function that waits for the decision."""
        if placement is not None and not isinstance(placement, Placement):
            raise ClinferError("After the outputs, give `prepare.placement(frame)`.")
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        arrays = [self._session.to_device(item) for item in listed]
        grids = self._grids if len(self._grids) == len(arrays) else [None] * len(arrays)
        result, decode = self._enqueue([*map(self._as_real, arrays, grids)], placement)
        finish = self.link.download_later([result], arrays)
        return lambda: decode(finish()[0])

    def _enqueue(self, outputs: list[DeviceArray], placement: Placement | None) -> Queued[Decision]:
        raise NotImplementedError

    def _as_real(self, scores: DeviceArray, grid: tuple[float, float] | None) -> DeviceArray:
        if grid is None or scores.dtype.kind not in "iu" or not scores.nbytes:
            return scores
        real, count = self.link.empty(scores.shape, FLOAT, "An output"), math.prod(scores.shape)
        kernel, _ = self._kernel("dequantise.cl", "dequantise", scores, {})
        kernel.launch(count, scores, real, ints(count), *map(floats, grid))
        return real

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
            capabilities = self.link.memory.capabilities
            limit = 1 if capabilities.family == "cpu" else min(_GROUP, capabilities.max_work_group)
            while key not in self._kernels:
                group = 1 << limit.bit_length() - 1
                settings = {**definitions, **typed("SCORE", scores.dtype), "GROUP": group}
                kernel = Kernel(self.link, kernel_source("scores.cl", file, definitions=settings), name)
                if (limit := kernel.largest_group) >= group:
                    self._kernels[key] = kernel, group
        return self._kernels[key]

    def _wanted(self, count: int, names: Sequence[str]) -> Allocation:
        """A flag for each class, and one for all further ones."""
        if count not in self._wanted_tables:
            flags = np.full(count + 1, self._classes is None, np.uint8)
            numbers = _class_numbers(self._classes or (), names)
            if numbers and max(numbers) >= count:
                raise ClinferError(f"The model has {count} classes, from 0, and so no class {max(numbers)}.")
            flags[numbers] = 1
            self._wanted_tables[count] = upload_table(self.link, flags)
        return self._wanted_tables[count]


class Raw(Postprocess[dict[str, Any]]):
    """The model's outputs as they are, by name."""

    def __init__(self, session: InferenceSession) -> None:
        super().__init__(session, ())
        self._names = [port.name for port in session.get_outputs()]

    def start(self, outputs: Any, placement: Placement | None) -> Callable[[], dict[str, Any]]:
        finish = self.link.download_later(outputs)
        return lambda: dict(zip(self._names, finish(), strict=True))


def shapes_of(outputs: Sequence[Any]) -> str:
    return " and ".join(str(list(item.shape)) for item in outputs) or "nothing"


def _grid_of(session: InferenceSession, output: str) -> tuple[float, float] | None:
    """The scale and zero point of a quantised output, as a TensorFlow Lite model's metadata has them."""
    metadata = session.get_modelmeta().custom_metadata_map
    try:
        return float(metadata[f"{output}.scale"]), float(metadata[f"{output}.zero_point"])
    except (KeyError, ValueError):
        return None


def _class_numbers(classes: Sequence[int | str], labels: Sequence[str]) -> list[int]:
    numbers = []
    for wanted in classes:
        named = [number for number, label in enumerate(labels) if label.casefold() == str(wanted).casefold()]
        if named and isinstance(wanted, str):
            numbers += named
        elif isinstance(wanted, Integral | str) and str(wanted).isdecimal() and len(str(wanted)) < 7:
            numbers.append(int(wanted))
        else:
            first = ", ".join(filter(None, labels[:8]))
            known = f"Its labels start with {first}" if labels else "It has no labels"
            raise ClinferError(f"The model has no class {wanted!r}. {known}; a number will do too.")
    return numbers
