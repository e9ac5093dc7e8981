"""Where a frame lands in the model's input, and the way back."""

import functools
import math
from dataclasses import dataclass

FITS = ("stretch", "crop", "letterbox", "aspect")


@dataclass(frozen=True)
class Placement:
    """The frame is resized, and its top left put at `shift` in the target. Pairs are (height, width)."""

    frame: tuple[int, int]
    resized: tuple[int, int]
    shift: tuple[int, int]  # negative where the frame is cropped, positive where it is padded
    target: tuple[int, int]

    @property
    def content(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the part of the target that shows the frame."""
        (top, left), (height, width) = self.shift, self.resized
        return max(left, 0), max(top, 0), min(left + width, self.target[1]), min(top + height, self.target[0])

    @property
    def to_frame(self) -> tuple[float, float, float, float]:
        """What to multiply the target's x and y by, and then add to each, to get the frame's."""
        across, down = self.frame[1] / self.resized[1], self.frame[0] / self.resized[0]
        return across, down, -self.shift[1] * across, -self.shift[0] * down

    def without_padding(self) -> "Placement":
        left, top, right, bottom = self.content
        shift = min(self.shift[0], 0), min(self.shift[1], 0)
        return Placement(self.frame, self.resized, shift, (bottom - top, right - left))


@functools.lru_cache(64)
def place(frame: tuple[int, int], size: tuple[int, int], fit: str, crop_fraction: float = 1.0) -> Placement:
    """Sizes round as in the code that models are trained with: torchvision's crop, Ultralytics' letterbox."""
    height, width = frame
    if fit == "aspect":
        ratio = min(min(size) / min(frame), max(size) / max(frame))
        whole = round if ratio < min(size) / min(frame) else _floor
        shortest = max(round(min(frame) * ratio), 1)
        longest = max(whole(max(frame) * ratio), 1)
        resized = (shortest, longest) if height <= width else (longest, shortest)
        return Placement(frame, resized, (0, 0), resized)
    if fit == "letterbox":
        ratio = min(size[0] / height, size[1] / width)
        resized = max(round(height * ratio), 1), max(round(width * ratio), 1)
        return Placement(frame, resized, ((size[0] - resized[0]) // 2, (size[1] - resized[1]) // 2), size)
    resized = _floor(size[0] / crop_fraction), _floor(size[1] / crop_fraction)
    if fit == "crop":
        ratio = max(resized[0] / height, resized[1] / width)
        resized = _floor(height * ratio), _floor(width * ratio)
    return Placement(frame, resized, (-((resized[0] - size[0]) // 2), -((resized[1] - size[1]) // 2)), size)


def _floor(value: float) -> int:
    return math.floor(value + 1e-7)  # a quotient that should be whole may fall just short
