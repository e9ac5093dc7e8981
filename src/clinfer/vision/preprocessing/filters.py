"""Steps between resizing and normalising. They see float planes of levels, in the model's channel order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.device.kernel import Argument, Kernel, ints, upload_table
from clinfer.device.transfer import Link
from clinfer.errors import ClinferError
from clinfer.vision.checks import check_choice, check_number
from clinfer.vision.kernels.source import kernel_source

_WIDEST = 255
_SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])

Pass = tuple[Kernel, tuple[Argument, ...]]  # a launch, and its arguments after the common four


@dataclass(frozen=True, eq=False)
class Convolution:
    """Slides a 2-D array of weights over each channel, unflipped, with mirrored edges, as `cv2.filter2D`."""

    weights: Any

    def passes(self, link: Link) -> list[Pass]:
        try:
            weights = np.asarray(self.weights, np.float32)
        except (TypeError, ValueError):
            weights = np.empty(0, np.float32)
        fits = weights.ndim == 2 and all(0 < side <= _WIDEST for side in weights.shape)
        if not (fits and np.isfinite(weights).all()):
            raise ClinferError(f"A Convolution takes a 2-D array of finite numbers, up to {_WIDEST} across.")
        kernel = Kernel(link, kernel_source("filters.cl"), "correlate")
        return [(kernel, (upload_table(link, weights), ints(*weights.shape[::-1])))]


@dataclass(frozen=True)
class Gaussian:
    """A blur, as `cv2.GaussianBlur`. `size` is the window's odd width; by default it reaches four sigmas."""

    sigma: float
    size: int | None = None

    def passes(self, link: Link) -> list[Pass]:
        check_number("sigma", self.sigma, 0.01, _WIDEST // 8)
        size = 2 * math.ceil(4 * self.sigma) + 1 if self.size is None else self.size
        check_number("size", size, 1, _WIDEST, whole=True)
        if size % 2 == 0:
            raise ClinferError(f"A Gaussian's size is {size}. Give an odd one.")
        bell = np.exp(-0.5 * ((np.arange(size) - size // 2) / self.sigma) ** 2)
        bell /= bell.sum()
        return Convolution(bell[None]).passes(link) + Convolution(bell[:, None]).passes(link)


@dataclass(frozen=True)
class Sobel:
    """The 3×3 gradient along "x" or "y", or its "magnitude"."""

    direction: str = "magnitude"

    def passes(self, link: Link) -> list[Pass]:
        check_choice("direction", self.direction, ("magnitude", "x", "y"))
        if self.direction == "magnitude":
            return [(Kernel(link, kernel_source("filters.cl"), "gradient_magnitude"), ())]
        return Convolution(_SOBEL if self.direction == "x" else _SOBEL.T).passes(link)


@dataclass(frozen=True)
class OpenCLStep:
    """Your own `kernel void NAME(global const float *source, global float *target, int height, int width)`.

    It is launched over exactly (width, height, channels) work-items.
    """

    source: str
    name: str

    def passes(self, link: Link) -> list[Pass]:
        kernel = Kernel(link, self.source, self.name)
        if kernel.parameters != 4:
            raise ClinferError(
                f"The kernel {self.name!r} takes {kernel.parameters} arguments. "
                "A step takes (global const float *source, global float *target, int height, int width)."
            )
        return [(kernel, ())]


Step = Convolution | Gaussian | Sobel | OpenCLStep


def build_passes(link: Link, steps: Sequence[Step]) -> list[Pass]:
    if not isinstance(steps, tuple | list) or not all(isinstance(step, Step) for step in steps):
        raise ClinferError("steps is a list of Gaussian, Sobel, Convolution and OpenCLStep objects.")
    return [launch for step in steps for launch in step.passes(link)]
