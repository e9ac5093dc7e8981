"""Which of a model's inputs is the picture, and how it is laid out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.errors import ClinferError

_TYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(uint8)": "uint8",
    "tensor(int8)": "int8",
}


@dataclass(frozen=True)
class ImagePort:
    name: str
    dtype: np.dtype
    channels: int
    interleaved: bool  # channels come last
    batched: bool
    size: tuple[int | None, int | None]  # None where the model leaves it open

    def shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        return (1,) * self.batched + ((*size, self.channels) if self.interleaved else (self.channels, *size))


def find_image_port(session: Any, name: str | None = None) -> ImagePort:
    inputs = session.get_inputs()
    for port in inputs:
        sizes = [size if isinstance(size, int) and size > 0 else None for size in port.shape]
        if name not in (None, port.name) or len(sizes) not in (3, 4) or port.type not in _TYPES:
            continue
        *batch, first, middle, last = sizes
        if batch and batch[0] not in (None, 1):
            raise ClinferError(
                f"The input {port.name!r} takes batches of {batch[0]}, and frames come one at a time. "
                "Export the model with a batch of 1, or an open one."
            )
        dtype = np.dtype(_TYPES[port.type])
        if first in (1, 3) and not (first == 1 and last == 3 and not batch):
            return ImagePort(port.name, dtype, first, False, bool(batch), (middle, last))
        if last in (1, 3):
            return ImagePort(port.name, dtype, last, True, bool(batch), (first, middle))
        if batch and first is None:  # some exporters leave even the channels open
            return ImagePort(port.name, dtype, 3, False, True, (middle, last))
    described = ", ".join(f"{port.name!r} {port.type}{port.shape}" for port in inputs)
    raise ClinferError(
        f"The model has no input{f' named {name!r}' * bool(name)} that takes a picture: "
        "1 or 3 channels, first "
        f"or last, of {', '.join(_TYPES.values())}. Its inputs are {described}."
    )
