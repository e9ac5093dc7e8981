"""When to leave the frugal device, and when to come back. It is told the time, and reads no clock."""

from collections import deque
from dataclasses import dataclass

_WINDOW, _MISSES = 10, 3  # one slow run is no reason to move; this many among the last few are
_HEADROOM = 0.8  # of the budget, which the frugal device must keep within to be used again
_LOAD_GAP = 0.6  # the load must fall to this share of the limit
_LONGEST_HOLD = 32  # times the usual


@dataclass(frozen=True)
class Switch:
    to: str  # "fast" or "frugal"
    device: str
    reason: str

    def __str__(self) -> str:
        return f"Switched to the {self.to} device, {self.device}: {self.reason}."


class Policy:
    """Each method that may decide gives its reason to switch, or None."""

    def __init__(self, budget: float, load_limit: float, hold: float) -> None:
        self._budget, self._load_limit, self._usual_hold = budget, load_limit, hold
        self.is_frugal = True
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._hold, self._since = hold, float("-inf")

    def after_frugal_run(self, now: float, seconds: float, load: float) -> str | None:
        self._recent.append(seconds)
        late = [taken for taken in self._recent if taken > self._budget]
        if len(late) >= _MISSES:
            reason = (
                f"{len(late)} of the last {len(self._recent)} runs took over the budget of "
                f"{1e3 * self._budget:g} ms, up to {1e3 * max(late):.1f} ms"
            )
        elif load > self._load_limit:
            reason = f"other programs use {load:.0%} of the CPU, and the limit is {self._load_limit:.0%}"
        else:
            return None
        # A return that didn't last was a mistake, so the next waits longer.
        self._hold = self._longer() if now - self._since < 2 * self._hold else self._usual_hold
        self.is_frugal, self._since = False, now
        return reason

    def wants_trial(self, now: float, load: float) -> bool:
        return not self.is_frugal and now - self._since >= self._hold and load <= _LOAD_GAP * self._load_limit

    def passes(self, seconds: float) -> bool:
        return seconds <= _HEADROOM * self._budget

    def after_trial(self, now: float, slowest: float) -> str | None:
        self._since = now
        if not self.passes(slowest):
            self._hold = self._longer()
            return None
        self.is_frugal = True
        self._recent.clear()
        return f"trial runs took at most {1e3 * slowest:.1f} ms of the budget of {1e3 * self._budget:g} ms"

    def _longer(self) -> float:
        return min(2 * self._hold, _LONGEST_HOLD * self._usual_hold)
