"""Image files, and raw frames in a stream of bytes."""

import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.errors import ClinferError, import_extra
from clinfer.vision.checks import checked_name, checked_size
from clinfer.vision.frames import formats, images
from clinfer.vision.frames.frame import Frame
from clinfer.vision.sources.base import Item, Problem, Source


def open_images(path: Path) -> Source:
    """One image, or a folder's in the order that people number them: 2 before 10."""
    import_extra("PIL.Image", "vision")
    paths = [path]
    if path.is_dir():
        visible = (file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        paths = sorted((file for file in visible if file.suffix.lower() in images.SUFFIXES), key=_natural)
        if not paths:
            raise ClinferError(f"The folder '{path}' holds no images ({' '.join(sorted(images.SUFFIXES))}).")

    def read(stop: threading.Event) -> Iterator[Item | Problem]:
        for file in paths:
            try:
                yield Item(Frame.open(file), origin=file.name)
            except ClinferError as error:
                yield Problem("corrupt", str(error))

    return Source(str(path), read, recording=os.path.realpath(path))


def raw_frames(
    stream: Any, size: tuple[int, int] | None, format: str, *, live: bool, **colour: Any
) -> Source:
    """Frames that follow each other with no header or padding, as `ffmpeg -f rawvideo` writes them."""
    if size is None:
        raise ClinferError(
            "Raw frames need their size and format, such as --frame-size 1920x1080 --format nv12."
        )
    size = checked_size("The frame size", size)
    format = checked_name("format", format, formats.FORMATS, formats.ALIASES)
    nbytes = sum(rows * row_bytes for rows, row_bytes in formats.plane_shapes(format, *size))

    def read(stop: threading.Event) -> Iterator[Item | Problem]:
        while True:
            data, filled = np.empty(nbytes, np.uint8), 0
            while filled < nbytes and (count := stream.readinto(data[filled:].data)):
                filled += count
            if filled < nbytes:
                break
            yield Item(Frame(data, format, size=size, **colour))
        if filled:
            yield Problem(
                "corrupt", f"The last frame has {filled:,} of {nbytes:,} bytes. Check the size and format."
            )

    return Source("stdin", read, live)


def _natural(path: Path) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name
