"""Where each pixel format keeps its samples, and how YUV becomes RGB."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    step: int  # bytes between pixels in the first plane
    samples: tuple[tuple[int, int], ...]  # the plane and byte where R, G and B, or Y, U and V, start
    chroma_step: int = 0

    @property
    def is_yuv(self) -> bool:
        return self.chroma_step > 0

    @functools.cached_property
    def planes(self) -> int:
        return 1 + max(plane for plane, _ in self.samples)


FORMATS = {
    "rgb": Layout(3, ((0, 0), (0, 1), (0, 2))),
    "bgr": Layout(3, ((0, 2), (0, 1), (0, 0))),
    "rgba": Layout(4, ((0, 0), (0, 1), (0, 2))),
    "bgra": Layout(4, ((0, 2), (0, 1), (0, 0))),
    "grey": Layout(1, ((0, 0), (0, 0), (0, 0))),
    "nv12": Layout(1, ((0, 0), (1, 0), (1, 1)), 2),
    "nv21": Layout(1, ((0, 0), (1, 1), (1, 0)), 2),
    "i420": Layout(1, ((0, 0), (1, 0), (2, 0)), 1),
    "yuyv": Layout(2, ((0, 0), (0, 1), (0, 3)), 4),
    "uyvy": Layout(2, ((0, 1), (0, 0), (0, 2)), 4),
}
FFMPEG_NAMES = {
    "rgb": "rgb24",
    "bgr": "bgr24",
    "grey": "gray",
    "i420": "yuv420p",
    "yuyv": "yuyv422",
    "uyvy": "uyvy422",
}
ALIASES = {theirs: ours for ours, theirs in FFMPEG_NAMES.items()} | {
    "rgb0": "rgba",
    "bgr0": "bgra",
    "yuy2": "yuyv",
}
MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}  # red, blue


def plane_shapes(name: str, height: int, width: int) -> list[tuple[int, int]]:
    """Each plane's rows, and bytes in a row."""
    layout, pairs = FORMATS[name], (width + 1) // 2
    if layout.planes == 1:
        return [(height, pairs * layout.chroma_step if layout.is_yuv else width * layout.step)]
    return [(height, width)] + [((height + 1) // 2, pairs * layout.chroma_step)] * (layout.planes - 1)


def kernel_definitions(name: str) -> dict[str, object]:
    layout = FORMATS[name]
    names = ("Y_BYTE", "U_BYTE", "V_BYTE") if layout.is_yuv else ("RED", "GREEN", "BLUE")
    places = {name: place for name, (_, place) in zip(names, layout.samples, strict=True)}
    chroma = {"CHROMA_STEP": layout.chroma_step} if layout.is_yuv else {}
    return {"STEP": layout.step, "PLANES": layout.planes, **places, **chroma}


@functools.cache
def colour_terms(matrix: str, value_range: str) -> bytes:
    """The kernels' `colour` argument."""
    red, blue = MATRICES[matrix]
    green = 1 - red - blue
    black, luma_gain, chroma_gain = (16, 255 / 219, 255 / 224) if value_range == "limited" else (0, 1, 1)
    terms = np.zeros(16, np.float32)
    terms[0:3] = 2 * (1 - blue) * chroma_gain * np.array([0, -blue / green, 1])
    terms[4:7] = 2 * (1 - red) * chroma_gain * np.array([1, -red / green, 0])
    terms[8:10] = black, luma_gain
    if (matrix, value_range) == ("bt601", "limited"):  # the customary three decimals, which OpenCV has too
        terms[[1, 2, 4, 5, 9]] = -0.391, 2.018, 1.596, -0.813, 1.164
    return terms.tobytes()
