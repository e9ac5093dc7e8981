"""A picture as a camera or decoder hands it over."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from clinfer.errors import ClinferError
from clinfer.vision.checks import check_number, checked_name, checked_size
from clinfer.vision.frames.formats import ALIASES, FORMATS, MATRICES, plane_shapes
from clinfer.vision.frames.images import is_pillow_image, pixels_of, read_image


class Frame:
    """Bytes in host memory and how to read them. Nothing is copied unless a row's bytes are scattered."""

    __slots__ = ("format", "height", "matrix", "planes", "range", "width")

    def __init__(
        self,
        data: Any,
        format: str = "rgb",
        *,
        size: tuple[int, int] | None = None,
        stride: int | None = None,
        matrix: str = "bt601",
        range: str = "limited",
    ) -> None:
        """
        data: a uint8 array shaped as OpenCV would have it, a tuple of planes, flat bytes, or a Pillow image.
        format: rgb, bgr, rgba, bgra, grey, nv12, nv21, i420, yuyv or uyvy.
        size: (height, width). Needed for flat bytes, and where the array's rows include padding.
        stride: bytes from one row of the first plane to the next, for flat bytes.
        matrix, range: how YUV becomes RGB: "bt601", "bt709" or "bt2020", and "limited" or "full".
        """
        if is_pillow_image(data):  # as an array, a palette's numbers or CMYK would pass for levels
            data = pixels_of(data)
            format = "grey" if data.ndim == 2 else "rgb"
        self.format = checked_name("format", format, FORMATS, ALIASES)
        self.matrix = checked_name("matrix", matrix, MATRICES)
        self.range = checked_name("range", range, ("limited", "full"))
        arrays = [_as_bytes(part) for part in (data if isinstance(data, tuple | list) else [data])]
        if not 1 <= len(arrays) <= 3:
            raise ClinferError(f"A frame has one to three planes, and this has {len(arrays)}.")
        if stride is None and arrays[0].ndim == 3:
            _check_channels(arrays[0], self.format)
        self.height, self.width = checked_size(
            "The frame's size", _implied_size(arrays, self.format) if size is None else size
        )
        # Rows of bytes, one array for each plane.
        self.planes: tuple[np.ndarray, ...] = self._split(arrays, stride)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Frame":
        """An image file, upright and in 8 bits, with any transparency laid over white."""
        pixels = read_image(path, f"'{path}'")
        return cls(pixels, "grey" if pixels.ndim == 2 else "rgb")

    def copy(self) -> "Frame":
        twin = copy.copy(self)
        twin.planes = tuple(plane.copy() for plane in self.planes)
        return twin

    def __repr__(self) -> str:
        return f"Frame({self.format}, height={self.height}, width={self.width})"

    def _split(self, arrays: list[np.ndarray], stride: int | None) -> tuple[np.ndarray, ...]:
        shapes = plane_shapes(self.format, self.height, self.width)
        whole = arrays[0]
        if len(arrays) == 1 and (whole.ndim == 1 or stride is not None):
            return self._split_flat(whole.reshape(-1), shapes, stride)
        if len(arrays) == 1 and len(shapes) == 2:
            arrays = [whole[: self.height], whole[self.height :]]
        elif len(arrays) == 1 and len(shapes) == 3:
            padded = whole.shape[1] if whole.shape[1] > self.width else None
            return self._split_flat(whole.reshape(-1), shapes, padded)
        if len(arrays) != len(shapes):
            raise ClinferError(f"{self} has {len(shapes)} planes, and {len(arrays)} were given.")
        planes = []
        for array, (rows, row_bytes) in zip(arrays, shapes, strict=True):
            plane = _as_rows(array)
            if plane.shape[0] < rows or plane.shape[1] < row_bytes:
                raise ClinferError(
                    f"{self} needs a plane of {rows} rows of {row_bytes} bytes, and was given one of "
                    f"the shape {array.shape}. Check the format and size."
                )
            planes.append(plane[:rows, :row_bytes])
        return tuple(planes)

    def _split_flat(
        self, flat: np.ndarray, shapes: Sequence[tuple[int, int]], stride: int | None
    ) -> tuple[np.ndarray, ...]:
        if stride is not None:
            check_number("stride", stride, shapes[0][1], whole=True)
        flat, planes, start = np.ascontiguousarray(flat), [], 0
        for number, (rows, row_bytes) in enumerate(shapes):
            step = max(row_bytes, (stride or 0) // (2 if number and len(shapes) == 3 else 1))
            if flat.size < start + (rows - 1) * step + row_bytes:
                raise ClinferError(f"{flat.size:,} bytes are too few for {self}. Check the format and size.")
            planes.append(as_strided(flat[start:], (rows, row_bytes), (step, 1)))
            start += rows * step
        return tuple(planes)


def _as_bytes(data: Any) -> np.ndarray:
    is_buffer = isinstance(data, bytes | bytearray | memoryview)
    array = np.frombuffer(data, np.uint8) if is_buffer else np.asarray(data)
    if array.dtype != np.uint8 or not 1 <= array.ndim <= 3:
        raise ClinferError(
            f"A frame is made of uint8 in one to three axes, and this is {array.dtype}{list(array.shape)}. "
            "Convert it, or use Frame.open for an image file."
        )
    return array


def _as_rows(array: np.ndarray) -> np.ndarray:
    """A view where each row's bytes are adjacent and rows go forwards; otherwise a copy."""
    if not array.size or array.ndim == 1:
        return np.empty((0, 0), np.uint8)
    if not array[0].flags.c_contiguous or array.strides[0] < array[0].size:
        array = array.copy()
    return array.reshape(len(array), -1)


def _check_channels(array: np.ndarray, name: str) -> None:
    if (array.shape[2] if array.ndim == 3 else 1) != FORMATS[name].step:
        raise ClinferError(
            f"An array of the shape {array.shape} is no {name} frame, whose last axis has "
            f"{FORMATS[name].step} bytes a pixel. Name its format, as in Frame(array, format='grey')."
        )


def _implied_size(arrays: Sequence[np.ndarray], name: str) -> tuple[int, int]:
    first, layout = arrays[0], FORMATS[name]
    if first.ndim == 1:
        raise ClinferError("A frame of flat bytes needs size=(height, width).")
    rows, columns = first.shape[:2]
    if layout.planes == 1 and layout.is_yuv and first.ndim == 2:
        return rows, columns // 2
    _check_channels(first, name)
    if layout.planes > 1 and len(arrays) == 1:
        height = 2 * rows // 3
        if height + (height + 1) // 2 != rows:
            raise ClinferError(f"An {name} array has 3/2 of the picture's rows, and this has {rows}.")
        return height, columns
    return rows, columns
