"""What a kernel's report means to the caller, and what the session does about it."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from clinfer.device.status import Outcome
from clinfer.errors import ClinferError
from clinfer.runtime.precautions import Precautions, Report

Result = TypeVar("Result")

_MOST_WIDENED = 8  # each costs a new plan, so after these the whole model is kept in fp32
_MESSAGES = {
    "index": "Node {} met an index that is out of range. "
    "Check the inputs that feed it, such as token ids against the vocabulary.",
    "integer": "Node {} met an integer beyond 32 bits, and this device has no wider ones. "
    "Give it smaller numbers, such as times since a recent start, or use another device.",
    "overflow": "Node {} gave a value that is too large for fp16.",
    "stall": "The device didn't run a kernel's work-groups side by side.",
}


class PlanReplaced(ClinferError):
    """A run's results are wrong through its plan's fault. The same run will now get a more careful plan."""


def retrying(attempt: Callable[..., Result], *arguments: object) -> Result:
    """This ends, since each replacement adds one of finitely many precautions."""
    while True:
        try:
            return attempt(*arguments)
        except PlanReplaced:
            continue


class Faults:
    """Those of one model's runs."""

    def __init__(self, learn: Callable[[Precautions], object]) -> None:
        self._learn = weakref.WeakMethod(learn)  # a run that nobody waits for must not keep its model alive
        self._failed: deque[Outcome] = deque(maxlen=1024)

    def explain(
        self, reports: Sequence[Report], taken: Precautions, outcome: Outcome, word: int
    ) -> ClinferError:
        """`reports` and `taken` are those of the run's plan."""
        self._failed.append(outcome)
        for cause in outcome.causes:
            if cause.error:
                prefix = "An input came from a run that failed. "
                return ClinferError(prefix + str(cause.error).removeprefix(prefix))
        report = reports[Report.number_in(word)]
        message, remedy = _MESSAGES[report.kind].format(repr(report.node)), report.remedy
        if remedy and report.kind == "overflow" and (taken.cover(remedy) or len(taken.wide) >= _MOST_WIDENED):
            remedy = Precautions(no_half=True)
        if remedy is None or taken.cover(remedy):
            return ClinferError(message)
        if learn := self._learn():
            learn(remedy)
        return PlanReplaced(f"{message} The session has changed its plan for this: run it again.")

    def raise_untold(self) -> None:
        """One error stands for all the runs so far."""
        if self._failed:
            untold = [outcome for outcome in list(self._failed) if not outcome.told]
            self._failed.clear()
            if untold:
                untold[0].verify()
