"""What every source is to the pipeline."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clinfer.vision.frames.frame import Frame
from clinfer.vision.frames.images import is_pillow_image
from clinfer.vision.postprocessing.results import Result


@dataclass(frozen=True)
class Item:
    data: Any  # a Frame, an array, or a dict of arrays by input name
    time: float | None = None  # seconds, on the source's own clock
    origin: Any = None  # what else the source knows of it: a file's name, a ROS header
    is_ours: bool = True  # nobody will write over its memory


@dataclass(frozen=True)
class Problem:
    """Something that the pipeline goes on after."""

    # "corrupt": a frame was skipped; "undecided": the model gave NaN or infinity for it;
    # "disconnected": the source is being tried again
    kind: str
    message: str
    result: Result | None = None  # of an undecided frame: all but the decision


@dataclass(frozen=True)
class Source:
    name: str  # safe to log
    read: Callable[[threading.Event], Iterator[Item | Problem]] = field(repr=False)  # until the event is set
    is_live: bool = False  # frames come whether or not anyone is ready
    rate: float | None = None  # frames a second, if it is known
    recording: str | None = None  # where the same frames can be read again, from any folder; safe to log
    may_be_prepared: bool = False  # it may give the model's own inputs, and no pictures


def from_iterable(items: Iterable[Any], *, name: str = "iterator", live: bool = False) -> Source:
    """Frames or arrays from your own code. A `live` one drops its oldest item rather than lag."""

    def read(stop: threading.Event) -> Iterator[Item | Problem]:
        for item in items:
            if item is None:  # as OpenCV gives for a frame that it can't read
                yield Problem("corrupt", "The source gave None for a frame.")
            else:
                yield item if isinstance(item, Item | Problem) else Item(item, is_ours=False)

    shows_a_picture = isinstance(items, list | tuple) and any(map(is_picture, items[:1]))
    return Source(name, read, live, may_be_prepared=not shows_a_picture)


def is_picture(data: Any) -> bool:
    is_pixels = isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim in (2, 3)
    return is_pixels or isinstance(data, Frame) or is_pillow_image(data)
