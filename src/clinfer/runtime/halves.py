"""Sends a large input to a card as halves, where the plan would round it to those anyway."""

from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.copying import can_halve
from clinfer.device.kernel import Kernel, ints
from clinfer.device.sources import Program
from clinfer.device.staging import LARGEST
from clinfer.device.transfer import Link
from clinfer.runtime.plan import LEAST_HALVED


class Halver:
    def __init__(self, link: Link, widening: Program) -> None:
        self._link, self._kernel = link, Kernel(link, widening, "widen")

    def upload(self, array: np.ndarray, held: list[Any] | None) -> DeviceArray:
        """As a link's."""
        link, kept = self._link, [] if held is None else held
        if array.size < LEAST_HALVED or array.nbytes > LARGEST or not can_halve():
            return link.upload(array, held)
        try:
            halves = link.upload(array, kept, as_halves=True)
        except OverflowError:  # the plan's own rounding must meet that value, and report it
            floats = link.upload(array, kept)
        else:
            floats = link.empty(array.shape, array.dtype, "An input")
            self._kernel.launch(array.size // 4 + 1, halves, floats, ints(array.size))
        if held is None:
            link.download([], kept)
        return floats
