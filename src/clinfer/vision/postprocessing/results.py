"""What comes back to the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clinfer.vision.frames.frame import Frame


def label_of(labels: Sequence[str], number: int) -> str:
    return labels[number] if number < len(labels) else str(number)


@dataclass(frozen=True, eq=False)
class Classes:
    """The likeliest classes, best first."""

    classes: np.ndarray
    scores: np.ndarray
    names: Sequence[str] = field(default=(), repr=False)  # of all the model's classes

    @property
    def labels(self) -> list[str]:
        return [label_of(self.names, number) for number in self.classes.tolist()]

    def __len__(self) -> int:
        return len(self.classes)

    def _entries(self) -> list[dict[str, Any]]:
        return [
            {"class": number, "label": label, "score": round(score, 5)}
            for number, label, score in zip(
                self.classes.tolist(), self.labels, self.scores.tolist(), strict=True
            )
        ]

    def to_json(self) -> dict[str, Any]:
        return {"classes": self._entries()}


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections(Classes):
    """Objects, best first. A box is left, top, right and bottom, in the frame's pixels."""

    boxes: np.ndarray

    def to_json(self) -> dict[str, Any]:
        boxes = self.boxes.astype(np.float64).round(1).tolist()
        return {
            "detections": [entry | {"box": box} for entry, box in zip(self._entries(), boxes, strict=True)]
        }


@dataclass(frozen=True, eq=False)
class Mask:
    """A class for each pixel, at the model's resolution. It covers `box` of the frame."""

    classes: np.ndarray
    box: tuple[float, float, float, float]
    names: Sequence[str] = field(default=(), repr=False)

    def to_json(self) -> dict[str, Any]:
        """Each class's share of the pixels, and the pixels as runs of (class, length) along the rows."""
        flat = self.classes.reshape(-1)
        starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
        shares = [
            {"class": number, "label": label_of(self.names, number), "share": round(count / flat.size, 5)}
            for number, count in enumerate(np.bincount(flat).tolist())
            if count
        ]
        runs = np.stack([flat[starts], np.diff(starts, append=flat.size)], 1).reshape(-1).tolist()
        box = [round(edge, 1) for edge in self.box]
        return {"segments": shares, "mask": {"size": list(self.classes.shape), "box": box, "runs": runs}}


@dataclass(frozen=True, eq=False)
class Result:
    """What a pipeline made of one frame."""

    source: str
    index: int  # among the source's frames, counting those that were dropped or skipped
    time: float | None  # seconds, on the source's own clock
    decision: Any  # Classes, Detections, a Mask, or the model's outputs by name
    latency_ms: float
    frame: Frame | None
    origin: Any  # an image's file name, a bag's frame_id, a ROS header

    def to_json(self) -> dict[str, Any]:
        line: dict[str, Any] = {"version": 1, "source": self.source, "frame": self.index, "time": self.time}
        if isinstance(self.origin, str):
            line["origin"] = self.origin
        line["latency_ms"] = round(self.latency_ms, 3)
        if self.decision is None:
            return line
        if isinstance(self.decision, dict):
            return line | {"outputs": {name: _plain(value) for name, value in self.decision.items()}}
        return line | self.decision.to_json()


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, list):
        return [*map(_plain, value)]
    array = np.asarray(value)
    if array.dtype.kind == "f":
        array = np.where(np.isfinite(array), array.astype(object), np.array(None))
    return array.tolist()
