"""When samples are due.

Time is cut into slots, each sampled at a random moment. Pausing from the end of each sample instead would
fall in step with a program whose calls keep the GIL.
"""

import random

_AFFORDABLE_SECONDS = 400e-6  # of a sample: 6% of the program's time at the default rate
_LONGEST_STRETCH = 3
_MEMORY = 32  # samples; a slot that followed the last few would favour the cheap kinds of work


class Pace:
    """Slots grow where samples are dear, as on a virtual machine whose idle cores wake slowly."""

    def __init__(self, rate: float, now: float) -> None:
        self._rate, self._random = rate, random.Random()
        self._cost, self._slot = 0.0, 1 / rate
        self.slot_end = self.due = now

    def charge(self, seconds: float) -> None:
        """A sample stopped the program for so long. One stall of the machine counts for little."""
        self._cost += (min(seconds, 2 * _LONGEST_STRETCH * _AFFORDABLE_SECONDS) - self._cost) / _MEMORY

    def advance(self, now: float) -> int:
        """Go on to the next sample, and return the slots that this one takes: a late one has several."""
        slot = min(max(1, self._cost / _AFFORDABLE_SECONDS), _LONGEST_STRETCH) / self._rate
        slots = 0
        while self.due <= now:
            self.slot_end, self._slot = self.slot_end + self._slot, slot
            self.due = self.slot_end + self._random.random() * slot
            slots += 1
        return slots
