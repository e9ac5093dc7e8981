"""Sends a large input to a card as halves, where the plan would round it to those anyway."""

from typing import Any

import numpy as np

from clinfer.device.api import OutOfMemory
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
        self._has_failed = False

    def upload(self, array: np.ndarray, held: list[Any] | None) -> DeviceArray:
        """As a link's."""
        link = self._link
        if self._has_failed or array.size < LEAST_HALVED or array.nbytes > LARGEST or not can_halve():
            return link.upload(array, held)
        with link.keeping(held) as kept:
            return self._by_halves(array, kept) or link.upload(array, kept)

    def _by_halves(self, array: np.ndarray, held: list[Any]) -> DeviceArray | None:
        try:
            floats = self._link.empty(array.shape, array.dtype, "An input")
            halves = self._link.upload(array, held, as_halves=True)
        except (OverflowError, OutOfMemory):  # the plan's own rounding must meet such a value, and report it
            self._has_failed = True
            return None
        self._kernel.launch(array.size // 4 + 1, halves, floats, ints(array.size))
        return floats
